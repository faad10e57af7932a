"""Which operand gave a NaN or an infinity to an op such as `where`, when both hold one."""

import numpy as np

from eagerdbg.analysis.explain.scene import Scene, elements_of_kind
from eagerdbg.trace.model import Tensor


def chooses_from(scene: Scene, operand: int) -> bool | None:
    """Whether the op took some of the result's elements of this kind from that operand. None if it cannot be told."""
    masks = [each for each in scene.operands if each.spec.dtype == "bool"]
    # where(mask, if_true, if_false), against masked_fill(if_false, mask, if_true) and if_false[mask] = if_true.
    sides = map(scene.argument, (1, 2) if scene.name == "where" else (2, 0))
    on_true_side, on_false_side = (isinstance(side, Tensor) and side.id == operand for side in sides)
    assigns = scene.name == "scatter"
    if len(masks) != 1 or on_true_side == on_false_side or (assigns and on_true_side):
        return True  # No mask chooses between the two, or every element of the operand is assigned.
    mask, result = scene.whole(masks[0]), scene.whole(scene.result)
    if mask is None or result is None:
        return None
    if assigns:  # An index lines up with the first axes, where broadcasting starts from the last.
        if mask.shape != result.shape[: mask.ndim]:
            return None
        mask = np.expand_dims(mask, tuple(range(mask.ndim, result.ndim)))
    return bool((elements_of_kind(result, scene.kind) & (mask == on_true_side)).any())
