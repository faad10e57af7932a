"""The recording of one process."""

import math
from functools import cached_property
from pathlib import Path

import numpy as np

from eagerdbg.errors import EagerdbgError
from eagerdbg.log.entries import Counts, Profile
from eagerdbg.log.layout import NONFINITE, Arrival, Role
from eagerdbg.modes import Mode
from eagerdbg.protos import notes_pb2
from eagerdbg.text import small_number
from eagerdbg.trace.catalog import Catalog
from eagerdbg.trace.columns import Column, Table, find_row, find_rows, is_dense, row_at, spans
from eagerdbg.trace.index import load_index
from eagerdbg.trace.indexer import Progress
from eagerdbg.trace.model import Execution, Json, KeptValue, Mark, Sighting, Spec, Tensor
from eagerdbg.trace.recovery import note_dropped_segments, recover_sites, with_dropped_steps
from eagerdbg.trace.segments import Segment, open_segments
from eagerdbg.trace.values import read_value

UNFINISHED = "the run has no end marker: it is still going, or was killed"
_NAMING_ROLES = [Role.PARAMETER, Role.BUFFER, Role.GRADIENT]


class Trace:
    """`tables` holds NumPy columns for work in bulk; `columns.TABLES` lists them. The methods give one item each."""

    def __init__(
        self, folder: Path, progress: Progress | None = None, budget: int | None = None, process: str = ""
    ) -> None:
        self.process = process  # Its name among several.
        self.folder = folder  # A file, for a bare stream of executions.
        home, self.segments = _readable_segments(folder, progress)
        self.translated = home != folder  # It was not written in our format.
        self.header = self.segments[0].header
        self.mode = Mode.parse(self.header.mode)
        index = load_index(home, self.segments, progress, budget)
        self.pending_bytes = index.pending_bytes  # Of the log, beyond the budget.
        self.tables = index.tables | {"steps": with_dropped_steps(home, index.tables["steps"])}
        self.ops: Table = index.tables["ops"]
        self.tensors: Table = index.tables["tensors"]
        self.notes = notes_pb2.Notes.FromString(index.tables["catalog"]["bytes"].tobytes())
        if index.losses or not self.notes.HasField("end"):
            recover_sites(self.notes, self.ops["site"], self.segments)
        self.rank = self._find_rank()
        self.catalog = Catalog(self.notes, self.segments, self.translated)
        self._file_losses = [*(loss for segment in self.segments for loss in segment.losses), *index.losses]
        self._dropped = note_dropped_segments(self.notes, self.ops, self.segments)

    def __len__(self) -> int:
        return len(self.ops["index"])

    def _find_rank(self) -> int | None:
        if self.header.HasField("rank"):
            return self.header.rank
        return small_number(self.notes.settings.get("rank", ""))  # It joined a group after it had started.

    @property
    def labels(self) -> Json:
        """What tells this process's rows from those of the others in its run."""
        if self.process:
            return {"rank": self.rank, "process": self.process}
        return {} if self.rank is None else {"rank": self.rank}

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
            losses.append(UNFINISHED)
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
        return find_row(self.ops["index"], index)

    def rows_of(self, indexes: Column) -> Column:
        """For an index that the trace lacks, the row of the next. One beyond either end may be out of range."""
        known = self.ops["index"]
        return indexes - known[0] if is_dense(known) else known.searchsorted(indexes)

    @cached_property
    def step_starts(self) -> Column:
        """The rows of `ops` at which a step begins."""
        steps = self.ops["step"]
        return np.flatnonzero(np.append(len(steps) > 0, steps[1:] != steps[:-1]))

    def execution(self, index: int) -> Execution:
        row = self.row_of(index)
        if row is None:
            held = f"{self.ops['index'][0]} to {self.ops['index'][-1]}" if len(self) else "none"
            raise EagerdbgError(f"no execution {index}: the trace has {held}")
        return self.execution_at(row)

    def execution_at(self, row: int) -> Execution:
        op = row_at(self.ops, row)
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

    def operands_of(self, ops: Table) -> Column:
        """The ids of the operands of some rows of `ops`, joined together."""
        return self.tables["inputs"]["id"][spans(ops["first_input"], ops["inputs"])]

    def arguments(self, execution: Execution) -> Json:
        """By parameter name, in order. `{"operand": n}` stands for the execution's n-th input."""
        return self.catalog.arguments(execution.arguments_id)

    def forward_of(self, execution: Execution) -> Execution | None:
        row = None if execution.forward is None else self.row_of(execution.forward)
        return None if row is None else self.execution_at(row)

    def tensor(self, number: int) -> Tensor:
        """One that the trace lacks has no flags, no producer and no sighting."""
        row = self.tensor_row(number)
        if row is None:
            return Tensor(number, Spec(), 0, 0, math.nan, None, None, Counts())
        found = row_at(self.tensors, row)
        made = found["producer"] >= 0
        return Tensor(
            id=number,
            spec=self.catalog.spec(found["spec"]),
            storage=found["storage"],
            flags=found["flags"],
            norm=found["norm"],
            producer=found["producer"] if made else None,
            sighting=None if made else self._sighting(number),
            counts=self._counts(number, found["spec"]) if found["flags"] & NONFINITE else Counts(),
        )

    def _counts(self, tensor: int, spec: int) -> Counts:
        """An accelerator's summary has none, but a capsule may hold the whole tensor."""
        if noted := self._note("counts", tensor):
            return Counts(**noted)
        kept = self.value(tensor)
        if kept is None or kept.array.dtype.kind != "f" or kept.array.size != self.catalog.spec(spec).size:
            return Counts()
        return Counts(*(int(np.count_nonzero(test(kept.array))) for test in (np.isnan, np.isposinf, np.isneginf)))

    def producer(self, tensor: Tensor) -> Execution | None:
        return None if tensor.producer is None else self.execution(tensor.producer)

    def tensor_row(self, number: int) -> int | None:
        return find_row(self.tensors["id"], number)

    def tensor_rows(self, ids: Column) -> Column:
        """The rows of `tensors` for these ids, with -1 for those that the trace lacks."""
        return find_rows(self.tensors["id"], ids)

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
        mark = row_at(self.tables["marks"], row)
        name, stack = self.catalog.text(mark["name"]), self.catalog.stack(mark["stack"])
        return Mark(mark["id"], Role(mark["role"]), mark["index"], mark["step"], name, stack)

    def name_of(self, tensor: Tensor) -> str:
        """That of the parameter, buffer or gradient in whose storage it lives, or the empty string."""
        storages, rows = self.named_storages
        found = find_row(storages, tensor.storage)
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

    def capsule(self, index: int) -> notes_pb2.Capsule | None:
        return next((capsule for capsule in self.notes.capsules if capsule.index == index), None)

    def failure(self, index: int) -> str | None:
        """The error that the execution raised."""
        return next((failure.error for failure in self.notes.failures if failure.index == index), None)

    def value(self, tensor: int) -> KeptValue | None:
        """The tensor's elements, if they were kept."""
        note = self._value_notes.get(tensor)
        return None if note is None else read_value(note, self.segments)

    @cached_property
    def _value_notes(self) -> dict[int, notes_pb2.KeptValue]:
        return {note.tensor: note for note in self.notes.values}

    def _note(self, table: str, tensor: int) -> Json | None:
        columns = self.tables[table]
        row = find_row(columns["id"], tensor)
        return None if row is None else {name: column[row].item() for name, column in columns.items() if name != "id"}

    def _sighting(self, tensor: int) -> Sighting | None:
        seen, links = self._note("seen", tensor), self.tables["links"]
        if seen is None:
            return None
        parents = links["parent"][slice(*np.searchsorted(links["id"], [tensor, tensor + 1]))]
        stack = self.catalog.stack(seen["stack"])
        return Sighting(Arrival(seen["arrival"]), seen["index"], seen["step"], stack, tuple(parents.tolist()))


def _readable_segments(source: Path, progress: Progress | None) -> tuple[Path, list[Segment]]:
    """The folder that holds the process in our format, and its segments. Other formats are translated once."""
    segments = [] if source.is_file() else open_segments(source)
    if not segments and not source.is_file():
        raise EagerdbgError(f"{source} is not a trace: it has no .metadata file")
    if len({segment.run_id for segment in segments if segment.files.folder == source}) > 1:
        raise EagerdbgError(f"{source} holds the files of several runs: move each run's into a folder of its own")
    if segments and segments[0].header.format_version:
        return source, segments
    from eagerdbg.trace.foreign.translation import translated

    folder = translated(source, segments, progress or (lambda done, total: None))
    return folder, open_segments(folder)
