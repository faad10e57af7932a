"""Numbers what the adapters report and queues it for the journal. It is shared by all adapters and threads."""

import _thread
import itertools
import json
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from numpy.typing import NDArray

from eagerdbg.blame import Operation, constant_kinds
from eagerdbg.errors import describe_error
from eagerdbg.families import FINITENESS_TESTS
from eagerdbg.log.entries import Site, Stack, Text
from eagerdbg.log.layout import MAX_OPERANDS, NONFINITE, Role
from eagerdbg.protos.notes_pb2 import End, Failure, Gap, Notes
from eagerdbg.recorder.backend import Deferral
from eagerdbg.recorder.breakpoints import Breakpoints
from eagerdbg.recorder.events import (
    Call,
    Event,
    Execution,
    Mark,
    Moment,
    NewSegment,
    Note,
    Seen,
    StepEnd,
    Update,
    Value,
)
from eagerdbg.recorder.journal import Journal
from eagerdbg.recorder.options import Options
from eagerdbg.recorder.stacks import Stacks
from eagerdbg.recorder.steps import Steps
from eagerdbg.vocabulary import common_name

FLUSH_SECONDS = 0.05  # Often enough that the writing is nearly all done by the timer, beside the program.
# Ops are encoded in batches, while that code is in the processor's cache.
_BATCH = 256
_RECENT = 256
_LAST_OPS = 16
_encode_json = json.JSONEncoder(separators=(",", ":")).encode
_MAX_WAITING = 1 << 15


class Recorder:
    def __init__(self, journal: Journal, options: Options, stacks: Stacks) -> None:
        self.journal = journal
        self.options = options
        self.mode = options.mode
        self.stacks = stacks
        self.steps = Steps(self._step_changed)
        self.active = True  # False once the recording has ended or failed.
        self.paused = not options.records(0)  # Outside the chosen steps. Adapters then count steps and nothing else.
        self.recording = not self.paused  # Active, and not paused.
        self.breakpoints = Breakpoints(options) if options.stop_on_fault or options.break_on else None
        self.deferrals: list[Deferral] = []
        self.executions = 0
        self.recent: deque[Execution] = deque(maxlen=_RECENT)
        self.ids = itertools.count(1)  # For sites, specs and texts.
        self.storage_ids = itertools.count(1)
        # After a gap or a new segment, every tensor is announced again.
        self.on_discontinuity: list[Callable[[], None]] = []
        self.child_launcher: list[str] = []  # Words that, put after `python`, make a new process join this trace.
        # The recorded NumPy values that an entering array was made from. The NumPy adapter sets it.
        self.find_origins: Callable[[NDArray[Any]], list[Value]] | None = None
        # The forward ops that a backward pass may still refer to, in order. An adapter that has them sets it.
        self.forward_history: Callable[[], Iterable[Execution]] = tuple
        self.on_step: list[Callable[[], None]] = []
        self.on_close: list[Callable[[], None]] = []
        self.after_first_step: list[Callable[[], None]] = []
        self.discontinuous = False
        self.first_continuous_id = 0
        self.text = lru_cache(maxsize=1 << 10)(self._new_text)
        self.site = lru_cache(maxsize=1 << 17)(self._new_site)
        self._next_tensor = 1
        self._paused_from = 0
        self._steps_in_segment = 0
        self._ending: object = None  # The writer of the segment whose end has been queued.
        self._last_failure: Execution | None = None
        self._pending: deque[Event] = deque()
        self._frees: deque[tuple[int, int]] = deque()
        self.lock = threading.RLock()  # Held while the journal works.
        self._numbering = threading.RLock()
        self._held = False
        self._closed = False
        # A bare thread, which the program does not find in `threading.enumerate()`.
        with suppress(RuntimeError):  # At exit none can start, and none is needed: the program has recorded nothing.
            _thread.start_new_thread(self._flush_on_a_timer, ())

    def _new_text(self, text: str) -> Text:
        return Text(next(self.ids), text)

    def _new_site(
        self,
        op_type: str,
        phase: str,
        stack: Stack,
        forward_stack: Stack | None = None,
        derivative: str = "",
        graph_id: str = "",
        thread: str = "",
    ) -> Site:
        return Site(next(self.ids), op_type, phase, stack, forward_stack, derivative, graph_id, thread)

    def call(self, site: Site, arguments: dict[str, Any]) -> Call:
        """`arguments` is plain data by parameter name, with `{"operand": n}` standing for the op's n-th input."""
        operation = Operation(common_name(site.op_type), site.phase == "backward", constant_kinds(arguments))
        return Call(site, self.text(_encode_json(arguments)), operation, operation.name in FINITENESS_TESTS)

    def commit(
        self, call: Call, forward: Execution | None, inputs: Sequence[Value], outputs: Sequence[Value], flags: int
    ) -> Execution:
        if len(inputs) > MAX_OPERANDS or len(outputs) > MAX_OPERANDS:
            inputs, outputs = self._within_limits(call, inputs, outputs)
        with self._numbering:
            number = self._next_tensor
            for value in outputs:
                value.id = number
                number += 1
            self._next_tensor = number
            index = self.executions
            execution = index, time.time(), self.steps.current, call, forward, inputs, outputs, flags
            self.executions = index + 1
            self._pending.append(execution)
        self.recent.append(execution)
        if not index % _BATCH:
            self._drain_unless_busy()
            self._mind_segment()
        return execution

    @staticmethod
    def _within_limits(
        call: Call, inputs: Sequence[Value], outputs: Sequence[Value]
    ) -> tuple[Sequence[Value], Sequence[Value]]:
        """Keep the operands that matter most. Results past the limit are seen afresh when they are used."""
        for value in outputs[MAX_OPERANDS:]:
            value.home.windows.clear()
            value.home.contents = [kept for kept in value.home.contents if kept is not value]
        if len(inputs) > MAX_OPERANDS:
            inputs = sorted(inputs, key=lambda value: not value.flags & NONFINITE)
        return inputs[:MAX_OPERANDS], outputs[:MAX_OPERANDS]

    def commit_failure(
        self, call: Call, forward: Execution | None, inputs: Sequence[Value], error: BaseException
    ) -> None:
        self._last_failure = self.commit(call, forward, inputs, (), 0)
        self.note(Notes(failures=[Failure(index=self._last_failure[0], error=describe_error(error))]))

    @property
    def has_failed_op(self) -> bool:
        return self._last_failure is not None

    def commit_seen(self, seen: Seen) -> None:
        with self._numbering:
            seen.value.id = self._next_tensor
            self._next_tensor += 1
            self._pending.append(seen)

    def queue(self, event: Event) -> None:
        if self.active:
            self._pending.append(event)

    def note(self, notes: Notes) -> None:
        self.queue(Note(notes))

    def settings(self, settings: dict[str, object]) -> None:
        self.note(Notes(settings={name: str(value) for name, value in settings.items()}))

    def moment(self, stack: Stack) -> Moment:
        return Moment(self.executions, self.steps.current, stack)

    def mark(self, value: Value, role: Role, stack: Stack, name: Text | None = None) -> None:
        self.queue(Mark(value, self.moment(stack), role, name))
        if self.breakpoints and value.flags & NONFINITE:
            self.look_for_fault()

    def update(self, stack: Stack, parameters: Sequence[Value], gradients: Sequence[Value]) -> None:
        """An optimizer is about to apply these gradients to these parameters."""
        self.queue(Update(self.moment(stack), parameters, gradients))
        self.look_for_fault()

    def look_for_fault(self) -> None:
        if self.breakpoints and self.breakpoints.awaits_fault:
            self.drain(wait=True)
            if self.journal.damage.first:
                self.drain(flush=True)
                self.breakpoints.at_fault()

    def freed(self, storage: int) -> None:
        """This runs wherever a buffer dies, even inside the recorder, so it takes no lock."""
        if self.active:
            self._frees.append((storage, self.executions))

    def _step_changed(self, previous: int) -> None:
        if not self.paused:
            self._step_ended(previous)
        self.set_paused(not self.options.records(self.steps.current))
        if self.recording:
            self._mind_segment()
        for callback in self.on_step:
            callback()

    def _step_ended(self, step: int) -> None:
        self.queue(StepEnd(step, time.time()))
        self._steps_in_segment += 1
        while self.after_first_step:
            self.after_first_step.pop()()

    def set_paused(self, paused: bool) -> None:
        if paused and not self.paused:
            self._paused_from = self.steps.current
        elif self.paused and not paused:
            self._note_gap(self.steps.current)
            self.discontinuous = True
            self._break_continuity()
        self.paused, self.recording = paused, self.active and not paused

    def _note_gap(self, end_step: int) -> None:
        reason = "watched only" if self.options.watch else "outside the chosen steps"
        gap = Gap(index=self.executions, first_step=self._paused_from, end_step=end_step, reason=reason)
        self.note(Notes(gaps=[gap]))

    def _mind_segment(self) -> None:
        writer = self.journal.writer
        if writer is not self._ending and self.journal.retention.is_full(writer.total_bytes, self._steps_in_segment):
            self._ending, self._steps_in_segment = writer, 0
            self.queue(NewSegment())
            self._break_continuity()
            self.drain()

    def _break_continuity(self) -> None:
        self.first_continuous_id = self._next_tensor
        for forget in self.on_discontinuity:
            forget()

    def drain(self, flush: bool = False, wait: bool = False) -> None:
        """Hand the queue to the journal. With `wait`, also what is waiting for a device."""
        with self.lock:
            if self._closed or self._held:
                return
            self._held = True  # A signal handler or a finalizer may run ops in the middle of this.
            try:
                self._hand_over(flush, wait or len(self._pending) > _MAX_WAITING)
            except Exception as error:
                self._pending.clear()
                self.fail(error)
            finally:
                self._held = False

    def _drain_unless_busy(self) -> None:
        """An op waits for the disk only when the queue has grown long."""
        if not self._held or len(self._pending) > _MAX_WAITING:
            self.drain()

    def _hand_over(self, flush: bool, wait: bool) -> None:
        for deferral in self.deferrals:
            deferral.settle(wait)
        self.journal.take(self._pending, self._frees, flush)

    def _flush_on_a_timer(self) -> None:
        while self.active:
            time.sleep(FLUSH_SECONDS)
            self.drain(flush=True)

    def fail(self, error: Exception) -> None:
        """Give up recording, and let the program go on."""
        if self.active:
            reason = describe_error(error)
            print(f"eagerdbg: recording stopped, and the program goes on: {reason}", file=sys.stderr)
            self._end(End(recorder_error=reason))

    def close(self, error: str = "") -> None:
        """`error` is the exception or signal that ended the program."""
        while self.active and self.on_close:
            self.on_close.pop()()
        if self.recording and error:
            self._mark_what_was_fatal()
        self._end(End(error=error))

    def _mark_what_was_fatal(self) -> None:
        """A program that dies in an op, or right after testing for NaNs, has been harmed by those it looked at."""
        for execution in list(self.recent)[-_LAST_OPS:]:
            call, inputs = execution[3], execution[5]
            if execution is self._last_failure or call.tests_finiteness:
                for value in inputs:
                    self.queue(Mark(value, self.moment(call.site.stack), Role.FATAL, None))

    def _end(self, end: End) -> None:
        with self.lock:
            if self._closed:
                return
            if self.paused:
                self._note_gap(self.steps.current + 1)
            else:
                self._step_ended(self.steps.current)
            end.executions = self.executions
            self.note(Notes(end=end))
            self.active, self.recording, self._closed = False, False, True
            try:
                self._hand_over(flush=True, wait=True)
            except Exception as error:
                if not end.recorder_error:
                    print(f"eagerdbg: the end of the trace is lost: {describe_error(error)}", file=sys.stderr)
            finally:
                self.journal.close()

    def abandon(self) -> None:
        """In a forked child: the files and all that is queued are the parent's."""
        self.active, self.recording, self._closed = False, False, True
        self.lock, self._numbering = threading.RLock(), threading.RLock()
        self.journal.close()
