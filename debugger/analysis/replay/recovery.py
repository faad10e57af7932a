"""Works out which of a graph's values the trace kept, and which can be computed again from those."""

import math
from collections.abc import Collection, Sequence

import numpy as np

from eagerdbg.analysis.lifting import Lifting
from eagerdbg.analysis.lifting.graph import FLOATS, FOREIGN, INPUT, SCALAR, Unsupported, held_as
from eagerdbg.analysis.replay import native
from eagerdbg.analysis.replay.narrowing import Narrowing
from eagerdbg.analysis.replay.running import Arrays, Runner
from eagerdbg.engine.shapes import Array, Dims
from eagerdbg.log.layout import CHECKED
from eagerdbg.trace.model import KeptValue

MAX_ELEMENTS = 1 << 26  # Of one node.
_AGREEMENT = {"float16": 0.02, "bfloat16": 0.1}  # Sums in another order differ, but a wrong translation by far more.


class Recovery:
    """The recorded run, rebuilt. Each op starts from its operands' kept values, so that errors do not pile up."""

    def __init__(self, lifting: Lifting, roots: Sequence[int], use_framework: bool) -> None:
        self.lifting, self.graph = lifting, lifting.graph
        self.values: Arrays = {}  # Kept, or else computed.
        self.computed: Arrays = {}  # From the operands' values, and in agreement with the trace.
        self.obstacles: dict[int, str] = {}  # Why an op was not run, though its operands' values are known.
        self.spared_framework = False  # Importing one takes seconds, so it is tried second.
        self.dims: dict[int, Dims] = {}  # Of the nodes that were cut down, because only a part was kept.
        self.corner: Dims = ()  # Where the first root's part begins.
        self._use_framework = use_framework
        kept = {at: value for at in self.graph.reach(roots) if (value := self._kept(at)) is not None}
        whole = {at: value.array for at, value in kept.items() if value.array.shape == self.graph.dims[at]}
        if roots[0] in kept and roots[0] not in whole:
            self._recover_part(roots[0], kept)
        else:
            self._recover(self.graph.reach(roots), whole)

    def leaves(self, roots: Sequence[int], within: Collection[int] | None = None) -> Arrays:
        """The earliest values from which the roots can be computed, by the ops `within` if given."""
        stops = {at for at in self.values if at not in self.computed or (within is not None and at not in within)}
        reached = self.graph.reach(roots, stops)
        return {at: self.values[at] for at in reached if at in stops and self.graph.nodes[at].op != SCALAR}

    def _recover_part(self, root: int, kept: dict[int, KeptValue]) -> None:
        box = [range(start, start + size) for start, size in zip(kept[root].start, kept[root].array.shape, strict=True)]
        leaves = set(kept) - {root}
        narrowing = Narrowing(self.lifting, root, leaves, box)
        self.dims, self.corner = narrowing.dims, tuple(each[0] if each else 0 for each in narrowing.positions(root))
        parts = {at: narrowing.cut(at, kept[at]) for at in self.dims if at in kept}
        self._recover(list(self.dims), {at: part for at, part in parts.items() if part is not None})

    def _recover(self, nodes: list[int], kept: Arrays) -> None:
        runner = Runner(self.lifting, dims=self.dims)
        for at in nodes:
            node = self.graph.nodes[at]
            if node.op != INPUT and all(each in self.values for each in node.operands):
                try:
                    self._compute(runner, at, kept.get(at))
                except Unsupported as error:
                    self.obstacles[at] = str(error)
            if (value := kept.get(at, self.computed.get(at))) is not None:
                self.values[at] = value

    def _compute(self, runner: Runner, at: int, kept: Array | None) -> None:
        node, dims = self.graph.nodes[at], self.dims.get(at, self.graph.dims[at])
        if math.prod(dims) > MAX_ELEMENTS:
            raise Unsupported(f"its result has more than {MAX_ELEMENTS:,} elements")
        if node.op == FOREIGN:
            calls = self.lifting.calls.get(at)
            if refusal := native.refusal(calls[0]) if calls else "it is not known":
                raise Unsupported(f"{self.lifting.refusals[at]}, and {refusal}")
            self.spared_framework |= not self._use_framework
            if not self._use_framework:
                return
        operands = {each: self.values[each] for each in node.operands if self.graph.nodes[each].op != SCALAR}
        result = runner.run([at], operands)[at]
        if result.shape != dims or not self._agrees(at, result, kept):
            raise Unsupported("running it again gives another result")
        self.computed[at] = result

    def _agrees(self, at: int, result: Array, kept: Array | None) -> bool:
        node = self.graph.nodes[at]
        if node.dtype not in FLOATS or node.op == SCALAR:
            return kept is None or bool(np.array_equal(result, kept))
        # What is left after a cancellation is the operands' rounding, which differs from library to library.
        terms = [self.values[each] for each in node.operands if node.op in ("add", "sub", "sum", "mean")]
        slack = _AGREEMENT.get(node.dtype, 1e-3) * max(map(_size, [result, *terms])) + 1e-30
        is_finite = np.isfinite(result).all()
        if kept is not None:
            with np.errstate(all="ignore"):
                return is_finite == np.isfinite(kept).all() and _size(result.astype("float64") - kept) <= slack
        tensor = None if self.dims else next(iter(self.lifting.tensors.get(at, ())), None)
        if tensor is None or not tensor.flags & CHECKED:
            return True
        # The norm may be unknown, or come from squares that overflowed or underflowed.
        differs = 1e-15 < abs(tensor.norm) < math.inf and abs(_size(result) - abs(tensor.norm)) > 10 * slack
        return is_finite != tensor.nonfinite and not differs

    def _kept(self, at: int) -> KeptValue | None:
        dims, trace = self.graph.dims[at], self.lifting.trace
        if self.graph.nodes[at].op == SCALAR or not _is_supported(self.graph.nodes[at].dtype):
            return None
        dtype = held_as(self.graph.nodes[at].dtype)
        for tensor in self.lifting.tensors.get(at, ()):
            if (kept := trace.value(tensor.id)) is not None and kept.array.ndim == len(dims):
                return kept._replace(array=kept.array.astype(dtype, copy=False))
        for tensor in self.lifting.tensors.get(at, ()):  # The summary of a single element is its value.
            is_known = tensor.flags & CHECKED and (
                math.isfinite(tensor.norm) or (dtype.kind == "f" and tensor.nonfinite)
            )
            if tensor.spec.size == 1 and is_known:
                with np.errstate(all="ignore"):
                    return KeptValue(np.full(dims, tensor.norm).astype(dtype), (0,) * len(dims))
        return None


def _is_supported(dtype: str) -> bool:
    try:
        return held_as(dtype) is not None
    except Unsupported:
        return False


def _size(array: Array) -> float:
    """The norm of the finite elements."""
    with np.errstate(over="ignore"):
        return float(np.linalg.norm(array[np.isfinite(array)].astype("float64")))
