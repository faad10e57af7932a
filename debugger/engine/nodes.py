"""A graph as the matcher sees it."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from eagerdbg.engine.graph import NO_ATTRS, Instruction
from eagerdbg.engine.ops import OPS
from eagerdbg.engine.patterns import GROUPS
from eagerdbg.engine.shapes import Attrs, Shape

_MAX_SHARED_GROUP = 16  # Flattening through shared sums can double the operands at each level.

_name = lru_cache(maxsize=None)(str)  # NumPy takes microseconds to name a dtype.

Form = tuple[Sequence[int], bool]  # An op's operands, and whether a `*rest` may take some of them.


class Node(NamedTuple):
    """All that the matcher sees of an op. A graph is a sequence of nodes in which operands come before users."""

    op: str  # The engine's name for it. Any other name is a node that only a symbol can bind.
    operands: Sequence[int] = ()  # Positions in the graph.
    attrs: Attrs = NO_ATTRS  # Canonical: `axis` is a sorted tuple of non-negative numbers.
    dtype: str = ""
    scalar: float | None = None  # The value of an immutable scalar, and of nothing else.
    is_mask: bool = False  # It is known to hold -inf on purpose.


def nodes_of(instructions: Iterable[Instruction]) -> list[Node]:
    graph: list[Node] = []
    for each in instructions:
        op, operands, attrs, literal = each.op, each.operands, each.attrs, each.literal
        if not isinstance(each.shape, Shape):
            graph.append(Node(op, operands, attrs))
        elif literal is not None:
            scalar = None if literal.ndim else float(literal)
            graph.append(Node(op, (), attrs, _name(each.shape.dtype), scalar, bool((literal == -np.inf).any())))
        else:
            passes_on = op in ("where", "cast", "concat") or (op in OPS and OPS[op].view)
            is_mask = passes_on and any(graph[at].is_mask for at in operands)
            graph.append(Node(op, operands, attrs, _name(each.shape.dtype), None, is_mask))
    return graph


class Groups:
    """Connected sums, or products. One whose only user is of the same op lies inside that user's group."""

    def __init__(self, graph: Sequence[Node]) -> None:
        self._graph = graph
        uses = Counter(itertools.chain.from_iterable(node.operands for node in graph))
        self._inner = {
            at
            for node in graph
            if node.op in GROUPS
            for at in node.operands
            if uses[at] == 1 and graph[at].op == node.op
        }

    def forms(self, position: int) -> list[Form]:
        """As written, so that `x` can stand for a bracketed sum, and at a group's head also flattened."""
        graph, node = self._graph, self._graph[position]
        if position in self._inner:
            return [(node.operands, False)]
        if all(graph[at].op != node.op for at in node.operands):
            return [(node.operands, True)]
        # Through the sums that only this one uses, and then through shared ones too.
        own = list(self._flattened(position, self._inner.__contains__))
        whole = list(itertools.islice(self._flattened(position, _budget(_MAX_SHARED_GROUP)), _MAX_SHARED_GROUP + 1))
        forms: list[Form] = [(node.operands, False)] if len(own) > len(node.operands) else []
        forms.append((own, True))
        if len(own) < len(whole) <= _MAX_SHARED_GROUP:
            forms.append((whole, True))
        return forms

    def _flattened(self, head: int, opens: Callable[[int], bool]) -> Iterator[int]:
        op, pending = self._graph[head].op, list(reversed(self._graph[head].operands))
        while pending:
            at = pending.pop()
            if self._graph[at].op == op and opens(at):
                pending += reversed(self._graph[at].operands)
            else:
                yield at


def _budget(count: int) -> Callable[[int], bool]:
    """A test that holds the first `count` times."""
    calls = itertools.count()
    return lambda _: next(calls) < count
