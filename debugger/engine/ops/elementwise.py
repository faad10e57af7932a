"""Ops that work element by element. At kinks and singular points the gradients are PyTorch's."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from eagerdbg.engine.errors import require
from eagerdbg.engine.ops.table import (
    Inferred,
    Kernel,
    broadcast_dims,
    common_dtype,
    define,
    float_dtype,
    per_operand,
    widened,
)
from eagerdbg.engine.shapes import BOOL, Array, DType, Shape, checked_dtype

_GELU_SLOPE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _numeric(*shapes: Shape) -> DType:
    dtype = common_dtype(*shapes)
    require(dtype != BOOL, "the operands are boolean; cast them to numbers")
    return dtype


def _compared(*shapes: Shape) -> DType:
    return BOOL


def _logical(*shapes: Shape) -> DType:
    require(common_dtype(*shapes) == BOOL, "the operands must be boolean")
    return BOOL


def _rule(arity: int, dtype: Callable[..., DType]) -> Callable[..., Inferred]:
    def infer(*shapes: Shape) -> Inferred:
        return Shape(broadcast_dims(*(shape.dims for shape in shapes)), dtype(*shapes)), {}

    # The signature of a rule states the op's arity.
    rules: list[Callable[..., Inferred]] = [
        lambda x: infer(x),
        lambda x, y: infer(x, y),
        lambda x, y, z: infer(x, y, z),
    ]
    return rules[arity - 1]


def _into(function: Callable[..., Any]) -> Kernel:
    return lambda out, *arrays: function(*arrays, out=out)


def _math(name: str, function: Callable[..., Any], dtype: Callable[..., DType], *gradients: Any, **traits: Any) -> None:
    define(name, widened(_into(function)), _rule(len(gradients), dtype), per_operand(*gradients), **traits)


def _test(name: str, ufunc: np.ufunc, dtype: Callable[..., DType], **traits: Any) -> None:
    define(name, _into(ufunc), _rule(ufunc.nin, dtype), per_operand(), **traits)


def where(condition: Any, x: Any, y: Any) -> Any:
    return condition.apply("where", condition, x, y)


def _of(op: str, x: Any) -> Any:
    return x.apply(op, x)


def _sigmoid(x: Array, out: Array) -> None:
    np.divide(1, 1 + np.exp(-x), out=out)


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.ravel().tolist()), x.dtype, x.size).reshape(x.shape)


def _gelu(out: Array, x: Array, *, approximate: bool) -> None:
    gate = np.tanh(_GELU_SLOPE * (x + _GELU_CUBIC * x * x * x)) if approximate else _erf(x * math.sqrt(0.5))
    np.multiply(0.5 * x, 1 + gate, out=out)


def _gelu_rule(x: Shape, *, approximate: bool = False) -> Inferred:
    require(approximate in (False, True), "approximate must be True (the tanh form) or False")
    return Shape(x.dims, float_dtype(x)), {"approximate": bool(approximate)}


def _gelu_gradient(g: Any, out: Any, x: Any, *, approximate: bool) -> Any:
    x = x.astype("float32") if x.dtype == "float16" else x  # The cube would overflow from 41 on.
    if approximate:
        gate = (_GELU_SLOPE * (x + _GELU_CUBIC * x * x * x)).tanh()
        slope = (1 - gate * gate) * _GELU_SLOPE * (1 + 3 * _GELU_CUBIC * x * x)
    else:
        gate, slope = _of("erf", x * math.sqrt(0.5)), _GELU_SLOPE * (-0.5 * x * x).exp()
    return g * 0.5 * (1 + gate + x * slope)


def _silu_gradient(g: Any, out: Any, x: Any) -> Any:
    gate = x.sigmoid()
    return g * gate * (1 + x * (1 - gate))


def _larger_gets(g: Any, x: Any, y: Any) -> Any:
    return where(x < y, 0, where(x == y, g / 2, g))


def _select(out: Array, condition: Array, x: Array, y: Array) -> None:
    for kept, other in ((x, y), (y, x)):
        if kept.dtype == out.dtype and other.ndim == 0 and not any(other.tobytes()):
            # Gradients mostly select against zero. Multiplying the bits by 0 or 1 does that without branching.
            bits = f"u{out.itemsize}"
            np.multiply(kept.view(bits), condition if kept is x else ~condition, out=out.view(bits))
            return
    out[...] = np.where(condition, x, y)


def _where_rule(condition: Shape, x: Shape, y: Shape) -> Inferred:
    require(condition.dtype == BOOL, "the condition must be boolean")
    return Shape(broadcast_dims(condition.dims, x.dims, y.dims), common_dtype(x, y)), {}


def _cast_rule(x: Shape, *, dtype: Any) -> Inferred:
    found = checked_dtype(dtype)
    return Shape(x.dims, found), {"dtype": found.name}


_math("add", np.add, common_dtype, lambda g, out, x, y: g, lambda g, out, x, y: g, commutative=True)
_math("sub", np.subtract, _numeric, lambda g, out, x, y: g, lambda g, out, x, y: -g)
_math("mul", np.multiply, common_dtype, lambda g, out, x, y: g * y, lambda g, out, x, y: g * x, commutative=True)
_math("div", np.divide, float_dtype, lambda g, out, x, y: g / y, lambda g, out, x, y: -g * (out / y))
_math(  # x + y * factor with no temporary: an optimizer's update.
    "add_scaled",
    lambda x, y, factor, out: np.add(x, np.multiply(y, factor, out=out), out=out),
    float_dtype,
    lambda g, out, x, y, factor: g,
    lambda g, out, x, y, factor: g * factor,
    lambda g, out, x, y, factor: g * y,
)
_math("neg", np.negative, _numeric, lambda g, out, x: -g)
_math(
    "pow",
    np.power,
    _numeric,
    lambda g, out, x, y: where(y == 0, 0, g * (y * x ** (y - 1))),
    lambda g, out, x, y: g * where((x == 0) & (y >= 0), 0, out * x.log()),
)
_math("exp", np.exp, float_dtype, lambda g, out, x: g * out)
_math("expm1", np.expm1, float_dtype, lambda g, out, x: g * (out + 1))
_math("log", np.log, float_dtype, lambda g, out, x: g / x)
_math("log1p", np.log1p, float_dtype, lambda g, out, x: g / (x + 1))
_math("sqrt", np.sqrt, float_dtype, lambda g, out, x: g / (2 * out))
_math("rsqrt", lambda x, out: np.divide(1, np.sqrt(x), out=out), float_dtype, lambda g, out, x: -0.5 * g * out**3)
_math("abs", np.abs, _numeric, lambda g, out, x: g * _of("sign", x))
_math("sign", lambda x, out: np.subtract(x > 0, x < 0, out=out, dtype=out.dtype), _numeric, None)
_math("floor", np.floor, float_dtype, None)
_math("sigmoid", _sigmoid, float_dtype, lambda g, out, x: g * (1 - out) * out)
_math("tanh", np.tanh, float_dtype, lambda g, out, x: g * (1 - out * out))
_math("softplus", lambda x, out: np.logaddexp(x, 0, out=out), float_dtype, lambda g, out, x: g * x.sigmoid())
_math("relu", lambda x, out: np.maximum(x, 0, out=out), _numeric, lambda g, out, x: where(out <= 0, 0, g))
_math("silu", lambda x, out: np.divide(x, 1 + np.exp(-x), out=out), float_dtype, _silu_gradient)
_math(
    "erf",
    lambda x, out: np.copyto(out, _erf(x)),
    float_dtype,
    lambda g, out, x: 2 / math.sqrt(math.pi) * (-x * x).exp() * g,
)
_math("sin", np.sin, float_dtype, lambda g, out, x: g * _of("cos", x))
_math("cos", np.cos, float_dtype, lambda g, out, x: g * -_of("sin", x))
_math("asin", np.arcsin, float_dtype, lambda g, out, x: g * _of("rsqrt", 1 - x * x))
_math("acos", np.arccos, float_dtype, lambda g, out, x: g * -_of("rsqrt", 1 - x * x))
_math("atanh", np.arctanh, float_dtype, lambda g, out, x: g / (1 - x * x))
_math(
    "hypot",
    np.hypot,
    float_dtype,
    lambda g, out, x, y: g * (x / out),
    lambda g, out, x, y: g * (y / out),
    commutative=True,
)
_math(
    "logaddexp",
    np.logaddexp,
    float_dtype,
    lambda g, out, x, y: g * (x - y).sigmoid(),
    lambda g, out, x, y: g * (y - x).sigmoid(),
    commutative=True,
)
_math(
    "maximum",
    np.maximum,
    common_dtype,
    lambda g, out, x, y: _larger_gets(g, x, y),
    lambda g, out, x, y: _larger_gets(g, y, x),
    commutative=True,
)
_math(
    "minimum",
    np.minimum,
    common_dtype,
    lambda g, out, x, y: _larger_gets(g, y, x),
    lambda g, out, x, y: _larger_gets(g, x, y),
    commutative=True,
)
_math(
    "clip",
    np.clip,
    _numeric,
    lambda g, out, x, low, high: where((x >= low) & (x <= high), g, 0),
    lambda g, out, x, low, high: where((x < low) & (low < high), g, 0),
    lambda g, out, x, low, high: where((x > high) | (high < low), g, 0),
)
_test("gt", np.greater, _compared)
_test("ge", np.greater_equal, _compared)
_test("lt", np.less, _compared)
_test("le", np.less_equal, _compared)
_test("eq", np.equal, _compared, commutative=True)
_test("ne", np.not_equal, _compared, commutative=True)
_test("isfinite", np.isfinite, _compared)
_test("logical_and", np.logical_and, _logical, commutative=True)
_test("logical_or", np.logical_or, _logical, commutative=True)
_test("logical_not", np.logical_not, _logical)
define("gelu", widened(_gelu), _gelu_rule, per_operand(_gelu_gradient))
define(
    "where",
    _select,
    _where_rule,
    per_operand(None, lambda g, out, c, x, y: where(c, g, 0), lambda g, out, c, x, y: where(c, 0, g)),
    promoted_from=1,
)
define(
    "cast",
    lambda out, x, dtype: np.copyto(out, x, casting="unsafe"),
    _cast_rule,
    per_operand(lambda g, out, x, dtype: g),
)
# The gradient of a loss with respect to itself. Its operand tells an observer which value is the loss.
define("seed", lambda out, loss: out.fill(1), _rule(1, float_dtype), per_operand())
