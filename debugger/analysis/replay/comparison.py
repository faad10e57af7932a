"""The recorded run beside the float64 one, op by op."""

import math

import numpy as np

from eagerdbg.analysis.lifting.graph import EPSILON, FOREIGN
from eagerdbg.analysis.replay.findings import OpError
from eagerdbg.analysis.replay.narrowing import Narrowing
from eagerdbg.analysis.replay.recovery import Recovery
from eagerdbg.analysis.replay.running import Arrays
from eagerdbg.engine.shapes import Array, Dims
from eagerdbg.families import MOVES
from eagerdbg.trace.model import Execution


def compare(
    recovery: Recovery, wide: Arrays, execution: Execution, target: int, position: Dims | None
) -> list[OpError]:
    """An op is beyond tolerance when half of its dtype's digits are wrong, or when it has lost an element."""
    lifting, leaves = recovery.lifting, recovery.leaves([target])
    narrowing = Narrowing(lifting, target, leaves, [[at] for at in position or ()], recovery.dims)
    ops = []
    for at in lifting.graph.reach([target], leaves):
        node, calls = lifting.graph.nodes[at], lifting.calls.get(at)
        computes = calls and at not in leaves and calls[0].name not in MOVES and node.dtype in EPSILON
        if at == target or computes:
            narrow = recovery.values[at].astype("float64")
            error, lost = _difference(narrow, wide[at].astype("float64"))
            pair = [narrowing.cut_all({at: each})[at] for each in (narrow, wide[at])]
            if (
                position
                and at in (target, *lifting.graph.nodes[target].operands)
                and narrow.shape == wide[target].shape
            ):
                pair = [np.asarray(each[position]) for each in (narrow, wide[at])]
            recorded, in_float64 = (float(each.item()) if each.size == 1 else None for each in pair)
            beyond = bool(lost) or error > math.sqrt(EPSILON.get(node.dtype, 0))
            maker = calls[0].execution if calls and at != target else execution
            ops.append(OpError(maker, node.dtype, error, lost, beyond, recorded, in_float64, node.op == FOREIGN))
    return ops


def _difference(narrow: Array, wide: Array) -> tuple[float, int]:
    both = np.isfinite(narrow) & np.isfinite(wide)
    lost = np.isfinite(wide) & (~np.isfinite(narrow) | ((narrow == 0) & (wide != 0)))
    with np.errstate(all="ignore"):
        gap, scale = np.abs(narrow[both] - wide[both]).max(initial=0), np.abs(wide[both]).max(initial=0)
    return float(gap / scale if scale else gap), int(lost.sum())
