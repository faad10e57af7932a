"""Ties each backward node to the forward op that made it, by autograd's sequence numbers."""

from typing import Any

import torch

from eagerdbg.recorder.events import FORWARD, STEP, Execution

_MAX_LINKS = 1 << 18  # For a program that never finishes a step.
_MAX_UNSEEN_NODES = 8


class ForwardOps:
    """The forward ops of one thread, for this step and the one before."""

    def __init__(self) -> None:
        self.next_number: int = torch._C._autograd._get_sequence_nr()
        self._step = 0
        self._current: dict[int, Execution] = {}
        self._previous: dict[int, Execution] = {}
        self._expired: dict[int, Execution] = {}

    def add(self, next_number: int, execution: Execution, most: int = _MAX_UNSEEN_NODES) -> None:
        """Autograd numbers an op's node just before dispatching it, so all the new numbers are this op's."""
        if execution[STEP] != self._step or len(self._current) >= _MAX_LINKS:
            self._step, self._expired, self._previous, self._current = (
                execution[STEP],
                self._previous,
                self._current,
                {},
            )
        if self._expired:  # Freeing as fast as we allocate keeps the garbage collector from running for our sake.
            self._expired.popitem()
        if execution[FORWARD] is not None:  # Under create_graph, links would otherwise form a chain without end.
            execution = (*execution[:4], (*execution[FORWARD][:4], None, *execution[FORWARD][5:]), *execution[5:])
        for number in range(max(self.next_number, next_number - most), next_number):
            self._current[number] = execution
        self.next_number = next_number

    def history(self) -> list[Execution]:
        return list(self._current.values())

    def find(self, node: Any) -> Execution | None:
        number = node._sequence_nr()
        if type(node).__name__ == "CopySlices":  # It wraps an in-place op on a view, and is made after the op.
            number -= 1
        return self._current.get(number) or self._previous.get(number)
