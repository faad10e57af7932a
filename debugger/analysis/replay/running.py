"""Runs a lifted graph on the engine, in the recorded dtypes or in float64."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from eagerdbg.analysis.lifting import Lifting
from eagerdbg.analysis.lifting.graph import FLOATS, FOREIGN, SCALAR, Unsupported, held_as
from eagerdbg.analysis.replay import native
from eagerdbg.engine import eager
from eagerdbg.engine.eager import Tensor
from eagerdbg.engine.errors import EngineError
from eagerdbg.engine.ops import OPS
from eagerdbg.engine.shapes import Array, Dims
from eagerdbg.engine.transforms import value_and_grad

Arrays = dict[int, Array]  # By node.


class Runner:
    """As the frameworks do, an op on halves computes in float32, whatever it is made of, and rounds once."""

    def __init__(self, lifting: Lifting, wide: bool = False, dims: Mapping[int, Dims] | None = None) -> None:
        self._lifting, self._nodes = lifting, lifting.graph.nodes
        self._wide = wide
        self._dims = dims or {}  # Of the nodes that have been cut down.

    def run(self, roots: Sequence[int], given: Mapping[int, Array]) -> Arrays:
        values = self._run(roots, {at: self._tensor(array) for at, array in given.items()})
        return {at: self._array(at, value) for at, value in values.items()}

    def gradients(self, root: int, given: Mapping[int, Array], sources: list[int], seed: Any = 1.0) -> list[Array]:
        fixed = {at: self._tensor(array) for at, array in given.items()}

        def total(*varied: Tensor) -> Any:
            result = self._run([root], fixed | dict(zip(sources, varied, strict=True)))[root]
            return (result * seed).sum()

        try:
            found = value_and_grad(total, range(len(sources)))(*(fixed[at] for at in sources))[1]
        except EngineError as error:
            raise Unsupported(str(error)) from None
        return [each.cell.array for each in found]

    def _run(self, roots: Sequence[int], given: dict[int, Any]) -> dict[int, Any]:
        values = dict(given)
        for at in self._lifting.graph.reach(roots, given):
            if at not in values:
                values[at] = self._compute(at, values)
        return values

    def _compute(self, at: int, values: dict[int, Any]) -> Any:
        node = self._nodes[at]
        if node.op == SCALAR:
            return node.scalar
        if node.op == FOREIGN:
            arrays = {each: self._array(each, values[each]) for each in node.operands}
            return self._tensor(native.run(self._lifting.calls[at][0], arrays, self._wide))
        if node.op not in OPS:
            raise Unsupported("an operand's values were not kept")
        operands, attrs = [values[each] for each in node.operands], dict(node.attrs)
        if "dims" in attrs:
            attrs["dims"] = self._dims.get(at, attrs["dims"])
        try:
            if node.dtype not in FLOATS:
                return eager.apply(node.op, *operands, **attrs)
            working = "float64" if self._wide or node.dtype == "float64" else "float32"
            first = OPS[node.op].promoted_from
            for position in range(first or 0, 1 if first is None else len(operands)):
                operands[position] = _as(operands[position], working)
            result = operands[0] if node.op == "cast" else eager.apply(node.op, *operands, **attrs)
        except EngineError as error:
            raise Unsupported(f"the engine could not run {node.op}: {str(error).rpartition(': ')[2]}") from None
        is_stored = node.op == "cast" or at in self._lifting.tensors or not self._is_inside_a_call(at)
        return _rounded(result, node.dtype) if is_stored and not self._wide else result

    def _is_inside_a_call(self, at: int) -> bool:
        """A rewrite's nodes are added after all the recorded ones, and each is an op of its own."""
        return at < self._lifting.recorded_nodes

    def _tensor(self, array: Array) -> Tensor:
        return eager.tensor(array, "float64" if self._wide and array.dtype.kind == "f" else None)

    def _array(self, at: int, value: Any) -> Array:
        if isinstance(value, Tensor):
            return value.cell.array
        return np.asarray(value, "float64" if isinstance(value, float) else held_as(self._nodes[at].dtype))


def _as(value: Any, dtype: str) -> Tensor:
    if not isinstance(value, Tensor):
        return eager.tensor(value, dtype)
    return value if value.dtype == dtype else value.astype(dtype)


def _rounded(value: Tensor, dtype: str) -> Tensor:
    if dtype != "bfloat16":
        return _as(value, dtype)
    copy = value.astype("float32")  # NumPy lacks bfloat16: it is the upper half of a float32, rounded to even.
    array = copy.cell.array
    bits = array.reshape(-1).view(np.uint32)
    np.copyto(bits, (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000, where=~np.isnan(array).reshape(-1))
    return copy
