"""Ops over axes. The canonical `axis` is a sorted tuple of non-negative numbers."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from eagerdbg.engine.errors import require
from eagerdbg.engine.operand import axis_number
from eagerdbg.engine.ops.elementwise import where
from eagerdbg.engine.ops.table import Inferred, Kernel, define, float_dtype, per_operand, widened
from eagerdbg.engine.shapes import INT64, Array, Dims, DType, Shape, integers


def _axes(axis: Any, rank: int) -> Dims:
    if axis is None or (rank == 0 and axis in (0, -1)):
        return tuple(range(rank))
    axes = sorted(axis_number(each, rank) for each in integers(axis))
    require(len(set(axes)) == len(axes), f"axis {axis} repeats a dimension")
    return tuple(axes)


def _kept_dims(dims: Dims, axis: Dims) -> Dims:
    return tuple(1 if number in axis else size for number, size in enumerate(dims))


def _count(dims: Dims, axis: Dims) -> int:
    return math.prod(dims[number] for number in axis)


def _rule(dtype: Callable[[Shape], DType], needs_elements: bool = False) -> Callable[..., Inferred]:
    def infer(x: Shape, *, axis: Any = None, keepdims: bool = False) -> Inferred:
        axes = _axes(axis, len(x.dims))
        require(not needs_elements or _count(x.dims, axes), "there are no elements to choose from")
        rest = tuple(size for number, size in enumerate(x.dims) if number not in axes)
        dims = _kept_dims(x.dims, axes) if keepdims else rest
        return Shape(dims, dtype(x)), {"axis": axes, "keepdims": bool(keepdims)}

    return infer


def _accumulated(x: Shape) -> DType:
    return x.dtype if x.dtype.kind == "f" else INT64


_choice_rule = _rule(lambda x: x.dtype, needs_elements=True)


def _var_rule(x: Shape, *, axis: Any = None, keepdims: bool = False, ddof: int = 0) -> Inferred:
    shape, attrs = _rule(float_dtype)(x, axis=axis, keepdims=keepdims)
    return shape, {**attrs, "ddof": integers([ddof])[0]}


def _softmax_rule(x: Shape, *, axis: Any = -1) -> Inferred:
    return Shape(x.dims, float_dtype(x)), {"axis": _axes(axis, len(x.dims))}


def _reduce(ufunc: np.ufunc) -> Kernel:
    # NumPy's order of summation follows the strides, and a value must not depend on where the planner put it.
    return lambda out, x, axis, keepdims: np.copyto(
        out, ufunc.reduce(np.asarray(x, order="C"), axis, keepdims=keepdims)
    )


_sum = _reduce(np.add)


def _mean(out: Array, x: Array, axis: Dims, keepdims: bool) -> None:
    _sum(out, x, axis, keepdims)
    out /= _count(x.shape, axis)


def _var(out: Array, x: Array, axis: Dims, keepdims: bool, ddof: int, scratch: Array) -> None:
    mean = np.empty(_kept_dims(x.shape, axis), x.dtype)
    _mean(mean, x, axis, keepdims=True)
    _sum(out, np.square(np.subtract(x, mean, out=scratch), out=scratch), axis, keepdims)
    out /= max(_count(x.shape, axis) - ddof, 0)


def _norm(out: Array, x: Array, axis: Dims, keepdims: bool, scratch: Array) -> None:
    _sum(out, np.square(x, out=scratch), axis, keepdims)
    np.sqrt(out, out=out)


def _peak(x: Array, axis: Dims) -> Any:
    return x.max(axis, keepdims=True, initial=-np.inf)


def _logsumexp(out: Array, x: Array, axis: Dims, keepdims: bool, scratch: Array) -> None:
    peak = np.nan_to_num(_peak(x, axis), posinf=0, neginf=0)
    total = np.exp(np.subtract(x, peak, out=scratch), out=scratch).sum(axis, keepdims=True)
    out[...] = (np.log(total) + peak).reshape(out.shape)


def _softmax(out: Array, x: Array, axis: Dims, scratch: Array) -> None:
    np.exp(np.subtract(x, _peak(x, axis), out=scratch), out=scratch)
    np.divide(scratch, scratch.sum(axis, keepdims=True), out=out)


def _log_softmax(out: Array, x: Array, axis: Dims, scratch: Array) -> None:
    np.subtract(x, _peak(x, axis), out=out)
    out -= np.log(np.exp(out, out=scratch).sum(axis, keepdims=True))


def _argmax(out: Array, x: Array, axis: Dims, keepdims: bool) -> None:
    last = np.moveaxis(x, axis, range(x.ndim - len(axis), x.ndim))
    out[...] = last.reshape(*out.shape, _count(x.shape, axis)).argmax(-1)


def _gradient(rule: Callable[..., Any], uses_result: bool = False) -> Any:
    """Restores the reduced axes to `g` and `out`, so that `rule` can broadcast them against `x`."""

    def gradient(g: Any, out: Any, x: Any, axis: Dims, keepdims: bool, **attrs: Any) -> Any:
        if not keepdims and axis != tuple(range(len(axis))):
            dims = _kept_dims(x.shape, axis)
            g, out = g.reshape(dims), out.reshape(dims) if uses_result else None
        return rule(g, out, x, axis, **attrs)

    return per_operand(gradient)


def _divided(g: Any, count: float) -> Any:
    return (g.astype("float32") / count).astype(g.dtype) if g.dtype == "float16" else g / count  # Counts pass 65504.


def _var_gradient(g: Any, out: Any, x: Any, axis: Dims, ddof: int) -> Any:
    return _divided(g, max(_count(x.shape, axis) - ddof, 0) / 2) * (x - x.mean(axis, keepdims=True))


def _prod_gradient(g: Any, out: Any, x: Any, axis: Dims) -> Any:
    zero = x == 0
    nonzero = where(zero, 1, x)
    another_is_zero = zero.sum(axis, keepdims=True) > zero
    return g * where(another_is_zero, 0, nonzero.prod(axis, keepdims=True) / nonzero)


def _shared_by_ties(g: Any, out: Any, x: Any, axis: Dims) -> Any:
    chosen = (x == out).astype(g.dtype)
    return g / chosen.sum(axis, keepdims=True) * chosen


define("sum", widened(_sum), _rule(_accumulated), _gradient(lambda g, out, x, axis: g.broadcast(x.shape)))
define("prod", widened(_reduce(np.multiply)), _rule(_accumulated), _gradient(_prod_gradient))
define("max", _reduce(np.maximum), _choice_rule, _gradient(_shared_by_ties, uses_result=True))
define("min", _reduce(np.minimum), _choice_rule, _gradient(_shared_by_ties, uses_result=True))
define("argmax", _argmax, _rule(lambda x: INT64, needs_elements=True), per_operand())
define("var", widened(_var), _var_rule, _gradient(_var_gradient), scratch=True)
define(
    "mean",
    widened(_mean),
    _rule(float_dtype),
    _gradient(lambda g, out, x, axis: _divided(g, _count(x.shape, axis)).broadcast(x.shape)),
)
define(
    "norm",
    widened(_norm),
    _rule(float_dtype),
    _gradient(lambda g, out, x, axis: g * (x / where(out == 0, math.inf, out)), uses_result=True),
    scratch=True,
)
define(
    "logsumexp",
    widened(_logsumexp),
    _rule(float_dtype),
    _gradient(lambda g, out, x, axis: g * (x - out).exp(), uses_result=True),
    scratch=True,
)
define(
    "softmax",
    widened(_softmax),
    _softmax_rule,
    per_operand(lambda g, out, x, axis: out * (g - (g * out).sum(axis, keepdims=True))),
    scratch=True,
)
define(
    "log_softmax",
    widened(_log_softmax),
    _softmax_rule,
    per_operand(lambda g, out, x, axis: g - out.exp() * g.sum(axis, keepdims=True)),
    scratch=True,
)
