"""Works out which of a graph's values the trace kept, and which can be computed again from those."""

import math
from collections.abc import Collection, Sequence

import numpy as np

from eagerdbg.analysis.lifting import Lifting
from eagerdbg.analysis.lifting.calls import Call
from eagerdbg.analysis.lifting.graph import FLOATS, FOREIGN, HELD_AS, INPUT, SCALAR, Unsupported
from eagerdbg.analysis.replay import native
from eagerdbg.analysis.replay.narrowing import Narrowing
from eagerdbg.analysis.replay.running import Arrays, Runner
from eagerdbg.engine.shapes import Array, Dims
from eagerdbg.families import ELEMENTWISE
from eagerdbg.log.layout import CHECKED
from eagerdbg.trace.model import KeptValue

_MAX_ELEMENTS = 1 << 26  # Of one node.
_WITHIN_A_PART = ELEMENTWISE | {"log_softmax", "softmax", "where"}
_AGREEMENT = {"float16": 0.02, "bfloat16": 0.1}  # Sums in another order differ, but a wrong translation by far more.


class Recovery:
    """The recorded run, rebuilt. Each op starts from its operands' kept values, so that errors do not pile up."""

    def __init__(self, lifting: Lifting, roots: Sequence[int], use_framework: bool) -> None:
        self.lifting, self.graph = lifting, lifting.graph
        self.values: Arrays = {}  # Kept, or else computed.
        self.computed: Arrays = {}  # From the operands' values, and in agreement with the trace.
        self.obstacles: dict[int, str] = {}  # Why an op was not run, though its operands' values are known.
        self.needs_framework = False  # Importing one takes seconds, so it is tried second.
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

    def _earliest(self, root: int, kept: Collection[int]) -> set[int]:
        """The kept nodes to start a part from. An op that moves elements about would need more than a part."""
        known, leaves = set[int](), set[int]()
        for at in self.graph.reach([root]):
            node = self.graph.nodes[at]
            follows = node.op != INPUT and known.issuperset(node.operands)
            if follows or at in kept:
                known.add(at)
            if at in kept and not (follows and node.op in _WITHIN_A_PART):
                leaves.add(at)
        return leaves

    def _recover_part(self, root: int, kept: dict[int, KeptValue]) -> None:
        box = [range(start, start + size) for start, size in zip(kept[root].start, kept[root].array.shape, strict=True)]
        for leaves in (self._earliest(root, kept), set(kept)):
            narrowing = Narrowing(self.lifting, root, leaves - {root}, box)
            self.values, self.computed, self.obstacles, self.dims = {}, {}, {}, narrowing.dims
            self.corner = tuple(each[0] if each else 0 for each in narrowing.positions(root))
            parts = {at: narrowing.cut(at, kept[at]) for at in self.dims if at in kept}
            self._recover(list(self.dims), {at: part for at, part in parts.items() if part is not None})
            if root in self.computed:
                return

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
        if math.prod(dims) > _MAX_ELEMENTS:
            raise Unsupported(f"its result has more than {_MAX_ELEMENTS:,} elements")
        if node.op == FOREIGN and not self._may_use_framework(at):
            return
        operands = {each: self.values[each] for each in node.operands if self.graph.nodes[each].op != SCALAR}
        result = runner.run([at], operands)[at]
        if result.shape == dims and self._agrees(at, result, kept):
            self.computed[at] = result
        elif node.op != FOREIGN and (call := self._whole_call(at)):
            # The framework's kernel rounds in its own way, as when it finds a variance of exactly 0.
            self.needs_framework = True
            if self._use_framework:
                self.graph.nodes[at] = node._replace(op=FOREIGN, operands=[each.at for each in call.operands], attrs={})
                self._compute(runner, at, kept)
        else:
            raise Unsupported("running it again gives another result")

    def _may_use_framework(self, at: int) -> bool:
        calls = self.lifting.calls.get(at)
        if refusal := native.refusal(calls[0]) if calls else "it is not known":
            raise Unsupported(f"{self.lifting.refusals.get(at, 'the engine lacks this op')}, and {refusal}")
        self.needs_framework = True
        return self._use_framework

    def _whole_call(self, at: int) -> Call | None:
        """The recorded op behind the node, if its framework can run it on known values."""
        calls = self.lifting.calls.get(at)
        is_known = calls and all(each.at in self.values for each in calls[0].operands)
        return calls[0] if calls and is_known and native.refusal(calls[0]) is None else None

    def _agrees(self, at: int, result: Array, kept: Array | None) -> bool:
        node = self.graph.nodes[at]
        if node.dtype not in FLOATS or node.op == SCALAR:
            return kept is None or bool(np.array_equal(result, kept))
        # What is left after a cancellation is the operands' rounding, which differs from library to library.
        terms = [self.values[each] for each in node.operands if node.op in ("add", "sub", "sum", "mean")]
        slack = _AGREEMENT.get(node.dtype, 1e-3) * max(map(_norm, [result, *terms])) + 1e-30
        is_finite = np.isfinite(result).all()
        if kept is not None:
            with np.errstate(all="ignore"):
                return is_finite == np.isfinite(kept).all() and _norm(result.astype("float64") - kept) <= slack
        tensor = None if self.dims else next(iter(self.lifting.tensors.get(at, ())), None)
        if tensor is None or not tensor.flags & CHECKED:
            return True
        # The norm may be unknown, or come from squares that overflowed or underflowed.
        differs = 1e-15 < abs(tensor.norm) < math.inf and abs(_norm(result) - abs(tensor.norm)) > 10 * slack
        return is_finite != tensor.nonfinite and not differs

    def _kept(self, at: int) -> KeptValue | None:
        dims, trace = self.graph.dims[at], self.lifting.trace
        if self.graph.nodes[at].op == SCALAR or self.graph.nodes[at].dtype not in HELD_AS:
            return None
        dtype = HELD_AS[self.graph.nodes[at].dtype]
        for tensor in self.lifting.tensors.get(at, ()):
            if (kept := trace.value(tensor.id)) is not None and kept.array.ndim == len(dims):
                return kept._replace(array=kept.array.astype(dtype, copy=False))
        for tensor in self.lifting.tensors.get(at, ()):  # The summary of a single element is its value.
            is_known = math.isfinite(tensor.norm) or (dtype.kind == "f" and tensor.nonfinite)
            if tensor.spec.size == 1 and tensor.flags & CHECKED and is_known:
                with np.errstate(all="ignore"):
                    return KeptValue(np.full(dims, tensor.norm).astype(dtype), (0,) * len(dims))
        return None


def _norm(array: Array) -> float:
    """Of the finite elements."""
    with np.errstate(over="ignore"):
        return float(np.linalg.norm(array[np.isfinite(array)].astype("float64")))
