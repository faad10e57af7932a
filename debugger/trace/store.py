"""Where the index's columns are kept: in memory for a small trace, in mapped files for a large one."""

import json
import os
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from eagerdbg.trace.columns import TABLES, Column, Table


class MemoryStore:
    def __init__(self) -> None:
        self.rows = dict.fromkeys(TABLES, 0)
        self._chunks: defaultdict[tuple[str, str], list[Column]] = defaultdict(list)

    def append(self, table: str, columns: Table) -> None:
        row = TABLES[table]
        for name in row.names or ():
            self._append(table, name, np.ascontiguousarray(columns[name], row[name]))
        self.rows[table] += len(columns[name])

    def table(self, table: str) -> Table:
        row = TABLES[table]
        return {
            name: self._column(table, name) if self.rows[table] else np.empty(0, row[name]) for name in row.names or ()
        }

    def _append(self, table: str, name: str, column: Column) -> None:
        self._chunks[table, name].append(column)

    def _column(self, table: str, name: str) -> Column:
        return np.concatenate(self._chunks[table, name])


class FileStore(MemoryStore):
    """One file for each column. Only the rows that the manifest counts are real, and the manifest is written last."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder

    def load(self) -> dict[str, Any] | None:
        """What `save` was given, if the files are all there."""
        try:
            manifest = json.loads((self.folder / "manifest.json").read_bytes())
            self.rows = {table: int(manifest["rows"][table]) for table in TABLES}
            for table in TABLES:
                self.table(table)
            return dict(manifest["state"])
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def save(self, state: dict[str, Any]) -> None:
        draft = self.folder / "manifest.draft"
        draft.write_text(json.dumps({"rows": self.rows, "state": state}))
        draft.replace(self.folder / "manifest.json")

    def clear(self) -> None:
        """Files are removed, not emptied, so that another reader's maps of them stay valid."""
        self.rows = dict.fromkeys(TABLES, 0)
        for path in [*self.folder.glob("manifest.*"), *self.folder.glob("*.column")]:
            path.unlink()

    def _path(self, table: str, name: str) -> Path:
        return self.folder / f"{table}.{name}.column"

    def _append(self, table: str, name: str, column: Column) -> None:
        with open(os.open(self._path(table, name), os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.seek(self.rows[table] * column.itemsize)
            file.write(column.data)

    def _column(self, table: str, name: str) -> Column:
        return np.asarray(np.memmap(self._path(table, name), TABLES[table][name], "r", shape=self.rows[table]))
