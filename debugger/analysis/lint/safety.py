"""When a formula that matches a built-in pattern is safe all the same, because of what its operands must be."""

from collections.abc import Callable, Mapping

from eagerdbg.analysis.lifting import Expr

_PASSES_ON = ("broadcast", "cast", "reshape", "transpose")
_LARGEST_EPSILON = 1e-3
_DEPTH = 4  # Of the ops behind an operand that are looked at.


def is_safe(rule: str, symbols: Mapping[str, Expr]) -> bool:
    return rule in _SAFE_IF and _SAFE_IF[rule](symbols)


def _source(x: Expr) -> Expr:
    while x.node.op in _PASSES_ON:
        x = x.operands[0]
    return x


def _has_epsilon(x: Expr) -> bool:
    """It is kept from 0 on purpose. Whoever adds an epsilon knows that the rest is not negative."""
    x = _source(x)
    bounds = {"add": x.operands, "maximum": x.operands, "clip": x.operands[1:2]}.get(x.node.op, [])
    return any(0 < (each.node.scalar or 0) <= _LARGEST_EPSILON for each in bounds)


def _never_negative(x: Expr, depth: int = _DEPTH) -> bool:
    x = _source(x)
    op, operands = x.node.op, x.operands if depth else []
    if x.node.scalar is not None:
        return x.node.scalar >= 0
    if op in ("maximum", "clip"):
        floors = operands[1:2] if op == "clip" else operands
        return any(_never_negative(each, depth - 1) for each in floors)
    if op in ("mul", "div") and operands and all(_never_negative(each, depth - 1) for each in operands):
        return True
    is_square = (op == "pow" and x.operands[1].node.scalar == 2) or (op == "mul" and len(set(x.node.operands)) == 1)
    return is_square or op in ("abs", "exp", "norm", "relu", "sigmoid", "softplus", "sqrt")


def _never_positive(x: Expr, depth: int = _DEPTH) -> bool:
    x = _source(x)
    op, operands = x.node.op, x.operands if depth else []
    if x.node.scalar is not None:
        return x.node.scalar <= 0
    if op in ("mul", "div") and operands:
        pairs = (operands, operands[::-1])
        return any(_never_positive(a, depth - 1) and _never_negative(b) for a, b in pairs)
    if op == "sub" and operands:
        return _is_shifted(x) or _source(operands[0]).node.op == "minimum"
    return op == "log_softmax" or (op == "neg" and _never_negative(x.operands[0]))


def _is_shifted(x: Expr) -> bool:
    """The largest element has been subtracted, so that an exponential of it is at most 1, and one of them is 1."""
    x = _source(x)
    if x.node.op in ("mul", "div") and x.operands[1].node.scalar is not None:  # A temperature.
        x = _source(x.operands[0])
    if x.node.op != "sub":
        return x.node.op == "log_softmax"
    shift = _source(x.operands[1])
    if shift.node.op == "where":  # An infinite maximum is replaced.
        return any(_source(each).node.op == "max" for each in shift.operands[1:])
    return shift.node.op in ("max", "maximum", "logsumexp")


def _overflow(x: Expr) -> int:
    """Beyond this an exponential overflows float16, or else float32."""
    return 11 if x.node.dtype == "float16" else 88


def _is_capped(x: Expr) -> bool:
    """An exponential of it cannot overflow."""
    x = _source(x)
    limit = x.operands[-1].node.scalar if x.node.op in ("clip", "minimum") else None
    return _never_positive(x) or (limit is not None and limit < _overflow(x))


def _is_floored(x: Expr) -> bool:
    """An exponential of its negative cannot overflow."""
    x = _source(x)
    limit = x.operands[1].node.scalar if x.node.op in ("clip", "maximum") else None
    return _never_negative(x) or (limit is not None and limit > -_overflow(x))


def _keeps_the_largest(x: Expr, mask: Expr) -> bool:
    """The mask is made by ranking the scores themselves, as in top-k routing, so it hides no whole row."""
    is_threshold = any(each.node.scalar is not None for each in mask.operands)
    return mask.node.dtype == "bool" and not is_threshold and x.at in mask.graph.reach([mask.at], {x.at})


_SAFE_IF: dict[str, Callable[[Mapping[str, Expr]], bool]] = {
    **dict.fromkeys(("softmax", "logsumexp"), lambda bound: _is_shifted(bound["x"])),
    **dict.fromkeys(("softplus", "sigmoid-ratio"), lambda bound: _is_capped(bound["x"])),
    "masked-softmax": lambda bound: _keeps_the_largest(bound["x"], bound["y"]),
    "logaddexp": lambda bound: _is_shifted(bound["x"]) and _is_shifted(bound["y"]),
    "sigmoid": lambda bound: _is_floored(bound["x"]) if "x" in bound else _is_capped(bound["y"]),
    **dict.fromkeys(("xlogx", "masked-sqrt", "masked-log", "masked-div"), lambda bound: _has_epsilon(bound["x"])),
}
