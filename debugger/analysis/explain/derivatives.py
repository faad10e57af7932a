"""Why a backward op gave a NaN or an infinity, told in terms of the forward op that the user wrote."""

from eagerdbg.analysis.explain.reasons import Reason, reason_for, where
from eagerdbg.analysis.explain.scene import Scene
from eagerdbg.analysis.explain.wording import line_of, number
from eagerdbg.vocabulary import derivative_name

_CLAMP_FROM_ZERO = "clamp the input away from 0, or add a small epsilon to it"
_CLAMP_INSIDE = "clamp the input to [-1 + 1e-6, 1 - 1e-6]"
_SEPARATE = "add a little noise to the diagonal, or use only the eigenvalues or singular values"

# Forward op: where its gradient is not defined, and the fix.
_SINGULAR_POINTS = {
    "sqrt": ("the input is exactly 0", f"{_CLAMP_FROM_ZERO}; for a distance, vector_norm has gradient 0 there"),
    "rsqrt": ("the input is 0, or nearly", _CLAMP_FROM_ZERO),
    "pow": ("the base is exactly 0", "clamp the base away from 0, also in a branch that `where` does not select"),
    "log": ("the input is 0, or nearly", _CLAMP_FROM_ZERO),
    "div": (
        "the divisor is 0, or nearly",
        "clamp the divisor away from 0, also in a branch that `where` does not select",
    ),
    "acos": ("the input is exactly 1 or -1", _CLAMP_INSIDE),
    "asin": ("the input is exactly 1 or -1", _CLAMP_INSIDE),
    "atanh": ("the input is exactly 1 or -1", _CLAMP_INSIDE),
    "acosh": ("the input is exactly 1", "clamp the input to at least 1 + 1e-6"),
    "atan2": ("both inputs are 0", "add a small epsilon to one input where both are 0"),
    "hypot": ("both inputs are 0", "add a small epsilon to one input where both are 0"),
    "std": ("the values are all equal", "use sqrt(var + 1e-5)"),
    "norm": ("an element is exactly 0", "add a small epsilon to the input"),
    "eigh": ("two eigenvalues are equal", _SEPARATE),
    "eig": ("two eigenvalues are equal", _SEPARATE),
    "svd": ("two singular values are equal, or one is 0", _SEPARATE),
}


def backward_reason(scene: Scene) -> Reason:
    site = scene.execution.site
    inner, name = reason_for(scene), derivative_name(site.derivative)
    if name in ("logsumexp", "logaddexp", "logcumsumexp") and inner.kind == "inf-minus-inf":
        text = f"a fully masked row: every entry is -inf{where(scene)}, and the gradient of {name} computes inf - inf"
        fix = f"mask with a large finite number, or drop the fully masked rows before {name}, not after it"
        return Reason("fully-masked-row", text, fix)
    if name in _SINGULAR_POINTS and not (inner.kind == "overflow" and scene.result.spec.dtype == "float16"):
        condition, fix = _SINGULAR_POINTS[name]
        value = _forward_input(scene)
        if inner.kind == "overflow" and value is not None:
            condition = f"the input is {number(value)}"
        return Reason(
            "infinite-gradient", f"{condition}{where(scene)}; the gradient of {name} there is not finite", fix
        )
    if site.own_stack.user_frame != site.stack.user_frame and site.own_stack.user_frame.function == "backward":
        return inner._replace(text=f"{inner.text}, in the hand-written backward at {line_of(site.own_stack)}")
    return inner


def _forward_input(scene: Scene) -> float | None:
    forward = scene.trace.forward_of(scene.execution)
    if forward is None or not forward.inputs or not scene.positions:
        return None
    operand = 1 if forward.site.name == "div" and len(forward.inputs) > 1 else 0
    return scene.value_at(scene.trace.tensor(forward.inputs[operand]), scene.positions[0])
