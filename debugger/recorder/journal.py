"""Commits the recorder's queue to the log in order, and follows damage on the way."""

import math
import uuid
from collections.abc import Callable, Iterable
from typing import Any

from eagerdbg.blame import Source
from eagerdbg.log.layout import (
    HAS_GRADIENTS,
    HAS_LOSS,
    HAS_SCALE,
    HEALTH,
    MASK,
    NAN,
    NONFINITE,
    NOTE_PACKERS,
    SKIPPED,
    WRITTEN,
    Arrival,
    Role,
)
from eagerdbg.log.writer import Writer
from eagerdbg.protos.debug_event_pb2 import Header
from eagerdbg.recorder.backlog import Backlog
from eagerdbg.recorder.damage import Damage, is_fresh_fault, is_unexplained
from eagerdbg.recorder.events import (
    CALL,
    INDEX,
    OUTPUTS,
    Capsule,
    Digest,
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
)
from eagerdbg.recorder.evidence import EvidenceRoom
from eagerdbg.recorder.retention import Retention
from eagerdbg.recorder.sources import Sources
from eagerdbg.recorder.values import INHERITS, PENDING, Value

_MAX_BUFFERED_BYTES = 8 << 20  # Below this, the program does not wait for the disk.
_ENCODED_AT_ONCE = 4000  # Executions. Many more would take memory that has to come fresh from the system.
_ONLY_IF_NONFINITE = {Role.REJECTED, Role.FATAL, Role.LOSS_SCALE}
_STATE = {Role.PARAMETER, Role.BUFFER}


class Journal:
    def __init__(self, header: Header, retention: Retention) -> None:
        self.retention = retention
        self.damage = Damage()
        self.sources = Sources()
        self.steps_taken = 0
        self.late_faults: set[int] = set()  # Sites whose faults were reported after their operands were gone.
        self._header = header
        self._run_id = uuid.uuid4().hex[:8]
        self._settings: dict[str, str] = {}
        self._trains = False
        self._step_start = 0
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
        }
        self._open_segment(first_index=0)

    def take(self, backlog: Backlog, flush: bool) -> None:
        """Stop at a summary that has yet to arrive. What is not written stays queued, so Ctrl-C loses nothing."""
        self.sources.keep_new_modules()
        events, (event_count, end) = backlog.events, backlog.extent()
        for _ in range(event_count):
            event: Any = events[0]
            if type(event) is tuple:
                if not self._examine(event):
                    end = event[INDEX]
                    break
            elif type(event) is Seen and event.value.flags & PENDING:
                end = event.at.index_
                break
            elif type(event) is NewSegment:
                self._next_segment(backlog, event.index_)
            else:
                self._handlers[type(event)](event)
            events.popleft()
        self._write_executions(backlog, end)
        self.writer.add_rows("frees", [backlog.frees.popleft() for _ in range(len(backlog.frees))])
        if flush or self.writer.buffered_bytes >= _MAX_BUFFERED_BYTES:
            self.writer.flush()
        elif self.writer.unencoded >= _ENCODED_AT_ONCE:
            self.writer.encode()

    def _write_executions(self, backlog: Backlog, end: int) -> None:
        """Those before the index `end`. The writer may have some already, if Ctrl-C came in between."""
        backlog.drop(self.writer.next_index)
        indexes, times, steps, calls, forwards, inputs, outputs, _ = backlog.columns(end)
        if indexes:
            sites, arguments = [call.site for call in calls], [call.arguments for call in calls]
            origins = [forward[INDEX] if forward else index for index, forward in zip(indexes, forwards, strict=True)]
            self.writer.add_executions(indexes, times, steps, sites, arguments, origins, inputs, outputs)
            backlog.drop(end)

    def close(self) -> None:
        self.writer.streams.close()

    def _open_segment(self, first_index: int) -> None:
        self._header.first_index = first_index
        self.writer = Writer(self.retention.next_folder(), self._run_id, self._header, self.sources.lines)
        self.writer.notes.settings.update(self._settings)
        self.retention.begin(self.writer.streams.files)

    def _next_segment(self, backlog: Backlog, first_index: int) -> None:
        self._write_executions(backlog, first_index)
        self.writer.flush()
        self.close()
        self._open_segment(first_index)

    def _note(self, note: Note) -> None:
        self._settings.update(note.notes.settings)
        if note.stack:
            self.writer.define_stack(note.stack)
        self.writer.notes.MergeFrom(note.notes)

    def _examine(self, execution: Execution) -> bool:
        """Follow the non-finite results. Return false if some summary is still on its way."""
        index, _, step, call, _, inputs, outputs, flags = execution
        if flags & PENDING:
            for value in outputs:
                if value.flags & INHERITS:
                    value.flags = value.flags & ~(PENDING | INHERITS) | inputs[0].flags & HEALTH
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
            elif flags & PENDING and not (following and value.flags & NAN):  # It may have added to those it was given.
                make_capsule = None
            if make_capsule and (capsule := make_capsule()):
                self._hold(capsule, execution, value)
            if following and value.flags & WRITTEN:
                self._check_state(value, Moment(index + 1, step, call.site.stack))
        return True

    def _hold(self, capsule: Capsule, execution: Execution, result: Value) -> None:
        capsule.index = execution[INDEX]
        capsule.values = [kept._replace(tensor=kept.tensor or result.id) for kept in capsule.values]
        self.damage.attach(capsule, execution[OUTPUTS])
        self._evidence.admit(capsule, execution[CALL].site.id, self.writer)

    def _seen(self, seen: Seen) -> None:
        value = seen.value
        if value.spec.deferred and seen.arrival is Arrival.DERIVED and is_unexplained(value, seen.parents):
            seen = seen._replace(arrival=Arrival.CHANGED)  # That took its summary, which has only now arrived.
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
        value, at, role, name = mark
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
        self.writer.add_marks([value], [name], *at, role)

    def _judge(self, mark: Mark) -> None:
        if mark.role is Role.REJECTED:
            self._step.flags |= SKIPPED
        harm = self.damage.judge(mark, undecided=self._step.flags & (HAS_SCALE | HAS_GRADIENTS | SKIPPED) == HAS_SCALE)
        if mark is self.damage.first or mark is self.damage.lasting:
            self.retention.pin()
        for capsule in harm.evidence if harm else ():
            self._evidence.write(capsule, self.writer, harmful=True)

    def _update(self, update: Update) -> None:
        names = [parameter.home.name for parameter in update.parameters]
        for gradient, name in zip(update.gradients, names, strict=True):
            if gradient.flags & NONFINITE:
                self._judge(Mark(gradient, update.at, Role.GRADIENT, name))
        self.writer.add_marks(update.gradients, names, *update.at, Role.GRADIENT)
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
        if end.index_ > self._step_start and (self._step.flags or not self._trains):
            self.steps_taken += 1
        self._step, self._step_start = StepStatistics(), end.index_


def _joint_norm(norm: float, values: Iterable[Value]) -> float:
    """A finite tensor whose norm is unknown is left out."""
    return math.hypot(norm, *[value.norm for value in values if value.flags & NONFINITE or not math.isnan(value.norm)])
