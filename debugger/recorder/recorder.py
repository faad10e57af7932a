"""Numbers what the adapters report and queues it for the journal. It is shared by all adapters and threads."""

import _thread
import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import TracebackType
from typing import Any, TypeVar

from numpy.typing import NDArray

from eagerdbg.errors import describe_error
from eagerdbg.log.entries import Stack, Text
from eagerdbg.log.layout import NONFINITE, Role
from eagerdbg.protos.notes_pb2 import End, Failure, Gap, Notes
from eagerdbg.recorder.backend import Deferral
from eagerdbg.recorder.backlog import Backlog
from eagerdbg.recorder.breakpoints import Breakpoints
from eagerdbg.recorder.definitions import Definitions
from eagerdbg.recorder.events import (
    CALL,
    INDEX,
    INPUTS,
    Call,
    Event,
    Execution,
    Mark,
    Moment,
    NewSegment,
    Note,
    StepEnd,
    Update,
)
from eagerdbg.recorder.journal import Journal
from eagerdbg.recorder.options import Options
from eagerdbg.recorder.stacks import Stacks
from eagerdbg.recorder.steps import Steps
from eagerdbg.recorder.values import Value
from eagerdbg.text import warn

FLUSH_SECONDS = 0.2
_LAST_OPS = 16
_MAX_WAITING = 1 << 15

Result = TypeVar("Result")


class Recorder:
    def __init__(self, journal: Journal, options: Options, stacks: Stacks) -> None:
        self.journal = journal
        self.options = options
        self.mode = options.mode
        self.stacks = stacks
        self.steps = Steps(self._step_changed)
        self.definitions = Definitions()
        self.backlog = Backlog(self.steps, self._after_batch)
        self.active = True  # False once the recording has ended or failed.
        self.paused = not options.records(0)  # Outside the chosen steps. Adapters then count steps and nothing else.
        self.recording = not self.paused  # Active, and not paused.
        self.breakpoints = (
            Breakpoints(options, self._looking_away) if options.stop_on_fault or options.break_on else None
        )
        self.deferrals: list[Deferral] = []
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
        self._paused_from = 0
        self._steps_in_segment = 0
        self._ending: object = None  # The writer of the segment whose end has been queued.
        self._last_failure: Execution | None = None
        self.lock = threading.RLock()  # Held while the journal works.
        self._held = False
        self._closed = False
        # A bare thread, which the program does not find in `threading.enumerate()`.
        with suppress(RuntimeError):  # At exit none can start, and none is needed: the program has recorded nothing.
            _thread.start_new_thread(self._flush_on_a_timer, ())

    @property
    def executions(self) -> int:
        return self.backlog.next_index

    def commit_failure(
        self, call: Call, forward: Execution | None, inputs: Sequence[Value], error: BaseException
    ) -> None:
        self._last_failure = self.backlog.commit(call, forward, inputs, (), 0)
        self.note(Notes(failures=[Failure(index=self._last_failure[INDEX], error=describe_error(error))]))

    @property
    def has_failed_op(self) -> bool:
        return self._last_failure is not None

    def queue(self, event: Event) -> None:
        if self.active:
            self.backlog.events.append(event)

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

    @contextmanager
    def _looking_away(self) -> Iterator[None]:
        """What the user tries out in a debugger is no part of the program."""
        self.recording = False
        try:
            with self.steps.frozen():
                yield
        finally:
            self.recording = self.active and not self.paused

    def _step_changed(self, previous: int) -> None:
        if not self.paused:
            self._step_ended(previous)
        self.set_paused(not self.options.records(self.steps.current))
        if self.recording:
            self._mind_segment()
        for callback in self.on_step:
            callback()

    def _step_ended(self, step: int) -> None:
        self.queue(StepEnd(self.executions, step, time.time()))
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
            self.queue(NewSegment(self.executions))
            self._break_continuity()
            self.drain()

    def _break_continuity(self) -> None:
        self.first_continuous_id = self.backlog.next_tensor
        for forget in self.on_discontinuity:
            forget()

    def drain(self, flush: bool = False, wait: bool = False) -> None:
        """Hand the backlog to the journal. With `wait`, also what is waiting for a device."""
        self._with_journal(lambda: self._hand_over(flush, wait or len(self.backlog) > _MAX_WAITING))

    def _with_journal(self, work: Callable[[], None]) -> None:
        with self.lock:
            if self._closed or self._held:
                return
            self._held = True  # A signal handler or a finalizer may run ops in the middle of this.
            try:
                work()
            except Exception as error:
                self.backlog.clear()
                self.fail(error)
            finally:
                self._held = False

    def _after_batch(self) -> None:
        """An op waits for the disk only when the queue has grown long."""
        if not self._held or len(self.backlog) > _MAX_WAITING:
            self.drain()
        self._mind_segment()

    def _hand_over(self, flush: bool, wait: bool) -> None:
        for deferral in self.deferrals:
            deferral.settle(wait)
        self.journal.take(self.backlog, flush)

    def _flush_on_a_timer(self) -> None:
        """A busy program encodes its own ops, which is quicker than taking turns, and leaves only the disk to us."""
        due = time.monotonic() + FLUSH_SECONDS
        while self.active:
            time.sleep(FLUSH_SECONDS / 4)
            if self.journal.writer.streams.buffers["execution"]:
                self._with_journal(lambda: self.journal.writer.streams.flush())
            elif time.monotonic() >= due:
                self.drain(flush=True)
            else:
                continue
            due = time.monotonic() + FLUSH_SECONDS

    def attempt(self, work: Callable[..., Result], *args: Any) -> Result | None:
        """Do some recording, which must not raise into the program."""
        try:
            return work(*args) if self.active else None
        except Exception as error:
            self.fail(error)
            return None

    def fail(self, error: Exception) -> None:
        """Give up recording, and let the program go on."""
        if self.active:
            reason = describe_error(error)
            warn(f"recording stopped, and the program goes on: {reason}")
            self._end(End(recorder_error=reason))

    def close(self, error: str = "", traceback: TracebackType | None = None) -> None:
        """`error` is the exception or signal that ended the program."""
        while self.active and self.on_close:
            self.on_close.pop()()
        if self.recording and error:
            self._mark_what_was_fatal()
        stack = self.attempt(self.stacks.of_traceback, traceback) if traceback else None
        self._end(End(error=error, stack=stack.id if stack else 0), stack)

    def _mark_what_was_fatal(self) -> None:
        """A program that dies in an op, or right after testing for NaNs, has been harmed by those it looked at."""
        for execution in list(self.backlog.recent)[-_LAST_OPS:]:
            call, inputs = execution[CALL], execution[INPUTS]
            if execution is self._last_failure or call.tests_finiteness:
                for value in inputs:
                    self.queue(Mark(value, self.moment(call.site.stack), Role.FATAL, None))

    def _end(self, end: End, stack: Stack | None = None) -> None:
        with self.lock:
            if self._closed:
                return
            if self.paused:
                self._note_gap(self.steps.current + 1)
            else:
                self._step_ended(self.steps.current)
            end.executions = self.executions
            self.queue(Note(Notes(end=end), stack))
            self.active, self.recording, self._closed = False, False, True
            try:
                self._hand_over(flush=True, wait=True)
            except Exception as error:
                if not end.recorder_error:
                    warn(f"the end of the trace is lost: {describe_error(error)}")
            finally:
                self.journal.close()

    def abandon(self) -> None:
        """In a forked child: the files and all that is queued are the parent's."""
        self.active, self.recording, self._closed = False, False, True
        self.lock, self.backlog.lock = threading.RLock(), threading.RLock()
        self.journal.close()
