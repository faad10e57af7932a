"""The recording of one process."""

import itertools
import json
import math
import resource
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from google_crc32c import value as crc32c

from eagerdbg.errors import EagerdbgError
from eagerdbg.log.entries import Counts, Profile
from eagerdbg.log.layout import NONFINITE, Arrival, Role
from eagerdbg.modes import Mode
from eagerdbg.protos.notes_pb2 import Capsule, Notes
from eagerdbg.trace.catalog import MAX_RANK, Catalog
from eagerdbg.trace.columns import MAX_NUMBER, Column, Table
from eagerdbg.trace.index import Progress, load_index
from eagerdbg.trace.model import Execution, Json, KeptValue, Mark, Sighting, Spec, Tensor
from eagerdbg.trace.recovery import recover_sites, with_dropped_steps
from eagerdbg.trace.sources import find_processes, readable_segments

_FILES_PER_PROCESS = 64
_NAMING_ROLES = [Role.PARAMETER, Role.BUFFER, Role.GRADIENT]


def open_processes(
    path: Path, rank: int | None = None, progress: Progress | None = None, budget: int | None = None
) -> list["Trace"]:
    """The main process first, then ranks and children. `progress` and `budget` are those of `load_index`."""
    try:
        processes = find_processes(path)
        _allow_open_files(_FILES_PER_PROCESS * len(processes))
        wanted = [each for each in processes if rank is None or each.rank in (None, rank)]
        traces = [Trace(each.source, progress, budget, each.name) for each in wanted]
    except OSError as error:
        raise EagerdbgError(f"cannot read {error.filename or path}: {error.strerror}") from None
    if not any(rank in (None, trace.rank) for trace in traces):
        held = sorted({each for each in [*(p.rank for p in processes), *(t.rank for t in traces)] if each is not None})
        raise EagerdbgError(f"{path} has no rank {rank}: " + (f"it has {held}" if held else "it was not distributed"))
    return [trace for trace in traces if rank in (None, trace.rank)]


def _allow_open_files(count: int) -> None:
    """Each mapped column holds a file open, and the usual limit is too low for a whole cluster's run."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft < 2 * count:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(2 * count, hard) if hard > 0 else 2 * count, hard))


def working_processes(traces: Sequence["Trace"]) -> list["Trace"]:
    """Those that have executions, which leaves out a mere launcher; or all, if none has. The first is the main one."""
    return [trace for trace in traces if len(trace)] or list(traces)


class Trace:
    """`tables` holds NumPy columns for work in bulk; `columns.TABLES` lists them. The methods give one item each."""

    def __init__(
        self, folder: Path, progress: Progress | None = None, budget: int | None = None, process: str = ""
    ) -> None:
        self.process = process  # Its name among several.
        self.folder = folder  # A file, for a bare stream of executions.
        home, self.segments = readable_segments(folder, progress)
        self.translated = home != folder  # It was not written in our format.
        self.header = self.segments[0].header
        self.mode = Mode.parse(self.header.mode)
        index = load_index(home, self.segments, progress, budget)
        self.pending_bytes = index.pending_bytes  # Of the log, beyond the budget.
        self.tables = index.tables | {"steps": with_dropped_steps(home, index.tables["steps"])}
        self.ops: Table = index.tables["ops"]
        self.tensors: Table = index.tables["tensors"]
        self.notes = Notes.FromString(index.tables["catalog"]["bytes"].tobytes())
        if index.losses or not self.notes.HasField("end"):
            recover_sites(self.notes, self.ops["site"], self.segments)
        self.rank = self._find_rank()
        self.catalog = Catalog(self.notes, self.segments, self.translated)
        self._file_losses = [*(loss for segment in self.segments for loss in segment.losses), *index.losses]
        self._dropped = self._note_dropped_segments()

    def __len__(self) -> int:
        return len(self.ops["index"])

    def _find_rank(self) -> int | None:
        if self.header.HasField("rank"):
            return self.header.rank
        learned = self.notes.settings.get("rank", "")  # By a process that joined a group after it had started.
        return int(learned) if learned.isdecimal() and len(learned) < 10 else None

    @property
    def labels(self) -> Json:
        """What tells this process's rows from those of the others in its run."""
        if self.process:
            return {"rank": self.rank, "process": self.process}
        return {} if self.rank is None else {"rank": self.rank}

    def _note_dropped_segments(self) -> int:
        """A run deletes old segments on purpose, so what they held is a gap and no loss. Counts its executions."""
        dropped, indexes, steps = 0, self.ops["index"], self.ops["step"]
        for before, segment in itertools.pairwise(self.segments):
            first = min(segment.header.first_index, MAX_NUMBER)
            row = int(indexes.searchsorted(first))
            if segment.number > before.number + 1 and row < len(self):
                dropped += first - (int(indexes[row - 1]) + 1 if row else min(self.header.first_index, first))
                first_step = min(int(steps[row - 1]) + 1 if row else 0, int(steps[row]))
                self.notes.gaps.add(index=first, first_step=first_step, end_step=int(steps[row]), reason="dropped")
        return dropped

    @cached_property
    def losses(self) -> list[str]:
        """What should be in the trace and is not. Steps left out on purpose are `notes.gaps`."""
        if self.pending_bytes:
            return [*self._file_losses, f"{self.pending_bytes:,} bytes of the log have not been read yet"]
        end, losses = self.notes.end, [*self._file_losses, *self.catalog.losses]
        reached = max(end.executions, int(self.ops["index"][-1]) + 1 if len(self) else 0)
        if (missing := reached - self.header.first_index - self._dropped - len(self)) > 0:
            losses.append(f"{missing:,} executions are missing" if missing > 1 else "1 execution is missing")
        if not self.notes.HasField("end"):
            losses.append("the run has no end marker: it is still going, or was killed")
        if end.recorder_error:  # A translation keeps there what its source had lost.
            losses.append(end.recorder_error if self.translated else f"recording stopped early ({end.recorder_error})")
        if end.error == "SIGTERM":
            losses.append("the run was ended by SIGTERM")
        return losses

    @property
    def labelled_losses(self) -> list[str]:
        return [f"{self.process}: {loss}" if self.process else loss for loss in self.losses]

    @property
    def has_gaps(self) -> bool:
        """Whether part of the run was left out or dropped on purpose."""
        return bool(self.notes.gaps or self.header.first_index or self._dropped)

    @property
    def complete(self) -> bool:
        return not self.losses

    def row_of(self, index: int) -> int | None:
        """Indexes count every execution of the run; rows, only those that the trace still has."""
        return _find(self.ops["index"], index)

    def rows_of(self, indexes: Column) -> Column:
        """For many indexes that the trace has."""
        known = self.ops["index"]
        return indexes - known[0] if _is_dense(known) else known.searchsorted(indexes)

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
        text = self.catalog.text(execution.arguments_id)
        try:
            arguments = json.loads(text)
        except (ValueError, RecursionError):
            return {}
        return arguments if isinstance(arguments, dict) and _is_shallow(arguments) else {}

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

    def tensor_row(self, number: int) -> int | None:
        return _find(self.tensors["id"], number)

    def tensor_rows(self, ids: Column) -> Column:
        """The rows of `tensors` for these ids, with -1 for those that the trace lacks."""
        known = self.tensors["id"]
        if not len(known):
            return np.full(len(ids), -1)
        rows = ids.astype(np.int64) - known[0] if _is_dense(known) else np.searchsorted(known, ids)
        rows = rows.clip(0, len(known) - 1)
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
        if kept is None or kept.dtype not in _STORED_DTYPES or not _is_box(kept.shape, kept.start):
            return None
        dtype = np.dtype(kept.dtype).newbyteorder("<")
        length = math.prod(kept.shape) * dtype.itemsize
        for segment in self.segments:
            file = segment.read("values")
            if (
                kept.offset + length <= len(file)
                and crc32c(data := file[kept.offset : kept.offset + length]) == kept.crc
            ):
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


def _is_dense(ordered: Column) -> bool:
    return len(ordered) > 0 and bool(ordered[-1] - ordered[0] == len(ordered) - 1)


def _is_box(shape: Sequence[int], start: Sequence[int]) -> bool:
    return (
        len(shape) <= MAX_RANK // 2  # NumPy 1 goes no further.
        and len(start) in (0, len(shape))
        and min([*shape, *start], default=0) >= 0
        and math.prod(filter(None, shape)) < MAX_NUMBER >> 4
    )


def _is_shallow(argument: object, room: int = 16) -> bool:
    """Whether code that walks an op's arguments can do so by recursion."""
    items = argument.values() if isinstance(argument, dict) else argument if isinstance(argument, list) else ()
    return room > 0 and all(_is_shallow(item, room - 1) for item in items)


def _find(ordered: Column, key: int) -> int | None:
    if not 0 <= key < 2**63:
        return None
    row = int(ordered.searchsorted(key))
    return row if row < len(ordered) and ordered[row] == key else None
