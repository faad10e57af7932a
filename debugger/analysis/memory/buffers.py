"""What each buffer of a trace is: its size, its device, who made it and what for."""

import math
import re
from collections.abc import Callable
from functools import cached_property

import numpy as np

from eagerdbg.analysis.bulk import Lookup, blocks, rows_where
from eagerdbg.analysis.memory.findings import Buffer
from eagerdbg.analysis.memory.lifetimes import Rows, find_lifetimes, made_at, rows_at, sightings
from eagerdbg.analysis.parameters import module_of
from eagerdbg.analysis.places import Place, place_of
from eagerdbg.log.layout import PHASES, Arrival, Role
from eagerdbg.trace.columns import Column, find_rows
from eagerdbg.trace.model import Site, Spec, Stack
from eagerdbg.trace.trace import Trace

_ROLE_KINDS = {Role.PARAMETER: "parameters", Role.BUFFER: "buffers", Role.GRADIENT: "gradients", Role.INPUT: "data"}
_PHASE_KINDS = {"forward": "forward pass", "backward": "backward pass"}
_MAX_BYTES = 1 << 48  # Of one buffer. A damaged trace may claim more.
_NOWHERE = Place(0, 0, Site("", "data", Stack(), Stack()))


def _element_bytes(spec: Spec) -> int:
    """Of the elements themselves, which may be only part of their storage. It is 0 when unknown."""
    bits = re.search(r"\d{1,3}", spec.dtype)
    return min(spec.size * (math.ceil(int(bits[0]) / 8) if bits else spec.dtype == "bool"), _MAX_BYTES)


class Buffers:
    """A buffer is a number. The columns are those of `Lifetimes`; the methods work out the rest for a few at a time."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.inferred = trace.translated
        specs = trace.catalog.specs
        own_bytes = {number: _element_bytes(spec) for number, spec in specs.items()}
        storage_bytes = {number: min(spec.storage_bytes, _MAX_BYTES) for number, spec in specs.items()}
        self._own_bytes, self._bytes = Lookup(own_bytes), Lookup(own_bytes if self.inferred else storage_bytes)
        self._is_on = {
            device: Lookup({number: spec.device == device for number, spec in specs.items()}, False)
            for device in sorted({spec.device for spec in specs.values()})
        }
        self.owner, self.first, self.start, self.last_use, self.end, resized = find_lifetimes(trace, self._bytes)
        if not self.inferred:
            self._backdate(resized)

    def __len__(self) -> int:
        return len(self.first)

    @property
    def devices(self) -> list[str]:
        return list(self._is_on)

    def nbytes(self, among: Rows) -> Column:
        return self._bytes[self.trace.tensors["spec"].take(self.first[among])]

    def tensor_bytes(self, tensors: Column) -> Column:
        return self._own_bytes[self.trace.tensors["spec"][tensors]]

    def bytes_on(self, device: str, among: Rows) -> Column:
        """0 for a buffer that lies on another device, or that no op saw alive."""
        specs = self.trace.tensors["spec"].take(self.first[among])
        return self._bytes[specs] * (self._is_on[device][specs] & (self.start[among] < self.end[among]))

    def select(self, device: str, test: Callable[[slice], Column]) -> Column:
        """The buffers that take up room on the device and pass the test."""
        found = rows_where(len(self), test)
        return found[self.bytes_on(device, found) > 0]

    def alive_in(self, device: str, first: int, end: int) -> Column:
        return self.select(device, lambda block: (self.start[block] < end) & (self.end[block] > first))

    def tensors_in(self, among: Column) -> Column:
        """The rows of the tensors that lie in these buffers."""
        is_wanted = np.zeros(len(self), bool)
        is_wanted[among] = True
        return rows_where(len(self.owner), lambda block: is_wanted.take(self.owner[block]))

    def born(self, among: Rows) -> Column:
        """When the trace first has each, which may be after its start."""
        return made_at(self.trace, self.first[among])

    def is_made(self, among: Rows) -> Column:
        return self.trace.tensors["producer"].take(self.first[among]) >= 0

    def maker(self, among: Rows) -> Column:
        """The id of the site that made each or, if none did, minus that of the stack where it was seen."""
        maker = self.sites(self.born(among)).astype(np.int64)
        if len(outside := np.flatnonzero(~self.is_made(among))):
            maker[outside] = -sightings(self.trace, self.first[among][outside], "stack").astype(np.int64)
        return maker

    def sites(self, rows: Column) -> Column:
        """Of these ops. A tensor may be seen after the last op, which then stands in."""
        return self.trace.ops["site"].take(rows, mode="clip")

    def in_phase(self, rows: Column, *phases: str) -> Column:
        """Whether each of these ops ran in one of the phases."""
        return np.isin(self._phases[self.sites(rows)], [PHASES.index(phase) for phase in phases])

    @cached_property
    def _phases(self) -> Lookup:
        sites = self.trace.catalog.site_messages
        return Lookup({number: PHASES.index(site.phase) for number, site in sites.items() if site.phase in PHASES}, -1)

    @cached_property
    def last_backward(self) -> Column:
        """By op: the row of the last op that differentiates it, or -1."""
        ops = self.trace.ops
        last = np.full(len(self.trace), -1, self.start.dtype)
        for block in blocks(len(last)):
            rows = block.start + np.flatnonzero(ops["forward"][block] >= 0)
            forward = find_rows(ops["index"], ops["forward"][rows])
            last[forward[forward >= 0]] = rows[forward >= 0]
        return last

    def marked(self, *roles: Role) -> tuple[Column, Column]:
        """The rows of the marks with these roles, and their buffers."""
        marks = self.trace.tables["marks"]
        rows = np.flatnonzero(np.isin(marks["role"], roles))
        tensors = self.trace.tensor_rows(marks["id"][rows])
        return rows[tensors >= 0], self.owner[tensors[tensors >= 0]]

    @cached_property
    def role(self) -> Column:
        role = np.zeros(len(self), np.uint8)
        for each in reversed(_ROLE_KINDS):
            _, buffers = self.marked(each)
            role[buffers] = each
        return role

    @cached_property
    def name(self) -> Column:
        """Ids of texts."""
        name = np.zeros(len(self), np.uint32)
        rows, buffers = self.marked(Role.PARAMETER, Role.BUFFER, Role.GRADIENT)
        name[buffers] = self.trace.tables["marks"]["name"][rows]
        return name

    def backward_uses(self, at: Column) -> Column:
        """The last rows at which a backward pass read these buffers, or differentiated the ops that made them."""
        uses, made = self.last_use[at], at[self.is_made(at)]
        return np.append(uses[self.in_phase(uses, "backward")], self.last_backward[self.born(made)])

    def describe(self, buffer: int, view: int | None = None) -> Buffer:
        """With `view`, a row of `trace.tensors`, as that view of it."""
        trace, alone = self.trace, np.array([buffer])
        tensor = trace.tensor(int(trace.tensors["id"][self.first[buffer] if view is None else view]))
        place = place_of(trace, tensor) or _NOWHERE
        role, name = self.role[buffer], trace.catalog.text(int(self.name[buffer]))
        kind = _ROLE_KINDS.get(role) or _PHASE_KINDS.get(place.site.phase, place.site.phase)
        if kind == "data" and not role and self.start[buffer] < self.born(alone).item():
            kind = "optimizer"
        module = module_of(name) if name else place.site.stack.module
        nbytes = self.nbytes(alone).item() if view is None else _element_bytes(tensor.spec)
        shown = f"{name}.grad" if name and role == Role.GRADIENT else name
        return Buffer(place, tensor.id, tensor.spec, nbytes, kind, shown, module)

    def _backdate(self, resized: Column) -> None:
        """Some buffers are older than their first sighting: those from a gap, and an optimizer's existing state."""
        trace = self.trace
        outside = np.setdiff1d(rows_where(len(self), lambda block: ~self.is_made(block)), resized)
        outside = outside[self.start[outside] < len(trace)]
        starts = self.start[outside]
        resumes = np.unique(rows_at(trace, np.array([0, *(gap.index for gap in trace.notes.gaps)], np.int64)))
        resumed = resumes[resumes.searchsorted(starts, "right") - 1]
        step_start = trace.step_starts[trace.step_starts.searchsorted(starts, "right") - 1]
        # A batch that is first seen after a gap is as likely to be new, and has no name.
        is_carried = sightings(trace, self.first[outside], "arrival") == Arrival.CARRIED
        is_old = is_carried & np.isin(self.role[outside], (Role.PARAMETER, Role.BUFFER))
        self.start[outside] = np.select([is_old, self.in_phase(starts, "optimizer")], [resumed, step_start], starts)
