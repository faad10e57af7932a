"""Numbers what the adapters report and queues it for the journal. It is shared by all adapters and threads."""

import _thread
import itertools
import json
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from eagerdbg.blame import Operation, constant_kinds
from eagerdbg.errors import describe_error
from eagerdbg.log.entries import Site, Stack, Text
from eagerdbg.log.layout import MAX_OPERANDS, NONFINITE, Role
from eagerdbg.modes import Mode
from eagerdbg.protos.notes_pb2 import End, Failure, Notes
from eagerdbg.recorder.events import Call, Event, Execution, Mark, Moment, Note, Seen, StepEnd, Value
from eagerdbg.recorder.journal import Journal
from eagerdbg.recorder.stacks import Stacks
from eagerdbg.recorder.steps import Steps
from eagerdbg.vocabulary import common_name

FLUSH_SECONDS = 0.25
# Ops are encoded in batches, while that code is in the processor's cache.
_BATCH = 128
_RECENT = 512
_TESTS_OF_FINITENESS = {"isnan", "isinf", "isfinite", "is_nan", "is_finite", "eq", "ne"}
_LAST_OPS = 16


class Recorder:
    def __init__(self, journal: Journal, mode: Mode, stacks: Stacks) -> None:
        self.journal = journal
        self.mode = mode
        self.stacks = stacks
        self.steps = Steps(self._step_ended)
        self.active = True  # Adapters stand aside once this is false.
        self.executions = 0
        self.recent: deque[Execution] = deque(maxlen=_RECENT)
        self.ids = itertools.count(1)  # For sites, specs and texts.
        self.storage_ids = itertools.count(1)
        # After a gap or a new segment, every tensor is announced again.
        self.on_discontinuity: list[Callable[[], None]] = []
        self.after_first_step: list[Callable[[], None]] = []
        self.discontinuous = False
        self.first_continuous_id = 0
        self.text = lru_cache(maxsize=1 << 12)(self._new_text)
        self.site = lru_cache(maxsize=1 << 17)(self._new_site)
        self._next_tensor = 1
        self._last_failure: Execution | None = None
        self._pending: deque[Event] = deque()
        self._frees: deque[tuple[int, int]] = deque()
        self._lock = threading.RLock()
        self._held = False
        self._closed = False
        # A bare thread, which the program does not find in `threading.enumerate()`.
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
        return Call(site, self.text(json.dumps(arguments, separators=(",", ":"))), operation)

    def commit(
        self, call: Call, forward: Execution | None, inputs: Sequence[Value], outputs: Sequence[Value], flags: int
    ) -> Execution:
        if len(inputs) > MAX_OPERANDS or len(outputs) > MAX_OPERANDS:
            inputs, outputs = self._within_limits(call, inputs, outputs)
        with self._lock:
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
        if len(self._pending) >= _BATCH:
            self.drain()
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

    def commit_seen(self, seen: Seen) -> None:
        with self._lock:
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

    def freed(self, storage: int) -> None:
        """This runs wherever a buffer dies, even inside the recorder, so it takes no lock."""
        if self.active:
            self._frees.append((storage, self.executions))

    def _step_ended(self, step: int) -> None:
        self.queue(StepEnd(step, time.time()))
        while self.after_first_step:
            self.after_first_step.pop()()

    def drain(self, flush: bool = False) -> None:
        with self._lock:
            if self._closed or self._held:
                return
            self._held = True  # A signal handler or a finalizer may run ops in the middle of this.
            try:
                self.journal.take(self._pending, self._frees, flush)
            except Exception as error:
                self._pending.clear()
                self.fail(error)
            finally:
                self._held = False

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
        if self.active and error:
            self._mark_what_was_fatal()
        self._end(End(error=error))

    def _mark_what_was_fatal(self) -> None:
        """A program that dies in an op, or right after testing for NaNs, has been harmed by those it looked at."""
        for execution in list(self.recent)[-_LAST_OPS:]:
            call, inputs = execution[3], execution[5]
            if execution is self._last_failure or call.operation.name in _TESTS_OF_FINITENESS:
                for value in inputs:
                    self.mark(value, Role.FATAL, call.site.stack)

    def _end(self, end: End) -> None:
        with self._lock:
            if self._closed:
                return
            self._step_ended(self.steps.current)
            end.executions = self.executions
            self.note(Notes(end=end))
            self.active, self._closed = False, True
            try:
                self.journal.take(self._pending, self._frees, flush=True)
            except Exception as error:
                if not end.recorder_error:
                    print(f"eagerdbg: the end of the trace is lost: {describe_error(error)}", file=sys.stderr)
            finally:
                self.journal.close()

    def abandon(self) -> None:
        """In a forked child: the files and all that is queued are the parent's."""
        self.active, self._closed = False, True
        self._lock = threading.RLock()
        self.journal.close()
