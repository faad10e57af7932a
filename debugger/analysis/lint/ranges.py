"""What each node's values must be, whatever the data: their bounds, and what can bring them to 0."""

import math
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from eagerdbg.analysis.lifting import Expr, Lifting
from eagerdbg.analysis.lifting.graph import EPSILON, FOREIGN
from eagerdbg.analysis.lifting.lifter import PICKS

INF = math.inf
Bounds = tuple[float, float]


class Zero(IntEnum):
    """How values come to be 0, from the least likely way to the most."""

    UNSEEN = 0  # They are kept from it, or come from data or ops about which nothing is known.
    UNDERFLOW = 1  # An exponential, such as a scale. That takes a run which has already diverged.
    SATURATION = 2  # A probability.
    CROSSING = 3  # They have either sign, as a layer's output or a difference has.
    TOUCHING = 4  # It is the end of their range, as for a square, a ReLU or `1 - p`.


class Range(NamedTuple):
    low: float = -INF
    high: float = INF
    zero: Zero = Zero.UNSEEN
    source: int = -1  # The node that brings the 0 about.


_LARGEST_EPSILON = 1e-3
_POOLS = {"adaptive_avg_pool2d", "adaptive_max_pool2d", "avg_pool2d", "max_pool2d_with_indices"}
_SAME_RANGE = PICKS | _POOLS | {"broadcast", "flip", "max", "mean", "min", "repeat", "roll"}
_SUMS = {"sum", "cumsum", "scatter_add", "index_add"}
_DISTANCES = {"cdist", "cdist_forward", "euclidean_dist", "pdist_forward", "dist"}
_EVEN = {"abs", "hypot", "norm", "var"}
_RISING: dict[str, Callable[[Any], Any]] = {
    **{"exp": np.exp, "expm1": np.expm1, "log": np.log, "log1p": np.log1p, "sqrt": np.sqrt, "tanh": np.tanh},
    **{"erf": math.erf, "relu": lambda x: max(x, 0)},
    **{"sigmoid": lambda x: 1 / (1 + np.exp(-x)), "softplus": lambda x: np.logaddexp(x, 0)},
}
_FIXED: dict[str, Bounds] = dict.fromkeys(_EVEN, (0, INF))
_FIXED |= {"softmax": (0, 1), "log_softmax": (-INF, 0), "cos": (-1, 1), "sin": (-1, 1)}
_OWN_ZEROS = {
    **{"exp": Zero.UNDERFLOW, "sigmoid": Zero.SATURATION, "softmax": Zero.SATURATION},
    **dict.fromkeys(("conv2d", "cos", "sin"), Zero.CROSSING),
}


class Ranges:
    """Interval arithmetic over a lifted graph, in one pass from operands to users."""

    def __init__(self, lifting: Lifting) -> None:
        self._lifting = lifting
        self._ranges: list[Range] = []

    def __getitem__(self, x: Expr) -> Range:
        with np.errstate(all="ignore"):
            for at in range(len(self._ranges), x.at + 1):
                self._ranges.append(self._range(x.graph[at]))
        return self._ranges[x.at]

    def _range(self, x: Expr) -> Range:
        if x.node.scalar is not None:
            return Range(float(x.node.scalar), float(x.node.scalar))
        op, operands = self._lifting.name_of(x), [self._ranges[at] for at in x.node.operands]
        if x.node.dtype == "bool":
            return Range(0, 1)
        if x.node.op == FOREIGN and x.node.dtype not in EPSILON:  # Such as the indices that come with a maximum.
            return Range()
        if op in _DISTANCES:
            return Range(0, INF, Zero.TOUCHING, x.at)
        stands_in_for_data = op == "broadcast" and x.operands[0].node.scalar is not None  # As `torch.ones(3)` may.
        if not operands or stands_in_for_data or (x.node.op == FOREIGN and op not in _SAME_RANGE | _SUMS):
            return Range()
        if x.node.dtype != "float64":  # Constants are rounded before they are used.
            operands = [a._replace(low=_rounded(a.low), high=_rounded(a.high)) for a in operands]
        low, high = (_rounded(each, x.node.dtype) for each in _bounds(op, x, operands))
        low, high = -INF if math.isnan(low) else low, INF if math.isnan(high) else high
        if not low <= 0 <= high:
            return Range(low, high)
        return Range(low, high, *_zero(op, x, operands, (low, high)))


def unwrapped(x: Expr) -> Expr:
    while x.node.op in ("broadcast", "cast", "reshape", "transpose"):
        x = x.operands[0]
    return x


def has_epsilon(x: Expr) -> bool:
    """It is kept from 0 on purpose. Whoever adds an epsilon knows that the rest is not negative."""
    x = unwrapped(x)
    floors = {"add": x.operands, "maximum": x.operands, "clip": x.operands[1:2]}.get(x.node.op, [])
    return any(0 < (each.node.scalar or 0) <= _LARGEST_EPSILON for each in floors)


def is_shifted(x: Expr) -> bool:
    """The largest element has been subtracted, so that an exponential of it is at most 1, and one of them is 1."""
    x = unwrapped(x)
    if x.node.op in ("mul", "div") and x.operands[1].node.scalar is not None:  # A temperature.
        x = unwrapped(x.operands[0])
    if x.node.op != "sub":
        return x.node.op == "log_softmax"
    shift = unwrapped(x.operands[1])
    if shift.node.op == "where":  # An infinite maximum is replaced.
        return any(unwrapped(each).node.op == "max" for each in shift.operands[1:])
    return shift.node.op in ("max", "maximum", "logsumexp")


def _rounded(bound: float, dtype: str = "float32") -> float:
    """In float16 a floor of 1e-8 is 0, and in float32 a ceiling of 1 - 1e-8 is 1."""
    if dtype == "bfloat16" and abs(abs(bound) - 1) <= EPSILON[dtype] / 2:  # NumPy lacks it. Only its 1 matters here.
        return math.copysign(1, bound)
    return float(np.dtype(dtype).type(bound) if dtype in ("float16", "float32") else bound)


def _is_square(op: str, x: Expr) -> bool:
    return (op == "pow" and x.operands[1].node.scalar in (2, 4)) or (op == "mul" and len(set(x.node.operands)) == 1)


def _bounds(op: str, x: Expr, operands: list[Range]) -> Bounds:
    a, b = operands[0], operands[-1]
    if _is_square(op, x) or op == "abs":
        power = b.low if op == "pow" else 2 if op == "mul" else 1
        return np.float64(max(a.low, -a.high, 0)) ** power, np.float64(max(-a.low, a.high)) ** power
    match op:
        case "neg":
            return -a.high, -a.low
        case "add":
            return a.low + b.low, a.high + b.high
        case "sub":
            return a.low - b.high, 0 if _takes_the_larger(x) else a.high - b.low
        case "mul":
            return _product(a[:2], b[:2])
        case "div" if b.low >= 0:
            return _product(a[:2], (1 / np.float64(b.high), 1 / np.float64(abs(b.low))))
        case "pow" if a.low >= 0 and b.low == b.high > 0:
            return np.float64(a.low) ** b.low, np.float64(a.high) ** b.low
        case "prod" if a.low >= 0:
            return 0, 1 if a.high <= 1 else INF
        case "pow" | "rsqrt" if a.low >= 0:
            return 0, INF
        case "matmul" | "scatter_add" | "index_add" if a.low >= 0 and b.low >= 0:
            return 0, INF
        case "maximum":
            return max(a.low, b.low), max(a.high, b.high)
        case "minimum":
            return min(a.low, b.low), min(a.high, b.high)
        case "clip":
            return min(max(a.low, operands[1].low), b.low), min(max(a.high, operands[1].high), b.high)
        case "where" | "concat":
            choices = operands[1:] if op == "where" else operands
            return min(each.low for each in choices), max(each.high for each in choices)
        case "sum" if _sums_to_1_or_more(x):
            return 1, INF
        case "sum":
            terms = x.operands[0].size // max(x.size, 1)
            return _product(a[:2], (terms, terms))
        case "cumsum":
            return _product(a[:2], (1, INF))
    if op in _RISING:
        return _RISING[op](max(a.low, 0) if op == "sqrt" else a.low), _RISING[op](a.high)
    return a[:2] if op in _SAME_RANGE else _FIXED.get(op, (-INF, INF))


def _takes_the_larger(difference: Expr) -> bool:
    """As in `x - max(x)` and `minimum(x, y) - maximum(x, y)`."""
    x, larger = map(unwrapped, difference.operands)
    among = {x.at, *(x.node.operands if x.node.op == "minimum" else ())}
    is_maximum = larger.node.op in ("max", "maximum", "logsumexp")
    return not among.isdisjoint({larger.at, *(larger.node.operands if is_maximum else ())})


def _product(a: Bounds, b: Bounds) -> Bounds:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _sums_to_1_or_more(total: Expr) -> bool:
    terms = unwrapped(total.operands[0])
    if terms.node.op == "softmax":
        return set(terms.node.attrs["axis"]) <= set(total.node.attrs.get("axis", ()))
    return terms.node.op == "exp" and is_shifted(terms.operands[0])


def _zero(op: str, x: Expr, operands: list[Range], bounds: Bounds) -> tuple[Zero, int]:
    """For a node whose bounds allow a 0: how it gets there, and at which node."""
    a, zeros, is_an_end = operands[0], [(each.zero, each.source) for each in operands], 0 in bounds
    unseen, own = (Zero.UNSEEN, -1), (Zero.TOUCHING if is_an_end else Zero.CROSSING, x.at)
    varying = [each for each in operands if each.low != each.high]
    if _is_square(op, x) and x.operands[0].node.op == "cast":  # Widened on purpose, as the fix of `half-rms` is.
        return unseen
    if _is_square(op, x) or op in _EVEN or op == "relu":
        return zeros[0] if a.low >= 0 and op != "var" else own
    if op in _SUMS and a.zero is Zero.UNDERFLOW:  # A likelihood or a partition function, whose terms may be anything.
        return unseen if is_shifted(x.graph[a.source].operands[0]) else (Zero.TOUCHING, a.source)
    match op:
        case "mul":
            return max(zeros)
        case "div" if a.zero is Zero.UNDERFLOW and unwrapped(x.operands[1]).node.op == "sum":  # A softmax by hand.
            return Zero.SATURATION, a.source
        case "matmul":
            return max(zeros) if is_an_end else own
        case "add" | "sub" | "maximum" | "minimum" | "clip" if len(varying) == 1:
            if op == "sub" and varying[0] is operands[1] and varying[0].low == 0 and varying[0].zero:
                return own  # As in `1 - x.square().sum()`.
            if not is_an_end:  # The constant is an epsilon or an offset, and is taken to be enough.
                return unseen
            keeps_its_zero = op != "sub" and bounds[0] == varying[0].low == 0
            return (varying[0].zero, varying[0].source) if keeps_its_zero else own
        case "sub":
            return unseen if any(map(has_epsilon, x.operands)) else own
        case "add" | "maximum":
            return next((zero for zero in zeros if zero[0] is Zero.CROSSING), min(zeros))
        case "where":  # A constant in one branch is a guard.
            return min(zeros[1:])
        case "concat" | "minimum":
            return max(zeros)
    if op in _SAME_RANGE | _SUMS or op in ("div", "neg", "pow", "prod", "sqrt", "tanh"):
        return zeros[0]
    return (_OWN_ZEROS[op], x.at) if op in _OWN_ZEROS else unseen
