"""Commits the recorder's queue to the log in order, and follows damage on the way."""

import math
import uuid
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from eagerdbg.log.layout import HAS_GRADIENTS, HAS_LOSS, HAS_SCALE, NONFINITE, SKIPPED, WRITTEN, Role
from eagerdbg.log.writer import Writer
from eagerdbg.protos.debug_event_pb2 import Header
from eagerdbg.recorder.damage import Damage
from eagerdbg.recorder.events import (
    Capsule,
    Digest,
    Event,
    Evidence,
    Execution,
    Kept,
    Mark,
    Moment,
    Note,
    Seen,
    StepEnd,
    Update,
    Value,
)

# Each site's first capsule is written at once. The rest wait until what they show does harm, and have a budget
# of their own, which harmless values therefore cannot use up.
HARMLESS_CAPSULE_BYTES = 64 << 20
HARMFUL_CAPSULE_BYTES = 192 << 20
_HELD_CAPSULES = 256
_HELD_BYTES = 96 << 20
_BUFFER_BYTES = 1 << 20
_ALWAYS_MARKED = {Role.PARAMETER, Role.BUFFER, Role.GRADIENT, Role.LOSS, Role.INPUT}
_STATE = {Role.PARAMETER, Role.BUFFER}


@dataclass
class StepStatistics:
    loss: float = math.nan
    gradient_norm: float = 0.0
    parameter_norm: float = 0.0
    loss_scale: float = math.nan
    flags: int = 0


class Journal:
    def __init__(self, folder: Path, header: Header) -> None:
        self.folder = folder
        self.damage = Damage()
        self.writer = Writer(folder, uuid.uuid4().hex[:8], header)
        self.steps_taken = 0
        self._trains = False
        self._step_start = self._next_index = 0
        self._announced: dict[Value, Capsule] = {}
        self._held: deque[Capsule] = deque()
        self._step = StepStatistics()
        self._sites_with_capsules: set[int] = set()
        self._capsule_room = {False: HARMLESS_CAPSULE_BYTES, True: HARMFUL_CAPSULE_BYTES}
        self._handlers: dict[type, Callable[[Any], None]] = {
            Seen: self._seen,
            Mark: self._mark,
            Update: self._update,
            StepEnd: self._step_end,
            Digest: lambda event: self.writer.add_row("digests", event.value.id, event.digest),
            Kept: lambda event: self.writer.add_value(*event),
            Evidence: lambda event: self._announced.__setitem__(event.result, event.capsule),
            Note: lambda event: self.writer.notes.MergeFrom(event.notes),
        }

    def take(self, pending: deque[Event], frees: deque[tuple[int, int]], flush: bool) -> None:
        """An event leaves the queue only once it is written, so Ctrl-C in here loses nothing."""
        while pending:
            event: Any = pending[0]
            if type(event) is not tuple:
                self._handlers[type(event)](event)
            elif event[0] >= self._next_index:
                index, time, step, call, forward, inputs, outputs, flags = event
                if flags & NONFINITE:
                    self._nonfinite(event)
                self.writer.add_execution(
                    index, time, step, call.site, call.arguments, forward and forward[0], inputs, outputs
                )
                self._next_index = index + 1
            pending.popleft()
        while frees:
            self.writer.add_row("frees", *frees.popleft())
        if flush or self.writer.buffered_bytes >= _BUFFER_BYTES:
            self.writer.flush()

    def close(self) -> None:
        self.writer.streams.close()

    def _nonfinite(self, execution: Execution) -> None:
        index, _, step, call, _, _, outputs, _ = execution
        following = not self.damage.lasting
        if following:
            self.damage.follow(execution)
        for value in outputs:
            if capsule := self._announced.pop(value, None):
                self._hold(capsule, execution, value)
            if following and value.flags & WRITTEN:
                self._check_state(value, Moment(index + 1, step, call.site.stack))

    def _seen(self, seen: Seen) -> None:
        self.writer.add_seen(seen.value, *seen.at, seen.arrival)
        for parent in seen.parents:
            self.writer.add_row("links", seen.value.id, parent.id)
        if seen.value.flags & NONFINITE and not self.damage.lasting:
            self.damage.follow_arrival(seen)
            self._check_state(seen.value, seen.at)

    def _check_state(self, value: Value, at: Moment) -> None:
        if value.flags & NONFINITE and value.home.role in _STATE and value.id >= value.home.named_from:
            self._mark(Mark(value, at, value.home.role, value.home.name))

    def _mark(self, mark: Mark) -> None:
        value, (index, step, stack), role, name = mark
        if role is Role.LOSS:
            self._step.loss = value.norm
            self._step.flags |= HAS_LOSS
        elif role is Role.LOSS_SCALE:
            self._step.loss_scale = value.norm
            self._step.flags |= HAS_SCALE
        if value.flags & NONFINITE:
            self._judge(mark)
        elif role not in _ALWAYS_MARKED:
            return
        name_id = self.writer.define_text(name) if name else 0
        self.writer.add_row("marks", value.id, index, step, name_id, self.writer.define_stack(stack), role)

    def _judge(self, mark: Mark) -> None:
        harm = self.damage.judge(mark)
        if mark.role is Role.REJECTED:
            self._step.flags |= SKIPPED
        for capsule in harm.evidence if harm else ():
            self._write_capsule(capsule, harmful=True)

    def _update(self, update: Update) -> None:
        for parameter, gradient in zip(update.parameters, update.gradients, strict=True):
            self._mark(Mark(gradient, update.at, Role.GRADIENT, parameter.home.name))
        self._step.gradient_norm = _joint_norm(self._step.gradient_norm, update.gradients)
        self._step.parameter_norm = _joint_norm(self._step.parameter_norm, update.parameters)
        self._step.flags |= HAS_GRADIENTS

    def _step_end(self, end: StepEnd) -> None:
        self.writer.add_row("steps", *end, *vars(self._step).values())
        # As `info` counts them: what runs after the last update of a training run is not another step.
        self._trains |= bool(self._step.flags)
        if self._next_index > self._step_start and (self._step.flags or not self._trains):
            self.steps_taken += 1
        self._step, self._step_start = StepStatistics(), self._next_index

    def _hold(self, capsule: Capsule, execution: Execution, result: Value) -> None:
        capsule.index, site = execution[0], execution[3].site
        capsule.values = [kept._replace(tensor=kept.tensor or result.id) for kept in capsule.values]
        self.damage.attach(capsule, execution[6])
        if site.id not in self._sites_with_capsules:
            self._sites_with_capsules.add(site.id)
            self._write_capsule(capsule, harmful=False)
        self._held.append(capsule)
        while len(self._held) > _HELD_CAPSULES or sum(held.nbytes for held in self._held) > _HELD_BYTES:
            self._held.popleft().values = []

    def _write_capsule(self, capsule: Capsule, harmful: bool) -> None:
        if not capsule.values or capsule.nbytes > self._capsule_room[harmful]:
            return
        self._capsule_room[harmful] -= capsule.nbytes
        for kept in capsule.values:
            self.writer.add_value(*kept)
        self.writer.notes.capsules.add(
            index=capsule.index,
            tensors=[kept.tensor for kept in capsule.values],
            partial=capsule.partial,
            bad_rows=capsule.bad_rows,
            bad_row_count=capsule.bad_row_count,
        )
        capsule.values = []


def _joint_norm(norm: float, values: Iterable[Value]) -> float:
    """A finite tensor whose norm is unknown is left out."""
    return math.hypot(norm, *(value.norm for value in values if value.flags & NONFINITE or not math.isnan(value.norm)))
