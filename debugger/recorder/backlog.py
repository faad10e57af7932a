"""Numbers executions and tensors, and holds all events in program order until the journal takes them."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from eagerdbg.log.layout import MAX_OPERANDS, NONFINITE
from eagerdbg.recorder.events import FIELDS, INDEX, Call, Event, Execution, Seen
from eagerdbg.recorder.steps import Steps
from eagerdbg.recorder.values import SUSPECT, Value

# As many executions are freed as are made, so the garbage collector does not run for our sake.
_BATCH = _RECENT = 1024


class Backlog:
    def __init__(self, steps: Steps, after_batch: Callable[[], None]) -> None:
        self.next_index = 0
        self.next_tensor = 1
        self.recent: deque[Execution] = deque(maxlen=_RECENT)
        self.events: deque[Event] = deque()  # Of the executions, only those that need a closer look.
        self.frees: deque[tuple[int, int]] = deque()  # A storage, and the index of the next execution.
        self._fields: list[Any] = []  # Those of all executions, end to end.
        self._steps = steps
        self._after_batch = after_batch
        self.lock = threading.RLock()

    def __len__(self) -> int:
        return len(self._fields) // FIELDS

    def commit(
        self, call: Call, forward: Execution | None, inputs: Sequence[Value], outputs: Sequence[Value], flags: int
    ) -> Execution:
        if len(inputs) > MAX_OPERANDS:  # Keep those that matter most.
            inputs = sorted(inputs, key=lambda value: not value.flags & NONFINITE)[:MAX_OPERANDS]
        now = time.time()
        try:
            self.lock.acquire()  # It takes half the time of `with`.
            for value in outputs:
                value.id = self.next_tensor
                self.next_tensor += 1
            index = self.next_index
            execution = index, now, self._steps.current, call, forward, inputs, outputs, flags
            self.next_index = index + 1
            self._fields += execution
            if flags & SUSPECT or call.tests_finiteness:
                self.events.append(execution)
        finally:
            self.lock.release()
        self.recent.append(execution)
        if not index % _BATCH:
            self._after_batch()
        return execution

    def commit_seen(self, seen: Seen) -> None:
        with self.lock:
            seen.value.id = self.next_tensor
            self.next_tensor += 1
            self.events.append(seen)

    def extent(self) -> tuple[int, int]:
        """How many events there are, and the index of the execution after them."""
        with self.lock:
            return len(self.events), self.next_index

    def columns(self, end: int) -> list[list[Any]]:
        """The fields of the executions before this index."""
        stop = self._position(end)
        return [self._fields[field:stop:FIELDS] for field in range(FIELDS)]

    def drop(self, end: int) -> None:
        del self._fields[: self._position(end)]

    def clear(self) -> None:
        self.events.clear()
        self._fields.clear()

    def _position(self, index: int) -> int:
        return max(index - self._fields[INDEX], 0) * FIELDS if self._fields else 0
