"""When each storage of a trace began and ended, as columns. Times are rows of `trace.ops`, the end excluded."""

import math
import re
from collections.abc import Callable
from functools import cached_property

import numpy as np

from eagerdbg.analysis.memory.findings import Buffer
from eagerdbg.analysis.places import Place
from eagerdbg.log.layout import PHASES, Arrival, Role
from eagerdbg.trace.columns import Column
from eagerdbg.trace.model import Site, Spec, Stack
from eagerdbg.trace.trace import Trace

_ROLE_KINDS = {Role.PARAMETER: "parameters", Role.BUFFER: "buffers", Role.GRADIENT: "gradients", Role.INPUT: "data"}
_PHASE_KINDS = {"forward": "forward pass", "backward": "backward pass"}
_MAX_BYTES = 1 << 48  # Of one buffer. A damaged trace may claim more.


def tensor_bytes(spec: Spec) -> int:
    """Of the elements themselves, which may be only part of their storage. It is 0 when unknown."""
    bits = re.search(r"\d+", spec.dtype)
    return min(spec.size * (math.ceil(int(bits[0][:3]) / 8) if bits else spec.dtype == "bool"), _MAX_BYTES)


def spread(keys: Column, value_of: Callable[[int], int]) -> Column:
    """`value_of(key)` for each element, called once for each distinct key."""
    if len(keys) and int(keys.max()) < 4 * len(keys):
        table = np.zeros(int(keys.max()) + 1, np.int64)
        distinct = np.flatnonzero(np.bincount(keys))
        table[distinct] = [value_of(key) for key in distinct.tolist()]
        return table[keys]
    distinct, positions = np.unique(keys, return_inverse=True)
    return np.array([value_of(key) for key in distinct.tolist()], np.int64)[positions]


class Buffers:
    """A storage that is resized counts as a new buffer from then on. Buffers are in order of storage id."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.inferred = trace.translated
        self.devices = sorted({spec.device for spec in trace.catalog.specs.values()} | {""})
        tensors, spec = trace.tensors, trace.catalog.spec
        self.made_at = self._made_at()  # This and the next two are by row of `trace.tensors`.
        self.tensor_bytes = spread(tensors["spec"], lambda number: tensor_bytes(spec(number)))
        self.owner = np.empty(len(self.made_at), np.int64)

        storage, nbytes = tensors["id"], self.tensor_bytes
        if not self.inferred:
            storage = tensors["storage"].view(np.int64)
            nbytes = spread(tensors["spec"], lambda number: min(spec(number).storage_bytes, _MAX_BYTES))
        order = np.argsort(storage, kind="stable")
        is_first = np.append(True, (np.diff(storage[order]) != 0) | (np.diff(nbytes[order]) != 0))
        self.owner[order] = np.cumsum(is_first) - 1

        self.first = order[is_first]  # The row of its first tensor.
        self.storage, self.nbytes, self.start = storage[self.first], nbytes[self.first], self.made_at[self.first]
        self.device = spread(tensors["spec"][self.first], lambda number: self.devices.index(spec(number).device))
        self.is_made = tensors["producer"][self.first] >= 0
        self.last_use = np.zeros(len(self.first), np.int64)
        np.maximum.at(self.last_use, self.owner, self.used_at)
        self.end = self.last_use + 1 if self.inferred else self._freed_at()
        self.born = self.start.copy()  # When the trace first has it, which may be after its start.
        self._backdate()

    def _made_at(self) -> Column:
        indexes, seen = self.trace.tensors["producer"].copy(), self.trace.tables["seen"]
        rows = self.trace.tensor_rows(seen["id"])
        indexes[rows[rows >= 0]] = seen["index"][rows >= 0]
        return self.rows_at(indexes)

    def rows_at(self, indexes: Column) -> Column:
        """The row of each execution, or of the next one that the trace has."""
        return np.searchsorted(self.trace.ops["index"], indexes)

    @cached_property
    def used_at(self) -> Column:
        """For each tensor, the last op that made or read it."""
        used, read = self.made_at.copy(), self.trace.tensor_rows(self.trace.tables["inputs"]["id"])
        readers = np.repeat(np.arange(len(self.trace)), self.trace.ops["inputs"])
        np.maximum.at(used, read[read >= 0], readers[read >= 0])
        marks = self.trace.tables["marks"]  # Printing a tensor, for one, runs no op.
        marked = self.trace.tensor_rows(marks["id"])
        np.maximum.at(used, marked[marked >= 0], self.rows_at(marks["index"][marked >= 0]) - 1)
        return used

    def _freed_at(self) -> Column:
        frees, count = self.trace.tables["frees"], len(self.trace)
        latest = np.maximum(np.searchsorted(self.storage, frees["storage"], side="right") - 1, 0)
        known = self.storage[latest] == frees["storage"]
        # A free may have gone with a dropped segment, so only a later use shows that a buffer outlived one.
        drops = [gap.index for gap in self.trace.notes.gaps if gap.reason == "dropped"]
        holes = np.append(np.sort(self.rows_at(np.array(drops, np.int64))), count)
        end = holes[np.minimum(np.searchsorted(holes, self.last_use, side="right"), len(holes) - 1)]
        end[latest[known]] = self.rows_at(frees["index"][known])
        resized = np.flatnonzero(self.storage[:-1] == self.storage[1:])
        end[resized] = self.start[resized + 1]
        return np.maximum(end, self.start)  # type: ignore[no-any-return]

    def _backdate(self) -> None:
        """Some buffers are older than their first sighting: those from a gap, and an optimizer's existing state."""
        trace, seen = self.trace, self.trace.tables["seen"]
        outside = np.flatnonzero(~self.is_made & (self.start < len(trace)))
        outside = outside[(outside == 0) | (self.storage[outside - 1] != self.storage[outside])]
        if self.inferred or not len(outside) or not len(seen["id"]):
            return
        starts, arrivals = self.start[outside], seen["arrival"][self._sightings(outside)]
        resumes = np.unique(self.rows_at(np.array([0, *(gap.index for gap in trace.notes.gaps)], np.int64)))
        resumed = resumes[np.searchsorted(resumes, starts, side="right") - 1]
        is_state = self.phases(starts) == PHASES.index("optimizer")
        step_start = self.step_starts[np.searchsorted(self.step_starts, starts, side="right") - 1]
        # A batch that is first seen after a gap is as likely to be new, and has no name.
        is_old = (arrivals == Arrival.CARRIED) & np.isin(self.role[outside], (Role.PARAMETER, Role.BUFFER))
        self.start[outside] = np.where(is_old, resumed, np.where(is_state, step_start, starts))

    def _sightings(self, buffers: Column) -> Column:
        seen = self.trace.tables["seen"]["id"]
        return np.minimum(np.searchsorted(seen, self.trace.tensors["id"][self.first[buffers]]), len(seen) - 1)  # type: ignore[no-any-return]

    def sites(self, rows: Column) -> Column:
        """A tensor may be seen after the last op, which then stands in."""
        return self.trace.ops["site"].take(rows, mode="clip")

    def phases(self, rows: Column) -> Column:
        """The ops' positions in PHASES, or -1."""
        sites, numbers = self.trace.catalog.site_messages, {phase: at for at, phase in enumerate(PHASES)}
        return spread(self.sites(rows), lambda at: numbers.get(sites[at].phase, -1) if at in sites else -1)

    @cached_property
    def step_starts(self) -> Column:
        steps = self.trace.ops["step"]
        return np.flatnonzero(np.append(True, steps[1:] != steps[:-1]))

    @cached_property
    def maker(self) -> Column:
        """The id of the site that made each buffer or, if none did, minus that of the stack where it was seen."""
        maker = self.sites(self.born).astype(np.int64)
        outside, stacks = np.flatnonzero(~self.is_made), self.trace.tables["seen"]["stack"]
        maker[outside] = -stacks[self._sightings(outside)].astype(np.int64) if len(stacks) else 0
        return maker

    def marked(self, roles: list[Role]) -> tuple[Column, Column]:
        """The rows of the marks with these roles, and their buffers."""
        marks = self.trace.tables["marks"]
        rows = np.flatnonzero(np.isin(marks["role"], roles))
        tensors = self.trace.tensor_rows(marks["id"][rows])
        return rows[tensors >= 0], self.owner[tensors[tensors >= 0]]

    @cached_property
    def role(self) -> Column:
        role = np.zeros(len(self.first), np.uint8)
        for each in reversed(_ROLE_KINDS):
            role[self.marked([each])[1]] = each
        return role

    @cached_property
    def name(self) -> Column:
        """Ids of texts."""
        name = np.zeros(len(self.first), np.uint32)
        rows, buffers = self.marked([Role.PARAMETER, Role.BUFFER, Role.GRADIENT])
        name[buffers] = self.trace.tables["marks"]["name"][rows]
        return name

    def alive_at(self, row: int, among: Column) -> Column:
        return among[(self.start[among] <= row) & (row < self.end[among])]  # type: ignore[no-any-return]

    def describe(self, buffer: int, tensor_row: int | None = None) -> Buffer:
        """With `tensor_row`, as that view of it."""
        trace, row = self.trace, self.first[buffer] if tensor_row is None else tensor_row
        tensor = trace.tensor(int(trace.tensors["id"][row]))
        where = trace.producer(tensor) or tensor.sighting
        place = Place.of(where) if where else Place(0, 0, Site("", "data", Stack(), Stack()))
        role, name = self.role[buffer], trace.catalog.text(int(self.name[buffer]))
        kind = _ROLE_KINDS.get(role) or _PHASE_KINDS.get(place.site.phase, place.site.phase)
        if kind == "data" and not role and self.start[buffer] < self.born[buffer]:
            kind = "optimizer"
        module = name.rpartition(".")[0] if name else place.site.stack.module
        nbytes = self.nbytes[buffer] if tensor_row is None else self.tensor_bytes[row]
        shown = f"{name}.grad" if name and role == Role.GRADIENT else name
        return Buffer(place, tensor.id, tensor.spec, int(nbytes), kind, shown, module)


def groups(keys: Column, members: Column) -> list[Column]:
    """The members, split by their keys. Each group keeps its order."""
    order = np.argsort(keys, kind="stable")
    return np.split(members[order], np.flatnonzero(np.diff(keys[order])) + 1) if len(members) else []
