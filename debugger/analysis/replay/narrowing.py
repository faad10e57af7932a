"""Cuts a computation down to the elements that feed some elements of its result."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from eagerdbg.analysis.lifting import Expr, Lifting
from eagerdbg.analysis.lifting.graph import FOREIGN
from eagerdbg.engine.ops import OPS
from eagerdbg.engine.shapes import Array, Dims
from eagerdbg.families import ELEMENTWISE
from eagerdbg.trace.model import KeptValue

_Axis = tuple[int, int]  # A node and one of its axes.
_WHOLE: _Axis = (-1, 0)  # Axes that are tied to this one cannot be cut.
_ELEMENT_BY_ELEMENT = ELEMENTWISE | {
    *("add_scaled", "broadcast", "floor", "isfinite", "sign", "where", "gt", "ge", "lt", "le", "eq", "ne"),
    *("logical_and", "logical_or", "logical_not"),
}


def is_element_by_element(lifting: Lifting, at: int) -> bool:
    op = lifting.graph.nodes[at].op
    return (lifting.calls[at][0].name if op == FOREIGN else op) in _ELEMENT_BY_ELEMENT


class Narrowing:
    """Axes that an op maps onto each other are tied, and are cut alike. One that an op mixes stays whole."""

    def __init__(
        self,
        lifting: Lifting,
        root: int,
        leaves: Collection[int],
        wanted: Sequence[Sequence[int]],
        dims: Mapping[int, Dims] | None = None,
    ) -> None:
        """`wanted` has the positions to keep along each axis of the root. `dims` are those left by an earlier cut."""
        self._dims = dims or {}
        self._lifting, graph = lifting, lifting.graph
        self._parents: dict[_Axis, _Axis] = {}
        self._nodes = graph.reach([root], leaves)
        for at in self._nodes:
            if at not in leaves and graph.nodes[at].operands:
                self._tie_op(graph[at])
        self._kept: dict[_Axis, list[int]] = {}
        for axis, positions in enumerate(wanted):
            if (group := self._group((root, axis))) != self._group(_WHOLE):
                self._kept[group] = sorted({*self._kept.get(group, ()), *positions})

    def positions(self, at: int) -> list[Sequence[int]]:
        """Those kept along each of the node's axes."""
        dims = self._dims.get(at, self._lifting.graph.dims[at])
        return [self._kept.get(self._group((at, axis)), range(size)) for axis, size in enumerate(dims)]

    @property
    def dims(self) -> dict[int, Dims]:
        return {at: tuple(map(len, self.positions(at))) for at in self._nodes}

    def cut(self, at: int, kept: KeptValue) -> Array | None:
        """None if the part that was kept does not hold all that is needed."""
        array = kept.array
        for axis, (positions, start) in enumerate(zip(self.positions(at), kept.start, strict=True)):
            if len(positions) and not start <= positions[0] <= positions[-1] < start + array.shape[axis]:
                return None
            if len(positions) != array.shape[axis]:
                array = array.take(np.subtract(positions, start), axis)
        return array

    def cut_all(self, arrays: Mapping[int, Array]) -> dict[int, Array]:
        return {
            at: array[np.ix_(*(np.asarray(each, int) for each in self.positions(at)))] if array.ndim else array
            for at, array in arrays.items()
        }

    def _group(self, axis: _Axis) -> _Axis:
        while axis in self._parents:
            axis = self._parents[axis]
        return axis

    def _tie(self, a: _Axis, b: _Axis) -> None:
        low, high = sorted((self._group(a), self._group(b)))
        if low != high:
            self._parents[high] = low

    def _tie_op(self, result: Expr) -> None:
        tied = set()
        for position, operand in enumerate(result.operands):
            pairs = dict(self._pairs(result, position, operand))
            for axis, size in enumerate(operand.shape):
                if axis in pairs and size == result.shape[pairs[axis]]:
                    self._tie((operand.at, axis), (result.at, pairs[axis]))
                    tied.add(pairs[axis])
                elif size != 1:
                    self._tie((operand.at, axis), _WHOLE)
        for axis, size in enumerate(result.shape):
            if axis not in tied and size != 1 and result.node.op != "broadcast":
                self._tie((result.at, axis), _WHOLE)

    def _pairs(self, result: Expr, position: int, operand: Expr) -> Iterator[tuple[int, int]]:
        """The operand's axes that the op leaves alone, each with the axis of the result that it becomes."""
        op, attrs = result.node.op, result.node.attrs
        aligned = [(axis, axis + result.ndim - operand.ndim) for axis in range(operand.ndim)]
        if is_element_by_element(self._lifting, result.at):
            yield from (pair for pair in aligned if pair[1] >= 0)
        elif op in OPS and isinstance(attrs.get("axis"), tuple):
            rest = [axis for axis in range(operand.ndim) if axis not in attrs["axis"]]
            yield from zip(rest, rest if result.ndim == operand.ndim else itertools.count(), strict=False)
        elif op == "transpose":
            yield from zip(attrs["axes"], itertools.count(), strict=False)
        elif op == "matmul" and min(each.ndim for each in result.operands) > 1:
            yield from (pair for pair in aligned if pair[0] != operand.ndim - 1 - position)
        elif op == "reshape":  # An axis survives if it is as long as before, with as many elements ahead of it.
            places = {place: axis for axis, place in enumerate(_places(result.shape))}
            yield from ((axis, places[place]) for axis, place in enumerate(_places(operand.shape)) if place in places)


def _places(dims: Dims) -> Iterator[tuple[int, int]]:
    return zip(dims, itertools.accumulate(dims, lambda ahead, size: ahead * size, initial=1), strict=False)
