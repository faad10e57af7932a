"""The ops as functions. They take tensors, a builder's values, NumPy arrays and Python numbers."""

from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import DTypeLike

from eagerdbg.engine.eager import apply
from eagerdbg.engine.errors import require
from eagerdbg.engine.operand import Axis, Operand, axis_number
from eagerdbg.engine.shapes import Dims

Pair = int | tuple[int, int]


def _named(op: str, function: Callable[..., Any]) -> Callable[..., Any]:
    function.__name__ = function.__qualname__ = op
    return function


def _plain(op: str) -> Callable[..., Any]:
    return _named(op, lambda *operands: apply(op, *operands))


def _reduction(op: str) -> Callable[..., Any]:
    return _named(op, lambda x, axis=None, keepdims=False: apply(op, x, axis=axis, keepdims=keepdims))


add, sub, mul, div, neg, pow, matmul = map(_plain, ("add", "sub", "mul", "div", "neg", "pow", "matmul"))
exp, expm1, log, log1p, sqrt, rsqrt = map(_plain, ("exp", "expm1", "log", "log1p", "sqrt", "rsqrt"))
abs, sign, floor, erf, hypot, logaddexp = map(_plain, ("abs", "sign", "floor", "erf", "hypot", "logaddexp"))
sigmoid, tanh, softplus, relu, silu = map(_plain, ("sigmoid", "tanh", "softplus", "relu", "silu"))
sin, cos, asin, acos, atanh = map(_plain, ("sin", "cos", "asin", "acos", "atanh"))
gt, ge, lt, le, eq, ne, isfinite = map(_plain, ("gt", "ge", "lt", "le", "eq", "ne", "isfinite"))
logical_and, logical_or, logical_not = map(_plain, ("logical_and", "logical_or", "logical_not"))
maximum, minimum, where, identity, detach = map(_plain, ("maximum", "minimum", "where", "identity", "detach"))
sum, mean, prod, max, min = map(_reduction, ("sum", "mean", "prod", "max", "min"))
argmax, norm, logsumexp = map(_reduction, ("argmax", "norm", "logsumexp"))


def _operand(x: Any) -> Any:
    return x if isinstance(x, Operand) else apply("identity", x)


def var(x: Any, axis: Axis = None, keepdims: bool = False, ddof: int = 0) -> Any:
    return apply("var", x, axis=axis, keepdims=keepdims, ddof=ddof)


def softmax(x: Any, axis: Axis = -1) -> Any:
    return apply("softmax", x, axis=axis)


def log_softmax(x: Any, axis: Axis = -1) -> Any:
    return apply("log_softmax", x, axis=axis)


def gelu(x: Any, approximate: bool = False) -> Any:
    return apply("gelu", x, approximate=approximate)


def clip(x: Any, low: Any = None, high: Any = None) -> Any:
    return _operand(x).clip(low, high)


def cast(x: Any, dtype: DTypeLike) -> Any:
    return apply("cast", x, dtype=dtype)


def reshape(x: Any, dims: int | Dims) -> Any:
    return apply("reshape", x, dims=dims)


def transpose(x: Any, axes: Dims | None = None) -> Any:
    return apply("transpose", x, axes=axes)


def broadcast(x: Any, dims: int | Dims) -> Any:
    return apply("broadcast", x, dims=dims)


def slice(x: Any, starts: Dims, sizes: Dims, steps: Dims | None = None) -> Any:
    return apply("slice", x, starts=starts, sizes=sizes, steps=steps)


def concat(parts: Sequence[Any], axis: int = 0) -> Any:
    return apply("concat", *parts, axis=axis)


def take(x: Any, indices: Any, axis: int = 0) -> Any:
    """As `numpy.take`: an embedding lookup."""
    return apply("take", x, indices, axis=axis)


def gather(x: Any, indices: Any, axis: int = -1) -> Any:
    """As `torch.gather`."""
    return apply("gather", x, indices, axis=axis)


def conv2d(x: Any, weight: Any, stride: Pair = 1, padding: Pair = 0) -> Any:
    return apply("conv2d", x, weight, stride=stride, padding=padding)


def max_pool2d(x: Any, size: Pair, stride: Pair | None = None, padding: Pair = 0) -> Any:
    return apply("max_pool2d", x, size=size, stride=stride, padding=padding)


# The functions below are made of several ops.


def avg_pool2d(x: Any, size: Pair, stride: Pair | None = None, padding: Pair = 0) -> Any:
    return apply("unfold", x, size=size, stride=size if stride is None else stride, padding=padding).mean((4, 5))


def stack(parts: Sequence[Any], axis: int = 0) -> Any:
    def with_new_axis(x: Any) -> Any:
        at = axis_number(axis, x.ndim + 1)
        return x.reshape((*x.shape[:at], 1, *x.shape[at:]))

    return concat([x.compose("stack", lambda x=x: with_new_axis(x)) for x in map(_operand, parts)], axis)


def layer_norm(x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    """Normalises the last axis. For float16 the statistics are taken in float32."""
    x = _operand(x)
    wide = x.astype("float32") if x.dtype == "float16" else x
    normal = (wide - wide.mean(-1, keepdims=True)) * rsqrt(wide.var(-1, keepdims=True) + eps)
    normal = normal if wide is x else normal.astype(x.dtype)
    normal = normal if weight is None else normal * weight
    return normal if bias is None else normal + bias


def cross_entropy(logits: Any, labels: Any) -> Any:
    """The mean loss, for classes along the last axis and integer labels."""
    logits, labels = _operand(logits), _operand(labels)

    def loss() -> Any:
        require(labels.shape == logits.shape[:-1], f"expected labels of {logits.shape[:-1]}, not {labels.shape}")
        return -gather(log_softmax(logits), labels.reshape((*labels.shape, 1))).mean()

    return logits.compose("cross_entropy", loss)
