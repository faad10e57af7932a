"""Counts training steps as the script itself would.

An update does not end its step: the logging after it, and any other optimizers, belong to the same iteration.
The next step begins when the program gets back to a line above the update, which means that its loop came round.
"""

import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

from eagerdbg.log.entries import Stack


class Steps:
    def __init__(self, on_change: Callable[[int], None]) -> None:
        self.current = 0
        self.updated_at: Stack | None = None  # While set, adapters call `before_op`.
        self.expected_updaters: set[Hashable] = set()
        self._updaters: set[Hashable] = set()
        self._by_hand = False
        self._on_change = on_change
        self._comparisons: dict[tuple[Stack, Stack], tuple[int, int]] = {}
        self._left_at = math.inf  # The outermost frame that has moved on from its line since the update.

    def set(self, step: int, by_hand: bool = False) -> None:
        """Once the program has set a step by hand, nothing else moves the count."""
        if self._by_hand and not by_hand:
            return
        self._by_hand = by_hand
        self.expected_updaters = self._updaters or self.expected_updaters
        self.updated_at, self._updaters = None, set()
        if step != self.current:
            previous, self.current = self.current, step
            self._on_change(previous)

    @contextmanager
    def frozen(self) -> Iterator[None]:
        before, self._by_hand = (self._by_hand, self._left_at), True
        try:
            yield
        finally:
            self._by_hand, self._left_at = before

    def before_op(self, stack: Stack) -> None:
        if self.updated_at is not None:
            key = self.updated_at, stack
            if key not in self._comparisons:
                self._comparisons[key] = _compare(stack, self.updated_at)
            order, depth = self._comparisons[key]
            if order > 0:
                self._left_at = min(self._left_at, depth)
            elif order < 0 or self._left_at <= depth:  # The line of the update has come round, too.
                self.set(self.current + 1)

    def before_training_pass(self) -> None:
        """Code that is not a loop never comes round, so a new forward pass after all the usual updates counts too."""
        if self.expected_updaters and self._updaters >= self.expected_updaters:
            self.set(self.current + 1)

    def before_update(self, updater: Hashable) -> None:
        if updater in self._updaters:
            self.set(self.current + 1)

    def after_update(self, stack: Stack, updater: Hashable | None = None) -> None:
        if not self._by_hand:
            self.updated_at, self._left_at = stack, math.inf
            if updater is not None:
                self._updaters.add(updater)


def _compare(stack: Stack, other: Stack) -> tuple[int, int]:
    """Whether `stack` is at an earlier line (-1), the same (0) or a later one (1), and in which frame that shows."""
    depth = -1
    for ours, theirs in zip(reversed([*stack.outwards()]), reversed([*other.outwards()]), strict=False):
        if (ours.file, ours.function) != (theirs.file, theirs.function):
            return -(ours.function == theirs.function == "<module>"), depth  # Another notebook cell counts as a loop.
        depth += 1
        if ours.line != theirs.line:
            return (1 if ours.line > theirs.line else -1), depth
    return 0, depth
