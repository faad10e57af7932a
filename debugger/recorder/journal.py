"""Commits the recorder's queue to the log in order, and follows damage on the way."""

import math
import uuid
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from eagerdbg.blame import Source
from eagerdbg.log.layout import (
    CHECKED,
    HAS_GRADIENTS,
    HAS_LOSS,
    HAS_SCALE,
    MASK,
    NONFINITE,
    NOTE_PACKERS,
    SKIPPED,
    WRITTEN,
    Arrival,
    Role,
)
from eagerdbg.log.writer import Writer
from eagerdbg.protos.debug_event_pb2 import Header
from eagerdbg.recorder.damage import Damage, is_fresh_fault
from eagerdbg.recorder.events import (
    INHERITS,
    PENDING,
    Capsule,
    Digest,
    Event,
    Evidence,
    Execution,
    Kept,
    Mark,
    Moment,
    NewSegment,
    Note,
    Seen,
    StepEnd,
    StepStatistics,
    Update,
    Value,
)
from eagerdbg.recorder.evidence import EvidenceRoom
from eagerdbg.recorder.retention import Retention

_BUFFER_BYTES = 1 << 20
_ONLY_IF_NONFINITE = {Role.REJECTED, Role.FATAL, Role.LOSS_SCALE}
_STATE = {Role.PARAMETER, Role.BUFFER}


class Journal:
    def __init__(self, header: Header, retention: Retention) -> None:
        self.retention = retention
        self.damage = Damage()
        self.steps_taken = 0
        self.late_faults: set[int] = set()  # Sites whose faults were reported after their operands were gone.
        self._header = header
        self._run_id = uuid.uuid4().hex[:8]
        self._settings: dict[str, str] = {}
        self._trains = False
        self._step_start = self._next_index = 0
        self._step = StepStatistics()
        self._announced: dict[Value, Callable[[], Capsule | None]] = {}
        self._evidence = EvidenceRoom()
        self._handlers: dict[type, Callable[[Any], None]] = {
            Seen: self._seen,
            Mark: self._mark,
            Update: self._update,
            StepEnd: self._step_end,
            Digest: lambda event: self.writer.add_row("digests", event.value.id, event.digest),
            Kept: lambda event: self.writer.add_value(*event),
            Evidence: lambda event: self._announced.__setitem__(event.result, event.make_capsule),
            Note: self._note,
            NewSegment: self._next_segment,
        }
        self._open_segment()

    def take(self, pending: deque[Event], frees: deque[tuple[int, int]], flush: bool) -> None:
        """Stop at a summary that has yet to arrive. An event stays queued until written, so Ctrl-C loses nothing."""
        while pending:
            event: Any = pending[0]
            if type(event) is not tuple:
                if type(event) is Seen and event.value.flags & PENDING:
                    break
                self._handlers[type(event)](event)
            elif event[0] >= self._next_index:
                index, time, step, call, forward, inputs, outputs, flags = event
                if (flags & (NONFINITE | PENDING) or call.tests_finiteness) and not self._examine(event):
                    break
                self.writer.add_execution(
                    index, time, step, call.site, call.arguments, forward and forward[0], inputs, outputs
                )
                self._next_index = index + 1
            pending.popleft()
        self.writer.add_rows("frees", [frees.popleft() for _ in range(len(frees))])
        if flush or self.writer.buffered_bytes >= _BUFFER_BYTES:
            self.writer.flush()

    def close(self) -> None:
        self.writer.streams.close()

    def _open_segment(self) -> None:
        self._header.first_index = self._next_index
        self.writer = Writer(self.retention.next_folder(), self._run_id, self._header)
        self.writer.notes.settings.update(self._settings)
        self.retention.begin(self.writer.streams.files)

    def _next_segment(self, event: NewSegment) -> None:
        self.writer.flush()
        self.close()
        self._open_segment()

    def _note(self, note: Note) -> None:
        self._settings.update(note.notes.settings)
        self.writer.notes.MergeFrom(note.notes)

    def _examine(self, execution: Execution) -> bool:
        """Follow the non-finite results. Return false if some summary is still on its way."""
        index, _, step, call, _, inputs, outputs, flags = execution
        if flags & PENDING:
            for value in outputs:
                if value.flags & INHERITS:
                    value.flags = value.flags & ~(PENDING | INHERITS) | inputs[0].flags & (CHECKED | NONFINITE)
                    value.norm = inputs[0].norm
            if any(value.flags & PENDING for value in outputs):
                return False
        following = not self.damage.lasting
        if following:
            self.damage.follow(execution)
        for value in outputs:
            make_capsule = self._announced.pop(value, None)
            if flags & PENDING and is_fresh_fault(call, inputs, value.flags):
                self.late_faults.add(call.site.id)
            elif flags & PENDING:
                make_capsule = None
            if make_capsule and (capsule := make_capsule()):
                self._hold(capsule, execution, value)
            if following and value.flags & WRITTEN:
                self._check_state(value, Moment(index + 1, step, call.site.stack))
        return True

    def _hold(self, capsule: Capsule, execution: Execution, result: Value) -> None:
        capsule.index = execution[0]
        capsule.values = [kept._replace(tensor=kept.tensor or result.id) for kept in capsule.values]
        self.damage.attach(capsule, execution[6])
        self._evidence.admit(capsule, execution[3].site.id, self.writer)

    def _seen(self, seen: Seen) -> None:
        value = seen.value
        following = value.flags & NONFINITE and not self.damage.lasting
        if following:
            self.damage.follow_arrival(seen)
            if all(blame.source is Source.MASK for blame in (value.blames or {}).values()):
                value.flags |= MASK  # The op that wrote it may not stay in the trace.
        self.writer.add_seen(value, *seen.at, seen.arrival)
        for parent in seen.parents:
            self.writer.add_row("links", value.id, parent.id)
        # A storage that changed unseen may only have been allocated again. If it is read, the harm shows downstream.
        if following and seen.arrival is not Arrival.CHANGED:
            self._check_state(value, seen.at)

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
        elif role in _ONLY_IF_NONFINITE:
            return
        name_id = self.writer.define_text(name) if name else 0
        self.writer.add_row("marks", value.id, index, step, name_id, self.writer.define_stack(stack), role)

    def _judge(self, mark: Mark) -> None:
        if mark.role is Role.REJECTED:
            self._step.flags |= SKIPPED
        harm = self.damage.judge(mark, undecided=self._step.flags & (HAS_SCALE | HAS_GRADIENTS | SKIPPED) == HAS_SCALE)
        if mark is self.damage.first or mark is self.damage.lasting:
            self.retention.pin()
        for capsule in harm.evidence if harm else ():
            self._evidence.write(capsule, self.writer, harmful=True)

    def _update(self, update: Update) -> None:
        for parameter, gradient in zip(update.parameters, update.gradients, strict=True):
            self._mark(Mark(gradient, update.at, Role.GRADIENT, parameter.home.name))
        self._step.gradient_norm = _joint_norm(self._step.gradient_norm, update.gradients)
        self._step.parameter_norm = _joint_norm(self._step.parameter_norm, update.parameters)
        self._step.flags |= HAS_GRADIENTS

    def _step_end(self, end: StepEnd) -> None:
        statistics = end.statistics or self._step
        row = end.step, end.time, *vars(statistics).values()
        self.writer.add_row("steps", *row)
        self.retention.add_step(NOTE_PACKERS["steps"](*row))
        # As `info` counts them: what runs after the last update of a training run is not another step.
        self._trains |= bool(self._step.flags)
        if self._next_index > self._step_start and (self._step.flags or not self._trains):
            self.steps_taken += 1
        self._step, self._step_start = StepStatistics(), self._next_index


def _joint_norm(norm: float, values: Iterable[Value]) -> float:
    """A finite tensor whose norm is unknown is left out."""
    return math.hypot(norm, *(value.norm for value in values if value.flags & NONFINITE or not math.isnan(value.norm)))
