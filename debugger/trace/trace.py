"""The recording of one process."""

import json
import math
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from google_crc32c import value as crc32c

from eagerdbg.errors import EagerdbgError
from eagerdbg.log.entries import Counts, Profile
from eagerdbg.log.fileset import process_folders
from eagerdbg.log.layout import NONFINITE, Arrival, Role
from eagerdbg.modes import Mode
from eagerdbg.protos.notes_pb2 import Capsule, Notes
from eagerdbg.trace.catalog import Catalog
from eagerdbg.trace.columns import Column, Table
from eagerdbg.trace.index import Progress, load_index
from eagerdbg.trace.model import Execution, Json, KeptValue, Mark, Sighting, Spec, Tensor
from eagerdbg.trace.segments import open_segments

_NAMING_ROLES = [Role.PARAMETER, Role.BUFFER, Role.GRADIENT]


def open_processes(path: Path, rank: int | None = None, progress: Progress | None = None) -> list["Trace"]:
    """The main process first, then ranks and children."""
    try:
        folders = process_folders(path) if path.is_dir() else []
        if not folders:
            raise EagerdbgError(
                f"{path} is not a trace: {'it has no .metadata file' if path.exists() else 'no such folder'}"
            )
        if rank is not None:
            folders = [folder for folder in folders if open_segments(folder)[0].header.rank == rank]
            if not folders:
                raise EagerdbgError(f"{path} has no rank {rank}")
        return [Trace(folder, progress) for folder in folders]
    except OSError as error:
        raise EagerdbgError(f"cannot read {error.filename or path}: {error.strerror}") from None


class Trace:
    """`tables` holds NumPy columns for work in bulk; `columns.TABLES` lists them. The methods give one item each."""

    def __init__(self, folder: Path, progress: Progress | None = None) -> None:
        self.folder = folder
        self.segments = open_segments(folder)
        self.header = self.segments[0].header
        self.mode = Mode.parse(self.header.mode)
        self.rank = self.header.rank if self.header.HasField("rank") else None
        index = load_index(folder, self.segments, progress)
        self.tables = index.tables
        self.ops: Table = index.tables["ops"]
        self.tensors: Table = index.tables["tensors"]
        self.notes = Notes.FromString(index.tables["catalog"]["bytes"].tobytes())
        self.catalog = Catalog(self.notes, self.segments)
        self._file_losses = index.losses

    def __len__(self) -> int:
        return len(self.ops["index"])

    @cached_property
    def losses(self) -> list[str]:
        """What should be in the trace and is not. Steps left out on purpose are `notes.gaps`."""
        losses = list(self._file_losses)
        if not self.notes.HasField("end"):
            return [*losses, "the run has no end marker: it is still going, or was killed"]
        if self.notes.end.recorder_error:
            losses.append(f"recording stopped early ({self.notes.end.recorder_error})")
        if self.notes.end.error == "SIGTERM":
            losses.append("the run was ended by SIGTERM")
        if (missing := self.notes.end.executions - self.header.first_index - len(self)) > 0:
            losses.append(f"{missing:,} executions are missing")
        return losses

    @property
    def complete(self) -> bool:
        return not self.losses

    def row_of(self, index: int) -> int | None:
        """Indexes count every execution of the run; rows, only those that the trace still has."""
        return _find(self.ops["index"], index)

    def execution(self, index: int) -> Execution:
        row = self.row_of(index)
        if row is None:
            held = f"{self.ops['index'][0]} to {self.ops['index'][-1]}" if len(self) else "none"
            raise EagerdbgError(f"no execution {index}: the trace has {held}")
        return self.execution_at(row)

    def execution_at(self, row: int) -> Execution:
        op = {name: column[row].item() for name, column in self.ops.items()}
        inputs = self.tables["inputs"]["id"][op["first_input"] : op["first_input"] + op["inputs"]]
        return Execution(
            index=op["index"],
            step=op["step"],
            site=self.catalog.site(op["site"]),
            time=op["time"],
            inputs=tuple(inputs.tolist()),
            outputs=tuple(range(op["first_output"], op["first_output"] + op["outputs"])),
            forward=None if op["forward"] < 0 else op["forward"],
            flags=op["flags"],
            arguments_id=op["arguments"],
        )

    def arguments(self, execution: Execution) -> Json:
        """By parameter name, in order. `{"operand": n}` stands for the execution's n-th input."""
        return dict(json.loads(self.catalog.text(execution.arguments_id) or "{}"))

    def forward_of(self, execution: Execution) -> Execution | None:
        row = None if execution.forward is None else self.row_of(execution.forward)
        return None if row is None else self.execution_at(row)

    def tensor(self, number: int) -> Tensor:
        """One that the trace lacks has no flags, no producer and no sighting."""
        row = _find(self.tensors["id"], number)
        if row is None:
            return Tensor(number, Spec(), 0, 0, math.nan, None, None, Counts())
        found = {name: column[row].item() for name, column in self.tensors.items()}
        made = found["producer"] >= 0
        counts = self._note("counts", number) if found["flags"] & NONFINITE else None
        return Tensor(
            id=number,
            spec=self.catalog.spec(found["spec"]),
            storage=found["storage"],
            flags=found["flags"],
            norm=found["norm"],
            producer=found["producer"] if made else None,
            sighting=None if made else self._sighting(number),
            counts=Counts(**counts or {}),
        )

    def producer(self, tensor: Tensor) -> Execution | None:
        return None if tensor.producer is None else self.execution(tensor.producer)

    def tensor_rows(self, ids: Column) -> Column:
        """The rows of `tensors` for these ids, with -1 for those that the trace lacks."""
        known = self.tensors["id"]
        if not len(known):
            return np.full(len(ids), -1)
        rows = np.minimum(np.searchsorted(known, ids), len(known) - 1)
        return np.where(known[rows] == ids, rows, -1)

    def consumers(self, tensor: int) -> Column:
        """The rows of the executions that took the tensor as an operand."""
        uses = np.flatnonzero(self.tables["inputs"]["id"] == tensor)
        return np.unique(np.searchsorted(self.ops["first_input"], uses, side="right") - 1)

    def profile(self, tensor: int) -> Profile | None:
        found = self._note("profiles", tensor)
        return None if found is None else Profile(**found)

    def digest(self, tensor: int) -> int | None:
        digests = self.tables["digests"]  # Not in order of id: a digest may be taken long after its tensor was made.
        rows = np.flatnonzero(digests["id"] == tensor)
        return int(digests["digest"][rows[0]]) % 2**64 if len(rows) else None

    def mark_at(self, row: int) -> Mark:
        mark = {name: column[row].item() for name, column in self.tables["marks"].items()}
        name, stack = self.catalog.text(mark["name"]), self.catalog.stack(mark["stack"])
        return Mark(mark["id"], Role(mark["role"]), mark["index"], mark["step"], name, stack)

    def name_of(self, tensor: Tensor) -> str:
        """That of the parameter, buffer or gradient in whose storage it lives, or the empty string."""
        storages, rows = self.named_storages
        found = _find(storages, tensor.storage)
        if found is None:
            return ""
        mark = self.mark_at(rows[found])
        return f"{mark.name}.grad" if mark.role is Role.GRADIENT else mark.name

    @cached_property
    def named_storages(self) -> tuple[Column, Column]:
        """Storage ids in order, and for each the row of the last mark that named it."""
        marks = self.tables["marks"]
        rows = np.flatnonzero(np.isin(marks["role"], _NAMING_ROLES))[::-1]
        tensors = self.tensor_rows(marks["id"][rows])
        storages, last = np.unique(self.tensors["storage"][tensors[tensors >= 0]].astype(np.int64), return_index=True)
        return storages, rows[tensors >= 0][last]

    def capsule(self, index: int) -> Capsule | None:
        return next((capsule for capsule in self.notes.capsules if capsule.index == index), None)

    def failure(self, index: int) -> str | None:
        """The error that the execution raised."""
        return next((failure.error for failure in self.notes.failures if failure.index == index), None)

    def value(self, tensor: int) -> KeptValue | None:
        """The tensor's elements, if they were kept."""
        kept = self._kept_values.get(tensor)
        if kept is None or kept.dtype not in _STORED_DTYPES or min(kept.shape, default=0) < 0:
            return None
        dtype = np.dtype(kept.dtype).newbyteorder("<")
        length = math.prod(kept.shape) * dtype.itemsize
        for segment in self.segments:
            data = segment.read("values")[kept.offset : kept.offset + length]
            if len(data) == length and crc32c(data) == kept.crc:
                array = np.frombuffer(data, dtype).reshape(kept.shape)
                return KeptValue(array, tuple(kept.start) or (0,) * array.ndim)
        return None

    @cached_property
    def _kept_values(self) -> dict[int, Any]:
        return {kept.tensor: kept for kept in self.notes.values}

    def _note(self, table: str, tensor: int) -> Json | None:
        columns = self.tables[table]
        row = _find(columns["id"], tensor)
        return None if row is None else {name: column[row].item() for name, column in columns.items() if name != "id"}

    def _sighting(self, tensor: int) -> Sighting | None:
        seen, links = self._note("seen", tensor), self.tables["links"]
        if seen is None:
            return None
        parents = links["parent"][slice(*np.searchsorted(links["id"], [tensor, tensor + 1]))]
        stack = self.catalog.stack(seen["stack"])
        return Sighting(Arrival(seen["arrival"]), seen["index"], seen["step"], stack, tuple(parents.tolist()))


_STORED_DTYPES = {np.dtype(code).name for code in "?bhilqBHILQefdFD"}


def _find(ordered: Column, key: int) -> int | None:
    row = int(ordered.searchsorted(key))
    return row if row < len(ordered) and ordered[row] == key else None
