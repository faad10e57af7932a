"""Why a backward op gave a NaN or an infinity, told in terms of the forward op that the user wrote."""

import math

from eagerdbg.analysis.explain.findings import Reason
from eagerdbg.analysis.explain.reasons import reason_for
from eagerdbg.analysis.explain.scene import Scene
from eagerdbg.analysis.wording import line_of, number, spoken
from eagerdbg.families import LOG_SUMS, LOGARITHMS
from eagerdbg.trace.model import Execution
from eagerdbg.vocabulary import derivative_name

BEFORE_NOT_AFTER = "Do that before the op: masking its result is not enough"
_CLAMP_FROM_ZERO = "clamp the input away from 0, or add a small epsilon to it"
_SEPARATE = "add a little noise to the diagonal, or use only the eigenvalues or singular values"
_DECOMPOSITIONS = ("eig", "eigh", "svd")
_OF_WHOLE_MATRICES = ("qr", "det", "slogdet")
_TINY = 1e-12  # A derivative that overflows at a smaller input does so because of its pole.

# Forward op: where its gradient is not defined, and the fix.
_SINGULAR_POINTS = {
    "sqrt": ("the input is exactly 0", f"{_CLAMP_FROM_ZERO}; for a distance, add it under the root"),
    "pow": ("the base is exactly 0", "clamp the base away from 0, also in a branch that `where` does not select"),
    "div": ("the divisor is 0", "clamp the divisor away from 0"),
    "acosh": ("the input is exactly 1", "clamp the input to at least 1 + {margin}"),
    "std": ("the values are all equal", "use sqrt(var + 1e-5)"),
    "norm": ("an element is exactly 0", "add a small epsilon to the input"),
    "svd": ("two singular values are equal, or one is 0", _SEPARATE),
    **dict.fromkeys(LOGARITHMS | {"rsqrt", "reciprocal", "xlogy", "angle"}, ("the input is 0", _CLAMP_FROM_ZERO)),
    "log1p": ("the input is exactly -1", "clamp the input to at least -1 + {margin}"),
    **dict.fromkeys(
        ["acos", "asin", "atanh"], ("the input is exactly 1 or -1", "clamp the input to [-1 + {margin}, 1 - {margin}]")
    ),
    **dict.fromkeys(
        ["atan2", "hypot"], ("both inputs are 0", "add a small epsilon to one input where both are near 0")
    ),
    **dict.fromkeys(["eig", "eigh"], ("two eigenvalues are equal", _SEPARATE)),
    **dict.fromkeys(_OF_WHOLE_MATRICES, ("the matrix is singular", "add a small multiple of the identity to it")),
}


def reason_in_any_phase(scene: Scene) -> Reason:
    site, inner = scene.execution.site, reason_for(scene)
    if scene.in_own_backward:
        return inner._replace(text=f"{inner.text}, in the hand-written backward at {line_of(site.own_stack)}")
    if not site.derivative:
        return inner
    if (first := first_derivative(scene)) is not None:
        return _higher_derivative(scene, derivative_name(first.site.derivative))
    name = derivative_name(site.derivative)
    if scene.forward and name == "copy_slices":
        name = scene.forward.name
    if inner.kind in ("inf-minus-inf", "zero-times-inf", "inf-over-inf"):
        return _mask_in_gradient(scene, name, inner)
    values = scene.forward_values_at(scene.positions[0]) if scene.positions else {}
    if inner.kind in ("power-of-negative", "root-of-negative", "log-of-negative"):
        given = f" ({_told(values)})" if values else ""
        text = f"the input is outside the domain of {name}{scene.where}{given}, so its gradient there is NaN"
        return Reason(inner.kind, text, f"clamp the input into the domain of {name}. {BEFORE_NOT_AFTER}")
    if name in _SINGULAR_POINTS and (inner.kind != "overflow" or _is_near_pole(scene, name, values)):
        return _singular_point(scene, name, inner, values)
    if inner.kind == "overflow":
        return _gradient_overflow(scene, name, inner, values)
    return inner


def first_derivative(scene: Scene) -> Execution | None:
    """If the op is at a pole of a second or higher derivative: the op of the first one that it stems from."""
    first, execution = None, scene.execution
    while forward := scene.trace.forward_of(execution):
        if not forward.site.derivative or forward.index >= execution.index:
            break
        first = execution = forward
    has_pole = first is not None and derivative_name(first.site.derivative) in _SINGULAR_POINTS
    return first if has_pole and _is_modest(scene) else None


def _pole_of(scene: Scene, name: str) -> tuple[str, str]:
    condition, fix = _SINGULAR_POINTS[name]
    return condition, fix.format(margin=scene.margin)


def _higher_derivative(scene: Scene, name: str) -> Reason:
    condition, fix = _pole_of(scene, name)
    if name == "norm":
        condition = "the vector is all zeros"
        fix = "write the norm as sqrt(sum(x * x) + 1e-8), or leave those points out"
    text = f"{condition}{scene.where}; the second derivative of {name} there is infinite"
    return Reason("infinite-gradient", text, fix)


def _is_modest(scene: Scene) -> bool:
    """Whether no operand is so large that the op may simply have overflowed."""
    return not any(1 / _TINY < abs(operand.norm) < math.inf for operand in scene.operands)


def _is_near_pole(scene: Scene, name: str, values: dict[str, float]) -> bool:
    """For a derivative that overflowed."""
    if values or name in _DECOMPOSITIONS:
        return not values or any(abs(each) < _TINY for each in values.values())
    # With no values to go by: in a wide type, a gradient is far more often at a pole than out of range.
    return scene.result.spec.dtype != "float16" and _is_modest(scene)


def _mask_in_gradient(scene: Scene, name: str, inner: Reason) -> Reason:
    if name in LOG_SUMS:
        text = f"a fully masked row: every entry is -inf{scene.where}, and the gradient of {name} computes inf - inf"
        fix = f"mask with a large finite number, or drop the fully masked rows before {name}, not after it"
        return Reason("fully-masked-row", text, fix)
    text = f"{inner.text}: the gradient of {spoken(name)} uses its infinite operand even where the result is masked out"
    return Reason(inner.kind, text, f"apply the mask after {spoken(name)}, or mask with a large finite number")


def _singular_point(scene: Scene, name: str, inner: Reason, values: dict[str, float]) -> Reason:
    condition, fix = _pole_of(scene, name)
    if inner.kind == "overflow" and values:
        condition = _told(values)
    where = "" if name in _OF_WHOLE_MATRICES else scene.where
    text = f"{condition}{where}; the gradient of {name} there is infinite"
    if inner.kind == "zero-over-zero" and name not in _DECOMPOSITIONS:
        text, fix = f"{text}, and NaN even where the loss ignores that element", f"{fix}. {BEFORE_NOT_AFTER}"
    return Reason("infinite-gradient", text, fix)


def _gradient_overflow(scene: Scene, name: str, inner: Reason, values: dict[str, float]) -> Reason:
    dtype = scene.result.spec.dtype
    text = f"{dtype} overflow: the gradient of {spoken(name)} is too large{scene.where}"
    if name in _SINGULAR_POINTS and all(abs(each) <= 1 for each in values.values()):
        fix = f"keep the input of {name} away from where it is steep, or run it in a wider type"
    elif dtype == "float16":
        fix = "run this op in float32 or bfloat16, or scale the loss down"
    else:
        fix = "gradients are exploding: shorten or normalise the chain of layers or time steps, or scale the loss down"
    if name in _SINGULAR_POINTS and values:
        text += f", where {_told(values)}"
    return Reason(inner.kind, text, fix)


def _told(values: dict[str, float]) -> str:
    """`the base is 0 and the exponent is 2`, or `x is 0`."""
    named = {name if len(name) == 1 else f"the {name}": value for name, value in values.items()}
    return " and ".join(f"{name} is {number(value)}" for name, value in named.items())
