"""Ties each backward node to the forward op that made it, by autograd's sequence numbers."""

import gc
import threading
from typing import Any

import torch

from eagerdbg.recorder.events import FORWARD, STEP, Execution, with_forward

_MAX_LINKS = 1 << 18  # For a program that never finishes a step.
_MAX_UNSEEN_NODES = 8
_KEPT_STEPS = 2
_YOUNG_OBJECTS = 300  # The garbage collector runs at 700.
_CopySlices = torch._C._functions.CopySlices
_sequence_number = torch._C._autograd._get_sequence_nr


class ForwardOps:
    """The forward ops of one thread, for this step and the one before."""

    def __init__(self) -> None:
        self.next_number: int = _sequence_number()
        self._thread = threading.get_ident()  # The one whose count that is.
        self._other_threads: dict[int, int] = {}
        self._step = 0
        self._current: dict[int, Execution] = {}
        self._previous: dict[int, Execution] = {}
        self._expired: list[Execution] = []

    def has_new_nodes(self) -> bool:
        """Whether this thread has numbered any since the last `add`. An accelerator's backward pass has its own."""
        if (thread := threading.get_ident()) != self._thread:
            self._other_threads[self._thread] = self.next_number
            self._thread, self.next_number = thread, self._other_threads.get(thread, 0)
        return bool(_sequence_number() != self.next_number)

    def add(self, execution: Execution, most: int = _MAX_UNSEEN_NODES) -> None:
        """Autograd numbers an op's node just before dispatching it, so all the new numbers are this op's."""
        if execution[STEP] != self._step or len(self._current) >= _MAX_LINKS:
            self._expired += self._previous.values()
            del self._expired[_KEPT_STEPS * len(self._previous) :]
            self._step, self._previous, self._current = execution[STEP], self._current, {}
        self._pace_freeing()
        if execution[FORWARD] is not None:  # Under create_graph, links would otherwise form a chain without end.
            execution = with_forward(execution, with_forward(execution[FORWARD], None))
        first, self.next_number = self.next_number, _sequence_number()
        if self.next_number == first + 1:
            self._current[first] = execution
        else:
            self._current |= dict.fromkeys(range(max(first, self.next_number - most), self.next_number), execution)

    def history(self) -> list[Execution]:
        return list(self._current.values())

    def find(self, node: Any) -> Execution | None:
        self._pace_freeing()
        number = node._sequence_nr()
        if type(node) is _CopySlices:  # It wraps an in-place op on a view, and is made after the op.
            number -= 1
        return self._current.get(number) or self._previous.get(number)

    def _pace_freeing(self) -> None:
        """Free old links just as fast as objects are made, or the garbage collector would run for our sake."""
        while self._expired and gc.get_count()[0] > _YOUNG_OBJECTS:
            self._expired.pop()
