"""Why an op gave a NaN or an infinity, told from the op and its operands, and what to do about it."""

import math
from collections.abc import Callable
from typing import NamedTuple

from eagerdbg.analysis.explain.scene import Scene
from eagerdbg.analysis.explain.wording import line_of, number
from eagerdbg.families import ELEMENTWISE
from eagerdbg.log.dtypes import LARGEST_FINITE
from eagerdbg.log.layout import INF, KIND_NAMES, NAN, NEG_INF
from eagerdbg.trace.model import Tensor


class Reason(NamedTuple):
    kind: str
    text: str
    fix: str


def reason_for(scene: Scene) -> Reason:
    specific = _BY_OP.get(scene.name, lambda scene: None)(scene)
    return specific or _empty_reduction(scene) or _infinities_meet(scene) or _overflow(scene) or _unexplained(scene)


def where(scene: Scene) -> str:
    """` at [3, 3] and 15 more places`."""
    if scene.result.spec.size == 1:
        return ""
    if not scene.positions:
        return f" in {scene.count:,} of {scene.result.spec.size:,} places"
    more = scene.count - 1
    return f" at {list(scene.positions[0])}" + (f" and {more:,} more place{'s' * (more > 1)}" if more > 0 else "")


def _made_by(scene: Scene, argument: int, noun: str) -> str:
    maker = scene.maker(scene.argument(argument))
    return f"; the {noun} comes from {maker.site.name} at {line_of(maker.site.stack)}" if maker else ""


def _maker_names(scene: Scene, argument: int, depth: int = 3) -> list[str]:
    """The ops that led to an argument, nearest first."""
    names: list[str] = []
    maker = scene.maker(scene.argument(argument))
    while maker is not None and len(names) < depth:
        names.append(maker.site.name)
        maker = scene.maker(scene.trace.tensor(maker.inputs[0])) if maker.inputs else None
    return names


def _division(scene: Scene, top: int = 0, bottom: int = 1) -> Reason | None:
    numerator, divisor = scene.number(top), scene.number(bottom)
    finite = not any(operand.nonfinite for operand in scene.operands)
    if divisor != 0 and not (divisor is None and finite and scene.kind == NAN):
        return None
    kind, what = (
        ("zero-over-zero", "0/0")
        if scene.kind == NAN
        else ("division-by-zero", f"division by zero ({number(numerator)}/0)")
    )
    if scene.execution.site.phase == "optimizer":
        return _zero_in_optimizer(scene, kind, what)
    makers = set(_maker_names(scene, bottom))
    if makers & {"std", "var"}:
        fix = "add an epsilon to the standard deviation, such as (x - mean) / (std + 1e-5): these values are all equal"
    elif "norm" in makers or {"sqrt", "sum"} <= makers:
        fix = "clamp the norm away from 0, as x / norm.clamp_min(1e-12) and F.normalize do"
    elif {"exp", "sum"} <= makers:
        fix = "use softmax, or subtract the maximum before exp: every term underflowed to 0"
    elif "sum" in makers:
        fix = "clamp the sum away from 0, such as total.clamp_min(1) for a count, or skip the case where it is empty"
    else:
        fix = "keep the divisor away from 0: clamp it, or add a small epsilon that its dtype can hold"
    return Reason(kind, f"{what}: the divisor is exactly 0{where(scene)}{_made_by(scene, bottom, 'divisor')}", fix)


def _zero_in_optimizer(scene: Scene, kind: str, what: str) -> Reason:
    dtype = scene.result.spec.dtype
    text = f"{what} in the update of {scene.trace.name_of(scene.result) or 'a parameter'}{where(scene)}"
    if dtype == "float16":
        text += ": in float16 the second moment and the optimizer's eps both round to 0"
        return Reason(kind, text, "keep the parameter in float32 (use autocast for speed), or raise eps to 1e-4")
    return Reason(kind, f"{text}: the divisor is exactly 0", f"give the optimizer an eps above 0 that {dtype} can hold")


def _reciprocal(scene: Scene) -> Reason | None:
    value = scene.number(0)
    if value is not None and value > 0:
        return None
    if scene.kind == NAN:
        return _root(scene)
    text = f"division by zero: the input of {scene.name} is exactly 0{where(scene)}{_made_by(scene, 0, 'input')}"
    return Reason(
        "division-by-zero", text, "add a small epsilon to the input, or clamp it; in float16 use 1e-4 or more"
    )


def _logarithm(scene: Scene) -> Reason:
    argument = 1 if scene.name == "xlogy" else 0
    source, makers = _made_by(scene, argument, "input"), _maker_names(scene, argument)
    if scene.kind == NAN:
        text = f"log of a negative number: the input is {number(scene.number(argument))}{where(scene)}{source}"
        return Reason("log-of-negative", text, "make the input positive first: clamp it, or pass it through softplus")
    if makers[:1] == ["softmax"]:
        fix = "use log_softmax in place of log(softmax(x)), or cross_entropy on the logits"
    elif "sigmoid" in makers:
        fix = (
            "work from the logits: logsigmoid(x) for log(p) and logsigmoid(-x) for log(1 - p); or clamp p inside (0, 1)"
        )
    elif makers[:2] == ["sum", "exp"]:
        fix = "use logsumexp in place of log(sum(exp(x)))"
    elif "tanh" in makers:
        fix = "write log(1 - tanh(x)**2) as 2 * (log(2) - x - softplus(-2 * x))"
    elif "prod" in makers:
        fix = "add the logarithms in place of taking the logarithm of a product"
    else:
        fix = "clamp the input away from 0, such as x.clamp_min(1e-6), or use xlogy for x * log(x)"
    pole = "-1" if scene.name == "log1p" else "0"
    return Reason("log-of-zero", f"log of 0: the input is exactly {pole}{where(scene)}{source}", fix)


def _root(scene: Scene) -> Reason:
    text = f"square root of a negative number: the input is {number(scene.number(0))}{where(scene)}"
    fix = "clamp the input to a small positive number first; a difference that should be 0 can round below it"
    return Reason("root-of-negative", text + _made_by(scene, 0, "input"), fix)


def _power(scene: Scene) -> Reason | None:
    base, exponent = scene.number(0), scene.number(1)
    if scene.kind == NAN:
        text = f"a negative number to a fractional power: {number(base)} ** {number(exponent)}{where(scene)}"
        return Reason(
            "power-of-negative", text, "clamp the base to a small positive number, or take the power of its magnitude"
        )
    if base == 0:
        text = f"division by zero: 0 ** {number(exponent)}{where(scene)}{_made_by(scene, 0, 'base')}"
        return Reason("division-by-zero", text, "clamp the base away from 0, or zero those entries before the power")
    return None


_DOMAINS = {"acos": "[-1, 1]", "asin": "[-1, 1]", "atanh": "(-1, 1)", "erfinv": "(-1, 1)", "acosh": "[1, inf)", "logit": "(0, 1)",
            "lgamma": "(0, inf)", "digamma": "(0, inf)"}  # fmt: skip


def _outside_domain(scene: Scene) -> Reason:
    domain = _DOMAINS[scene.name]
    text = f"{scene.name} of {number(scene.number(0))}{where(scene)}, which is outside its domain {domain}"
    return Reason("outside-domain", text, f"clamp the input to just inside {domain}, by a margin such as 1e-6")


def _masked_row(scene: Scene) -> Reason | None:
    if not any(operand.flags & NEG_INF for operand in scene.operands):
        return None
    row = f" (the first is at {list(scene.positions[0][:-1])})" if scene.positions else ""
    text = f"a fully masked row{row}: every score in it is -inf, so {scene.name} divides 0 by 0"
    fix = "leave at least one position unmasked in every row, drop the empty rows, or mask with a large finite number"
    return Reason("fully-masked-row", text, fix)


def _spread(scene: Scene) -> Reason | None:
    if scene.kind != NAN or not scene.operands or scene.operands[0].nonfinite:
        return None
    each = scene.operands[0].spec.size // max(scene.result.spec.size, 1)
    if each != 1:
        return None
    text = (
        f"the unbiased {scene.name} of a single element divides 0 by n - 1 = 0 (the input is {scene.operands[0].spec})"
    )
    return Reason(
        "spread-of-one",
        text,
        "skip this when there is only one element, drop the last short batch, or pass correction=0",
    )


def _no_targets(scene: Scene) -> Reason | None:
    if scene.kind != NAN or any(operand.nonfinite for operand in scene.operands):
        return None
    text = "an empty mean (0/0): the batch is empty, or every target in it is ignored or has weight 0"
    return Reason(
        "empty-mean", text, "skip such batches, or use reduction='sum' and divide by a count clamped to at least 1"
    )


def _empty_reduction(scene: Scene) -> Reason | None:
    if scene.kind != NAN or not scene.operands or scene.operands[0].spec.size:
        return None
    text = f"an empty mean (0/0): {scene.name} was given no elements ({scene.operands[0].spec}){_made_by(scene, 0, 'input')}"
    return Reason(
        "empty-mean",
        text,
        "skip the term when the selection is empty, or sum and divide by a count clamped to at least 1",
    )


def _infinities_meet(scene: Scene) -> Reason | None:
    if scene.kind != NAN or not any(operand.flags & INF for operand in scene.operands):
        return None
    if scene.name in ("mul", "matmul", "addmm", "addcmul"):
        fix = "select with where or masked_fill before multiplying, or mask with a large finite number"
        return Reason("zero-times-inf", f"0 * inf{where(scene)}", fix)
    if scene.name == "div":
        return Reason("inf-over-inf", f"inf / inf{where(scene)}", "mask with a large finite number")
    text = f"inf - inf{where(scene)}" if scene.name in ELEMENTWISE else f"inf - inf inside {scene.name}{where(scene)}"
    return Reason(
        "inf-minus-inf", text, "mask with a large finite number, or leave the masked entries out before this op"
    )


def _overflow(scene: Scene) -> Reason | None:
    dtype = scene.result.spec.dtype
    limit = LARGEST_FINITE.get(dtype, math.inf)
    magnitudes = [
        abs(scene.largest(each) or each.norm)
        for each in scene.operands
        if not math.isnan(scene.largest(each) or each.norm)
    ]
    if scene.kind == NAN and max(magnitudes, default=0) < math.sqrt(limit) / 100:
        return None
    values = [scene.number(i) for i, each in enumerate(scene.arguments.values()) if i < 2 or isinstance(each, Tensor)]
    if scene.name in ELEMENTWISE and values and values[0] is not None:
        shown = ", ".join(number(value) for value in values[: 1 if scene.name == "cast" else None] if value is not None)
        what = f"{scene.name}({shown}){where(scene)} is"
    else:
        what = f"with operands as large as {number(max(magnitudes, default=None))}, {scene.name}{where(scene)} goes"
    text = f"{dtype} overflow: {what} beyond the largest {dtype}, {limit:.5g}"
    if scene.name in ("exp", "expm1", "sinh", "cosh"):
        fix = (
            f"clamp the exponent to below {math.floor(math.log(limit)) if math.isfinite(limit) else 80}, or use a stable form: "
            "softmax, logsumexp, softplus or sigmoid"
        )
    elif dtype == "float16":
        fix = "run this op in float32 or bfloat16, or rescale its input; for a mask, use finfo(dtype).min"
    else:
        fix = "normalise or clamp the large input, or work with logarithms"
    return Reason("overflow", text, fix)


def _unexplained(scene: Scene) -> Reason:
    operands = ", ".join(str(operand.spec) for operand in scene.operands)
    text = f"{scene.name} made {KIND_NAMES[scene.kind]}{where(scene)} from finite operands ({operands})"
    return Reason("undefined", text, f"keep the operands inside the domain of {scene.name}; `eagerdbg show` lists them")


def _singular_matrix(scene: Scene) -> Reason:
    text = f"{scene.name} was given a matrix that is singular, or not positive definite"
    return Reason("singular-matrix", text, "add a small multiple of the identity to the matrix, or compute in float64")


_BY_OP: dict[str, Callable[[Scene], Reason | None]] = {
    "addcdiv": lambda scene: _division(scene, 1, 2),
    "cross_entropy": _no_targets,
    "pow": _power,
    "sqrt": lambda scene: _root(scene) if scene.kind == NAN else None,
    **dict.fromkeys(["div", "floor_divide", "mod"], _division),
    **dict.fromkeys(["reciprocal", "rsqrt"], _reciprocal),
    **dict.fromkeys(["log", "log2", "log10", "log1p", "xlogy"], _logarithm),
    **dict.fromkeys(["softmax", "log_softmax", "attention"], _masked_row),
    **dict.fromkeys(["std", "var", "std_mean", "var_mean"], _spread),
    **dict.fromkeys(["slogdet", "inv_ex", "solve_ex", "cholesky_ex", "solve_triangular"], _singular_matrix),
    **dict.fromkeys(_DOMAINS, _outside_domain),
}
