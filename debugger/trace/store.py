"""Where the index's columns are kept: in memory for a small trace, in mapped files for a large one."""

import json
import os
from abc import ABC, abstractmethod
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from eagerdbg.trace.cache import stamp
from eagerdbg.trace.columns import TABLES, Column, Table

# Raise this when the same log should give other columns than it did, or the same dump another translation.
INDEX_VERSION = 3
_SCHEMA = f"{INDEX_VERSION} {TABLES}"
_MAX_MANIFEST_BYTES = 64 << 20
_MAPPED_FROM_BYTES = 1 << 20  # Each map holds a file open, and a run may have hundreds of ranks.


class Store(ABC):
    def __init__(self) -> None:
        self.rows = dict.fromkeys(TABLES, 0)

    def append(self, table: str, columns: Table) -> None:
        row = TABLES[table]
        if count := len(next(iter(columns.values()))):
            for name in row.names or ():
                self._append(table, name, np.ascontiguousarray(columns[name], row[name]))
            self.rows[table] += count

    def table(self, table: str) -> Table:
        row = TABLES[table]
        return {
            name: self._column(table, name) if self.rows[table] else np.empty(0, row[name]) for name in row.names or ()
        }

    @abstractmethod
    def save(self, state: dict[str, Any], settled: bool) -> None:
        """Keep the indexer's state with the rows so far. `settled` says that no more are on their way."""

    @abstractmethod
    def _append(self, table: str, name: str, column: Column) -> None: ...

    @abstractmethod
    def _column(self, table: str, name: str) -> Column: ...


class MemoryStore(Store):
    def __init__(self) -> None:
        super().__init__()
        self._chunks: defaultdict[tuple[str, str], list[Column]] = defaultdict(list)

    def save(self, state: dict[str, Any], settled: bool) -> None:
        pass

    def _append(self, table: str, name: str, column: Column) -> None:
        self._chunks[table, name].append(column)

    def _column(self, table: str, name: str) -> Column:
        return np.concatenate(self._chunks[table, name])


class FileStore(Store):
    """One file for each column. Only the rows that the manifest counts are real, and the manifest is written last.

    The manifest holds the stamp of the folder's lock file, so an index that was made anywhere else is not believed.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        self._manifest = folder / "manifest.json"

    def load(self) -> dict[str, Any] | None:
        """The state last saved, if this folder's own index is there as it was left."""
        try:
            with open(os.open(self._manifest, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
                manifest = json.loads(file.read(min(os.fstat(file.fileno()).st_size, _MAX_MANIFEST_BYTES)))
            if manifest["origin"] != self._origin() or manifest["columns"] not in (None, self._stamps()):
                return None
            self.rows = {table: int(manifest["rows"][table]) for table in TABLES}
            return dict(manifest["state"]) if all(map(self._is_whole, TABLES)) else None
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            return None

    def save(self, state: dict[str, Any], settled: bool) -> None:
        columns = self._stamps() if settled else None
        draft = self.folder / "manifest.draft"
        draft.unlink(missing_ok=True)
        draft.write_text(json.dumps({"origin": self._origin(), "columns": columns, "rows": self.rows, "state": state}))
        draft.replace(self._manifest)

    def clear(self) -> None:
        """Files are removed, not emptied, so that another reader's maps of them stay valid."""
        self.rows = dict.fromkeys(TABLES, 0)
        for path in [*self.folder.glob("manifest.*"), *self.folder.glob("*.column")]:
            path.unlink()

    def _origin(self) -> list[Any]:
        return [_SCHEMA, list(stamp(self.folder / "lock") or ())]

    def _stamps(self) -> list[list[int]]:
        paths = (self._path(table, name) for table, row in TABLES.items() for name in row.names or ())
        return [list(stamp(path) or ()) for path in paths]  # Lists, as JSON gives them back.

    def _is_whole(self, table: str) -> bool:
        row, rows = TABLES[table], self.rows[table]
        return not rows or all(
            self._path(table, name).stat().st_size >= rows * row[name].itemsize for name in row.names or ()
        )

    def _path(self, table: str, name: str) -> Path:
        return self.folder / f"{table}.{name}.column"

    def _append(self, table: str, name: str, column: Column) -> None:
        with open(os.open(self._path(table, name), os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600), "wb") as file:
            file.seek(self.rows[table] * column.itemsize)
            file.write(column.data)

    def _column(self, table: str, name: str) -> Column:
        path, dtype, rows = self._path(table, name), TABLES[table][name], self.rows[table]
        if rows * dtype.itemsize < _MAPPED_FROM_BYTES:
            return np.fromfile(path, dtype, rows)
        return np.asarray(np.memmap(path, dtype, "r", shape=rows))
