"""The recorded run beside the float64 one, op by op."""

import math
from itertools import groupby

import numpy as np

from eagerdbg.analysis.lifting.graph import EPSILON, FOREIGN
from eagerdbg.analysis.replay.findings import OpError, is_upstream_gradient
from eagerdbg.analysis.replay.narrowing import Narrowing, is_element_by_element
from eagerdbg.analysis.replay.recovery import Recovery
from eagerdbg.analysis.replay.running import Arrays
from eagerdbg.engine.shapes import Array, Dims
from eagerdbg.families import MOVES
from eagerdbg.trace.model import Execution


def compare(
    recovery: Recovery, wide: Arrays, execution: Execution, target: int, position: Dims | None
) -> list[OpError]:
    """An op is beyond tolerance when half of its dtype's digits are wrong, or when it has lost an element."""
    lifting, graph, leaves = recovery.lifting, recovery.graph, recovery.leaves([target])
    makers = {at: calls[0].execution for at, calls in lifting.calls.items() if calls} | {target: execution}
    gradients = {at for at, maker in makers.items() if is_upstream_gradient(maker, execution)}
    leading = set(graph.reach([target], {*leaves, *gradients})) - gradients
    positions = {} if position is None else _positions(recovery, target, position)
    narrowing = Narrowing(lifting, target, leaves, [[at] for at in position or ()], recovery.dims)

    def element(at: int, array: Array) -> float | None:
        part = np.asarray(array[positions[at]]) if at in positions else narrowing.cut_all({at: array})[at]
        return float(part.item()) if part.size == 1 else None

    ops = []
    for at in graph.reach([target], leaves):
        node = graph.nodes[at]
        computes = at in makers and at not in leaves and makers[at].site.name not in MOVES and node.dtype in EPSILON
        if at == target or computes:
            narrow = recovery.values[at].astype("float64")
            error, lost = _difference(narrow, wide[at].astype("float64"))
            ops.append(
                OpError(
                    makers[at],
                    node.dtype,
                    error,
                    lost,
                    beyond_tolerance=bool(lost) or error > math.sqrt(EPSILON.get(node.dtype, 0)),
                    recorded=element(at, narrow),
                    in_float64=element(at, wide[at]),
                    by_framework=node.op == FOREIGN,
                    only_scales=at not in leading,
                )
            )
    # An op with several results, such as `svd`, is listed once, by its worst.
    by_op = groupby(ops[:-1], lambda each: each.execution.index)
    return [*(max(results, key=lambda each: (each.lost, each.error)) for _, results in by_op), ops[-1]]


def _positions(recovery: Recovery, target: int, position: Dims) -> dict[int, Dims]:
    """By node, the one element that feeds this one of the target, back to where an op mixes several."""
    graph, found = recovery.graph, {target: position}
    for at in reversed(graph.reach([target], recovery.leaves([target]))):
        is_direct = at in found and at in recovery.computed and is_element_by_element(recovery.lifting, at)
        for operand in graph.nodes[at].operands if is_direct or at == target else ():
            shape = recovery.values[operand].shape
            if is_direct or shape == recovery.values[at].shape:
                aligned = zip(reversed(found[at]), reversed(shape), strict=False)
                found.setdefault(operand, tuple(min(place, size - 1) for place, size in aligned)[::-1])
    return found


def _difference(narrow: Array, wide: Array) -> tuple[float, int]:
    both = np.isfinite(narrow) & np.isfinite(wide)
    lost = np.isfinite(wide) & (~np.isfinite(narrow) | ((narrow == 0) & (wide != 0)))
    with np.errstate(all="ignore"):
        gap, scale = np.abs(narrow[both] - wide[both]).max(initial=0), np.abs(wide[both]).max(initial=0)
    return float(gap / scale if scale else gap), int(lost.sum())
