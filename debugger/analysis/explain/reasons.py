"""Why an op gave a NaN or an infinity, told from the op and its operands, and what to do about it."""

import math
from collections.abc import Callable
from itertools import takewhile

import numpy as np

from eagerdbg.analysis.explain.distributions import is_in_transform
from eagerdbg.analysis.explain.findings import Reason
from eagerdbg.analysis.explain.overflows import overflow
from eagerdbg.analysis.explain.scene import Scene
from eagerdbg.analysis.explain.sources import latest_maker_of
from eagerdbg.analysis.wording import line_of, number, spoken
from eagerdbg.blame import constant_kinds
from eagerdbg.families import ELEMENTWISE, LOGARITHMS, PRODUCTS, SOFTMAXES
from eagerdbg.log.layout import CHECKED, INF, KIND_NAMES, NAN, NEG_INF

SINGULAR_MATRIX_FIX = "add a small multiple of the identity to the matrix, or compute in float64"
_UNDERFLOW_FIX = "small numbers underflow to 0: work with their logarithms (logsumexp), rescale them, or add an epsilon"
_WIDER_GUARD_FIX = "do the guard and this step in a wider type, or use an epsilon that the type can hold"
_DOMAINS = {
    "acos": "[-1, 1]",
    "acosh": "[1, inf)",
    "asin": "[-1, 1]",
    "atanh": "(-1, 1)",
    "entr": "[0, inf)",
    "erfinv": "(-1, 1)",
    "mvlgamma": "((p - 1) / 2, inf)",
    **dict.fromkeys(["digamma", "lgamma", "polygamma"], "(0, inf)"),
    **dict.fromkeys(["logit", "ndtri"], "(0, 1)"),
}
_INVERSES = {"atanh": "tanh", "logit": "sigmoid"}
# The gap between 1 and the number below it.
_RESOLUTIONS = {"float16": 2.0**-11, "bfloat16": 2.0**-8, "float32": 2.0**-24, "float64": 2.0**-53}


def reason_for(scene: Scene) -> Reason:
    specific = _BY_OP[scene.name](scene) if scene.name in _BY_OP else None
    return specific or _empty_reduction(scene) or _infinities_meet(scene) or overflow(scene) or _unexplained(scene)


def _made_by(scene: Scene, argument: int, noun: str) -> str:
    """Where the argument comes from, and any guard on the way that its type is too coarse to hold."""
    makers = scene.makers(argument)
    if not makers or scene.execution.site.phase != "forward" or not makers[0].inputs:
        return ""
    site = makers[0].site
    elsewhere = "" if line_of(site.stack) == line_of(scene.execution.site.stack) else f" at {line_of(site.stack)}"
    return f"; the {noun} comes from {spoken(site.name)}{elsewhere}{_lost_guard(scene, argument)}"


def _lost_guard(scene: Scene, argument: int) -> str:
    for maker in scene.makers(argument, depth=3):
        if maker.site.name not in ("add", "clip", "maximum", "minimum", "rsub") or not maker.outputs:
            continue
        dtype = scene.trace.tensor(maker.outputs[0]).spec.dtype
        for guard in (each for each in scene.trace.arguments(maker).values() if isinstance(each, float)):
            if dtype == "float16" and 0 < guard < 1 and np.float16(guard) == 0:
                return f", whose epsilon of {guard:g} rounds to 0 in float16"
            if 0 < abs(1 - guard) <= _RESOLUTIONS.get(dtype, 0) / 2:
                return f", and the bound {guard!r} at {line_of(maker.site.stack)} rounds to 1 in {dtype}"
    return ""


def _maker_names(scene: Scene, argument: int) -> list[str]:
    return [maker.site.name for maker in scene.makers(argument)]


def _division(scene: Scene) -> Reason | None:
    top, bottom = scene.critical - 1, scene.critical
    numerator, divisor = scene.number(top), scene.number(bottom)
    if not (divisor == 0 or (divisor is None and _can_only_be_a_zero(scene))):
        return None
    kind, what = "zero-over-zero", "0/0"
    if scene.kind != NAN:
        given = "" if numerator is None else f" ({number(numerator)}/0)"
        kind, what = "division-by-zero", f"division by zero{given}"
    elif _maker_names(scene, top)[:1] == ["cross_entropy"] and (no_targets := _no_targets(scene)):
        return no_targets  # A library sums the loss, and divides it by its own count of the targets.
    if isinstance(scene.argument(bottom), (int, float)) and not scene.execution.site.derivative:
        fix = "keep that number above 0: clamp a count to at least 1, and count t in 1 - beta ** t from 1"
        return Reason(kind, f"{what}: the divisor is a Python number that is exactly 0", fix)
    if scene.execution.site.phase == "optimizer":
        return _zero_in_optimizer(scene, kind, what)
    text = f"{what}: the divisor is exactly 0{scene.where}{_made_by(scene, bottom, 'divisor')}"
    return Reason(kind, text, _division_fix(scene, bottom))


def _can_only_be_a_zero(scene: Scene) -> bool:
    """With no values to look at: in a wide type, a quotient of modest numbers hardly ever overflows."""
    if scene.kind == NAN:
        return not any(operand.flags & INF for operand in scene.operands)
    huge = any(abs(each.norm) > 1e15 for each in scene.operands if not each.nonfinite)
    is_an_update = scene.name == "addcdiv" and scene.execution.site.phase == "optimizer"  # Adam's steps are small.
    return (scene.result.spec.dtype != "float16" or is_an_update) and not huge


def _division_fix(scene: Scene, bottom: int) -> str:
    nearest = _maker_names(scene, bottom)
    makers = set(nearest)
    if _lost_guard(scene, bottom):
        return _WIDER_GUARD_FIX
    if wrap := _possible_wrap(scene, bottom):
        return wrap
    if makers & {"std", "var"}:
        return "add an epsilon to the standard deviation, such as (x - mean) / (std + 1e-5): these values are all equal"
    if "norm" in makers or {"sqrt", "sum"} <= makers:
        return "clamp the norm away from 0, such as x / maximum(norm, 1e-12): this vector is all zeros"
    if nearest[:1] == ["mean"] or nearest[:2] == ["div", "sum"]:
        return "put a floor under this average or variance where it is computed, such as maximum(variance, 1e-6)"
    if {"exp", "sum"} <= {*takewhile(lambda name: name not in ("sub", "rsub"), nearest)}:  # 1 - exp(x) is no such term.
        return "use softmax, or subtract the maximum before exp: every term is masked or has underflowed to 0"
    if _is_long_product(scene, bottom):
        return _UNDERFLOW_FIX
    if "sum" in makers and nearest[0] not in ("max", "min"):
        return "clamp the sum away from 0 (a count, to at least 1), or skip the case in which it is empty"
    if makers & {"max", "min"}:
        return "add an epsilon to the range, or leave constant inputs unscaled"
    if "exp" in makers:
        return _UNDERFLOW_FIX
    return "keep the divisor away from 0: clamp it, or add a small epsilon that its dtype can hold"


def _possible_wrap(scene: Scene, argument: int) -> str:
    """A factorial is 0 in int64 from 66 on, and 128 + 128 is in uint8. The trace cannot tell that from a true 0."""
    for maker in scene.makers(argument, depth=1):
        name, dtype = maker.site.name, scene.trace.tensor(maker.outputs[0]).spec.dtype
        if ("int" in dtype and name in ("cumprod", "prod")) or (dtype == "uint8" and name in ("add", "mul")):
            return f"{name} may have wrapped round in {dtype}: convert to floating point first. A true 0 needs a clamp"
    return ""


def _is_long_product(scene: Scene, argument: int) -> bool:
    """Such as the probability of a sequence, to which each turn of a loop adds factors."""
    makers = scene.makers(argument, depth=6, find=latest_maker_of)
    factors = [*takewhile(lambda maker: maker.site.name in ("matmul", "mul", "sum"), makers)]
    loops = len({maker.site for maker in factors}) < len(factors) and scene.count == scene.result.spec.size
    return loops or any(maker.site.name == "prod" for maker in makers[:2])


def _zero_in_optimizer(scene: Scene, kind: str, what: str) -> Reason:
    text = f"{what} in the update of {scene.trace.name_of(scene.result).removesuffix('.grad') or 'a parameter'}"
    if scene.result.spec.dtype == "float16":
        text += f"{scene.where}: in float16 the second moment and the optimizer's eps both round to 0"
        return Reason(kind, text, "keep the parameter in float32 (use autocast for speed), or raise eps to 1e-4")
    fix = "add an eps above 0 to the divisor: a gradient or a parameter can be exactly 0"
    return Reason(kind, f"{text}: the divisor is exactly 0{scene.where}", fix)


def _reciprocal(scene: Scene) -> Reason | None:
    if scene.kind == NAN and scene.name == "rsqrt":
        return _root(scene)
    if scene.number(0) or (scene.number(0) is None and scene.result.spec.dtype == "float16"):
        return None
    text = f"division by zero: the input of {scene.name} is exactly 0{scene.where}{_made_by(scene, 0, 'input')}"
    return Reason("division-by-zero", text, _division_fix(scene, 0))


def _logarithm(scene: Scene) -> Reason | None:
    argument = scene.critical
    source, pole = _made_by(scene, argument, "input"), "-1" if scene.name == "log1p" else "0"
    if scene.kind == NAN:
        text = f"log of a negative number{_input_is(scene, argument)}{scene.places}{source}"
        fix = "make the input positive first: clamp it, or pass it through softplus"
        if (LOGARITHMS | {"log_softmax"}).intersection(_maker_names(scene, argument)[:1]):
            fix = "the input is a logarithm already: pass probabilities, or say so (log_target=True for kl_div)"
        return Reason("log-of-negative", text, fix)
    text = f"log of 0: the input is exactly {pole}{scene.where}{source}"
    return Reason("log-of-zero", text, _logarithm_fix(scene, argument))


def _logarithm_fix(scene: Scene, argument: int) -> str:
    makers, margin = _maker_names(scene, argument), scene.margin
    if _lost_guard(scene, argument):
        return _WIDER_GUARD_FIX
    if wrap := _possible_wrap(scene, argument):
        return wrap
    if "softmax" in makers[:2] or makers[:2] == ["div", "exp"]:
        return "use log_softmax in place of log(softmax(x)), or cross_entropy on the logits"
    if "sigmoid" in makers:
        return f"use logsigmoid(x) for log(p) and logsigmoid(-x) for log(1 - p), or clamp p to [{margin}, 1 - {margin}]"
    if makers[:2] == ["sum", "exp"] or makers[:3] == ["sum", "mul", "exp"]:
        return "use logsumexp in place of log(sum(exp(x)))"
    if "tanh" in makers:
        return "write log(1 - tanh(x)**2) as 2 * (log(2) - x - softplus(-2 * x))"
    if {"prod", "cumprod", "det"} & set(makers):
        return "add up logarithms (slogdet for a determinant) in place of taking the logarithm of a product"
    if "exp" in makers or _is_long_product(scene, argument):
        return _UNDERFLOW_FIX
    return "clamp the input to at least an epsilon that its dtype can hold, such as 1e-6"


def _input_is(scene: Scene, argument: int = 0) -> str:
    value = scene.number(argument)
    if value is None:
        return ""
    rounds_to_one = abs(value) != 1 and number(abs(value)) == "1"  # Which would hide that it is outside [-1, 1].
    return f": the input is {repr(value) if rounds_to_one else number(value)}"


def _root(scene: Scene) -> Reason | None:
    if scene.kind != NAN:
        return None
    text = f"square root of a negative number{_input_is(scene)}{scene.places}{_made_by(scene, 0, 'input')}"
    fix = "clamp the input to a small positive number first"
    if {"sub", "rsub"} & set(_maker_names(scene, 0)):
        fix += "; a difference that should be 0 can round below it"
    return Reason("root-of-negative", text, fix)


def _power(scene: Scene) -> Reason | None:
    base, exponent = scene.number(0), scene.number(1)
    if scene.kind == NAN:
        values = "" if base is None or exponent is None else f": {number(base)} ** {number(exponent)}"
        text = f"a negative number to a fractional power{values}{scene.places}{_made_by(scene, 0, 'base')}"
        fix = "clamp the base to a small positive number, or take the power of its magnitude"
        return Reason("power-of-negative", text, fix)
    if base == 0 or (base is None and (exponent or 0) < 0):
        text = f"division by zero: 0 to a negative power{scene.where}{_made_by(scene, 0, 'base')}"
        return Reason("division-by-zero", text, "clamp the base away from 0, or set those results to 0 before use")
    return None


def _outside_domain(scene: Scene) -> Reason:
    domain, argument = _DOMAINS[scene.name], scene.critical
    given = f"{_input_is(scene, argument)}{scene.places}{_made_by(scene, argument, 'input')}"
    text = f"{scene.name} is defined only on {domain}{given}"
    fix = f"clamp the input to just inside {domain}, by a margin such as {scene.margin}"
    if (inverse := _INVERSES.get(scene.name)) in _maker_names(scene, 0):  # A clamp would give a wrong value back.
        fix = f"use the input of {inverse} instead of undoing it, as it has saturated"
        if is_in_transform(scene.execution.site.stack):
            fix += f": {str(inverse).title()}Transform(cache_size=1) does that"
    return Reason("outside-domain", text, fix)


def _masked_row(scene: Scene) -> Reason | None:
    if scene.kind != NAN or not any(operand.flags & NEG_INF for operand in scene.operands):
        return None
    if scene.name == "attention" and (too_large := overflow(scene)):
        return too_large
    row = f" (the first is at {list(scene.positions[0][:-1])})" if scene.positions and scene.positions[0][:-1] else ""
    text = f"a fully masked row{row}: every score in it is -inf, so {scene.name} divides 0 by 0"
    fix = "leave at least one position unmasked in every row, drop the empty rows, or mask with a large finite number"
    return Reason("fully-masked-row", text, fix)


def _spread(scene: Scene) -> Reason | None:
    if scene.kind != NAN or not scene.operands or not 0 < scene.operands[0].spec.size == scene.result.spec.size:
        return None
    spec = scene.operands[0].spec
    text = f"the unbiased {scene.name} of a single element divides 0 by n - 1 = 0 (the input is {spec})"
    fix = "skip this when there is only one element, drop the last short batch, or divide by n (correction=0)"
    return Reason("spread-of-one", text, fix)


def _no_targets(scene: Scene) -> Reason | None:
    if scene.kind != NAN or scene.result.spec.size != 1:
        return None
    text = "an empty mean (0/0): the batch is empty, or every target in it is ignored (-100) or has weight 0"
    fix = "drop the samples that have no target (truncation can leave none), or divide by a count clamped to at least 1"
    return Reason("empty-mean", text, fix)


def _empty_reduction(scene: Scene) -> Reason | None:
    if scene.kind != NAN or not scene.operands or scene.operands[0].spec.size or not scene.operands[0].spec.shape_known:
        return None
    text = f"an empty mean (0/0): {scene.name} was given no elements ({scene.operands[0].spec})"
    fix = "skip the term when the selection is empty, or sum and divide by a count clamped to at least 1"
    return Reason("empty-mean", text, fix)


def _infinities_meet(scene: Scene) -> Reason | None:
    kinds = constant_kinds(scene.trace.arguments(scene.execution))
    if scene.kind != NAN or not (kinds & INF or any(operand.flags & INF for operand in scene.operands)):
        return None
    if scene.name in PRODUCTS:
        text = f"{spoken(scene.name)} multiplies and adds infinities (0 * inf, inf - inf){scene.where}"
        return Reason("zero-times-inf", text, "replace the masked entries with 0 before this op")
    if scene.name in ("mul", "addcmul"):
        fix = "select with `where` in place of multiplying, or mask with a large finite number"
        return Reason("zero-times-inf", f"0 * inf{scene.where}", fix)
    if scene.name == "div":
        return Reason("inf-over-inf", f"inf / inf{scene.where}", "mask with a large finite number")
    fix = "mask with a large finite number, or leave the masked entries out before this op"
    if scene.execution.site.phase == "optimizer":
        fix = "mask with a large finite number, or turn weight decay off for this parameter"
    if scene.name == "sub" and {"max", "maximum"} & set(_maker_names(scene, 1)[:1]):
        text = f"a fully masked row: its maximum is -inf too, and subtracting it is inf - inf{scene.where}"
        return Reason("inf-minus-inf", text, "replace a maximum that is not finite with 0, as logsumexp does")
    inside = "" if scene.name in ELEMENTWISE else f" inside {scene.name}"
    return Reason("inf-minus-inf", f"inf - inf{inside}{scene.where}", fix)


def _unexplained(scene: Scene) -> Reason:
    operands = ", ".join(str(operand.spec) for operand in scene.operands)
    made = f"{scene.name} made {KIND_NAMES[scene.kind]}{scene.where}"
    if not any(operand.flags & CHECKED for operand in scene.operands) and scene.operands:
        text = f"{made}, or passed it on: the trace has no summary of its operands"
        return Reason("undefined", text, f"check the operands of {scene.name} for NaNs and infinities")
    text = f"{made} from finite operands ({operands})"
    if scene.result.uncounted:  # Its operands could not be looked at again.
        text += ", unless a custom kernel wrote to them after they were checked"
    return Reason("undefined", text, f"keep the operands inside the domain of {scene.name}; `eagerdbg show` lists them")


def _singular_matrix(scene: Scene) -> Reason:
    text = f"{scene.name.removesuffix('_ex')} was given a matrix that is singular, or not positive definite"
    return Reason("singular-matrix", text, SINGULAR_MATRIX_FIX)


def _zero_direction(scene: Scene) -> Reason | None:
    if scene.kind != NAN:
        return None
    text = f"0/0: weight_norm divides by the norm of a weight that is all zeros{scene.where}"
    return Reason("zero-over-zero", text, "initialise the weight with small random numbers, and zero its gain instead")


def _correlation(scene: Scene) -> Reason:
    text = f"0/0: {scene.name} divides by the spread of a variable that is constant, or has a single value"
    return Reason("zero-over-zero", text, "leave out the constant variables, or add an epsilon to the spread")


def _impossible_alignment(scene: Scene) -> Reason:
    text = f"a target cannot be aligned with its input{scene.where}: it needs more frames than there are"
    fix = "drop samples whose target (with blanks between repeats) is longer than the input, or set zero_infinity=True"
    return Reason("impossible-alignment", text, fix)


def _normalisation(scene: Scene) -> Reason | None:
    modest = scene.operands and math.isfinite(scene.operands[0].norm) and scene.operands[0].norm < 1e4
    if scene.kind != NAN or not modest or any(operand.nonfinite for operand in scene.operands):
        return None
    text = f"{scene.name} of {scene.operands[0].spec} divides by a variance that is 0, negative or of no elements"
    return Reason("zero-over-zero", text, "give the layer an eps above 0, and skip batches that are empty")


_BY_OP: dict[str, Callable[[Scene], Reason | None]] = {
    "corrcoef": _correlation,
    "cross_entropy": _no_targets,
    "ctc_loss": _impossible_alignment,
    "pow": _power,
    "sqrt": _root,
    "weight_norm_interface": _zero_direction,
    **dict.fromkeys(["addcdiv", "div", "floor_divide", "mod"], _division),
    **dict.fromkeys(["reciprocal", "rsqrt"], _reciprocal),
    **dict.fromkeys(LOGARITHMS | {"xlogy"}, _logarithm),
    **dict.fromkeys(SOFTMAXES, _masked_row),
    **dict.fromkeys(["std", "var", "std_mean", "var_mean"], _spread),
    **dict.fromkeys(["batch_norm", "group_norm", "layer_norm"], _normalisation),
    **dict.fromkeys(["slogdet", "inv", "inv_ex", "solve_ex", "cholesky", "cholesky_ex"], _singular_matrix),
    **dict.fromkeys(["solve_triangular", "lu_solve", "log_matrix_determinant"], _singular_matrix),
    **dict.fromkeys(_DOMAINS, _outside_domain),
}
