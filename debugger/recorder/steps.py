"""Counts training steps as the script itself would.

An update does not end its step: the logging after it, and any other optimizers, belong to the same iteration.
The next step begins when the program gets back to a line above the update, which means that its loop came round.
"""

import linecache
import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import lru_cache

from eagerdbg.log.entries import Frame, Stack
from eagerdbg.log.layout import Owner


class Steps:
    def __init__(self, on_change: Callable[[int], None]) -> None:
        self.current = 0
        self.updated_at: Stack | None = None  # While set, adapters call `before_op`.
        self.expected_updaters: set[Hashable] = set()
        self._updaters: set[Hashable] = set()
        self._by_hand = False
        self._on_change = on_change
        self._order = lru_cache(maxsize=1 << 14)(_compare)
        self._share_a_loop = lru_cache(maxsize=1 << 14)(_share_a_loop)
        self._evaluation: Stack | None = None  # The first since the update.
        self._led_to_updates: set[Stack | None] = set()
        self._left_at = math.inf  # The outermost frame that has moved on from its line since the update.

    def set(self, step: int, by_hand: bool = False) -> None:
        """Once the program has set a step by hand, nothing else moves the count."""
        if self._by_hand and not by_hand:
            return
        self._by_hand = by_hand
        self.expected_updaters = self._updaters or self.expected_updaters
        self.updated_at, self._updaters, self._evaluation = None, set(), None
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
            order, depth = self._order(stack, self.updated_at)
            if order > 0:
                self._left_at = min(self._left_at, depth)
            elif order < 0 or self._left_at <= depth:  # The line of the update has come round, too.
                self.set(self.current + 1)

    def before_training_pass(self, stack: Stack) -> None:
        """Code that is not a loop never comes round, so a new forward pass after all the usual updates counts too."""
        if self.expected_updaters and self._updaters >= self.expected_updaters:
            if self._is_evaluation(stack):
                self._evaluation = self._evaluation or stack
            else:
                self.set(self.current + 1)

    def _is_evaluation(self, stack: Stack) -> bool:
        """A pass further down in the loop of the update is one, unless it has led to an update of its own before."""
        update = self.updated_at
        if update is None or stack in self._led_to_updates:
            return False
        return self._order(stack, update)[0] > 0 and self._share_a_loop(stack, update)

    def before_update(self, updater: Hashable) -> None:
        if updater in self._updaters:
            self._led_to_updates.add(self._evaluation)
            self.set(self.current + 1)

    def after_update(self, stack: Stack, updater: Hashable | None = None) -> None:
        if not self._by_hand:
            self.updated_at, self._left_at = stack, math.inf
            if updater is not None:
                self._updaters.add(updater)


def _compare(stack: Stack, other: Stack) -> tuple[int, int]:
    """Whether `stack` is at an earlier line (-1), the same (0) or a later one (1), and in which frame that shows."""
    depth = -1
    for ours, theirs in _side_by_side(stack, other):
        if (ours.file, ours.function) != (theirs.file, theirs.function):
            return -(ours.function == theirs.function == "<module>"), depth  # Another notebook cell counts as a loop.
        depth += 1
        if ours.line != theirs.line:
            return (1 if ours.line > theirs.line else -1), depth
    return 0, depth


def _share_a_loop(stack: Stack, other: Stack) -> bool:
    """Whether one of the user's loops encloses `stack` and the earlier `other`."""
    for ours, theirs in _side_by_side(stack, other):
        if (ours.file, ours.function) != (theirs.file, theirs.function):
            break
        if ours.owner is Owner.USER and _in_one_loop(ours.file, theirs.line, ours.line):
            return True
        if ours.line != theirs.line:
            break
    return False


def _side_by_side(stack: Stack, other: Stack) -> Iterator[tuple[Frame, Frame]]:
    """From the outermost frames."""
    return zip(reversed([*stack.outwards()]), reversed([*other.outwards()]), strict=False)


def _in_one_loop(file: str, first: int, last: int) -> bool:
    """Whether a loop encloses these lines, going by indentation. Parsing would repeat the file's warnings."""
    indent = math.inf
    for number in range(last, 0, -1):
        line = linecache.getline(file, number)
        code = line.lstrip()
        if code and not code.startswith(("#", ")", "]")) and len(line) - len(code) < indent:
            indent = len(line) - len(code)
            if number < first and code.startswith(("for ", "while ", "def ")):
                return not code.startswith("def ")
    return False
