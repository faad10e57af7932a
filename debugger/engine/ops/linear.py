"""Matrix products, and the ops that slide a window over images laid out as (batch, channel, height, width)."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from eagerdbg.engine.errors import require
from eagerdbg.engine.ops.elementwise import where
from eagerdbg.engine.ops.table import Inferred, broadcast_dims, common_dtype, define, per_operand, widened
from eagerdbg.engine.shapes import Array, Dims, Shape, integers, shape


def _matmul_rule(x: Shape, y: Shape) -> Inferred:
    require(x.dims and y.dims, "an operand is a scalar")
    inner, columns = (y.dims[-2], y.dims[-1:]) if len(y.dims) > 1 else (y.dims[0], ())
    require(x.dims[-1] == inner, f"the inner dimensions {x.dims[-1]} and {inner} differ")
    return Shape((*broadcast_dims(x.dims[:-2], y.dims[:-2]), *x.dims[-2:-1], *columns), common_dtype(x, y)), {}


def _matmul(out: Array, x: Array, y: Array) -> None:
    # Strides choose the BLAS routine and so the rounding, which must not depend on where the planner put a value.
    x, y = _dense(x), _dense(y)
    if out.flags.c_contiguous:
        np.matmul(x, y, out=out)
    else:
        out[...] = x @ y


def _dense(x: Array) -> Array:
    transposed = x.ndim > 1 and x.strides[-2] == x.itemsize and min(x.shape[-2:]) > 1
    return x if transposed else np.ascontiguousarray(x)


def _flipped(x: Any) -> Any:
    return x.T if x.ndim == 2 else x.swapaxes(-1, -2)


def _matmul_left(g: Any, out: Any, x: Any, y: Any) -> Any:
    if y.ndim == 1:
        return g[..., None] * y
    return (y @ g[..., None])[..., 0] if x.ndim == 1 else g @ _flipped(y)


def _matmul_right(g: Any, out: Any, x: Any, y: Any) -> Any:
    if y.ndim == 1:
        return g[..., None] * x
    if x.ndim == 1:
        return x[:, None] * g[..., None, :]
    if y.ndim == 2 and x.ndim > 2 and x.size and g.size:  # One product, in place of one per batch and their sum.
        x, g = x.reshape(-1, x.shape[-1]), g.reshape(-1, g.shape[-1])
    return _flipped(x) @ g


def _pair(name: str, given: Any, least: int) -> Dims:
    numbers = integers(given)
    require(len(numbers) in (1, 2) and min(numbers) >= least, f"{name} must be one or two integers from {least} up")
    return (numbers[0], numbers[-1])


def _unfold_rule(x: Shape, *, size: Any, stride: Any = 1, padding: Any = 0, fill: float = 0.0) -> Inferred:
    require(len(x.dims) == 4, "the input must be (batch, channel, height, width)")
    require(x.dtype.kind == "f", "the input must hold floats")
    size, stride, padding = _pair("size", size, 1), _pair("stride", stride, 1), _pair("padding", padding, 0)
    places = [(x.dims[2 + axis] + 2 * padding[axis] - size[axis]) // stride[axis] + 1 for axis in (0, 1)]
    require(min(places) > 0, f"a window of {size} does not fit the input")
    attrs = {"size": size, "stride": stride, "padding": padding, "fill": float(fill)}
    return shape((*x.dims[:2], *places, *size), x.dtype), attrs


def _windows(x: Array, size: Dims, stride: Dims, padding: Dims, fill: float = 0.0) -> Array:
    """(batch, channel, row, column, row in the window, column in the window)."""
    if any(padding):
        x = np.pad(x, [(0, 0), (0, 0), *((each, each) for each in padding)], constant_values=fill)
    return sliding_window_view(x, size, (2, 3))[:, :, :: stride[0], :: stride[1]]  # type: ignore[call-overload, no-any-return, unused-ignore]


def _fold_rule(x: Shape, *, dims: Any, stride: Any = 1, padding: Any = 0) -> Inferred:
    result = shape(dims, x.dtype)
    windows, attrs = _unfold_rule(result, size=x.dims[4:], stride=stride, padding=padding)
    require(windows == x, f"the windows of {result} are {windows}")
    return result, {"dims": result.dims, "stride": attrs["stride"], "padding": attrs["padding"]}


def _fold(out: Array, x: Array, dims: Dims, stride: Dims, padding: Dims) -> None:
    (top, left), (height, width), (rows, columns) = padding, dims[2:], x.shape[2:4]
    padded = np.zeros((*dims[:2], height + 2 * top, width + 2 * left), x.dtype)
    for row, column in np.ndindex(x.shape[4:]):
        padded[:, :, row :: stride[0], column :: stride[1]][:, :, :rows, :columns] += x[..., row, column]
    out[...] = padded[:, :, top : top + height, left : left + width]


def _folded(windows: Any, x: Any, stride: Dims, padding: Dims) -> Any:
    return windows.apply("fold", windows, dims=x.shape, stride=stride, padding=padding)


def _conv_rule(x: Shape, weight: Shape, *, stride: Any = 1, padding: Any = 0) -> Inferred:
    require(len(weight.dims) == 4, "the weight must be (out channel, in channel, height, width)")
    windows, attrs = _unfold_rule(x, size=weight.dims[2:], stride=stride, padding=padding)
    require(x.dims[1] == weight.dims[1], f"the input has {x.dims[1]} channels, but the weight takes {weight.dims[1]}")
    dims = (x.dims[0], weight.dims[0], *windows.dims[2:4])
    return Shape(dims, common_dtype(x, weight)), {"stride": attrs["stride"], "padding": attrs["padding"]}


def _conv(out: Array, x: Array, weight: Array, stride: Dims, padding: Dims) -> None:
    windows = _windows(np.ascontiguousarray(x), weight.shape[2:], stride, padding)
    out[...] = np.tensordot(np.ascontiguousarray(weight), windows, ((1, 2, 3), (1, 4, 5))).swapaxes(0, 1)


def _conv_input(g: Any, out: Any, x: Any, weight: Any, stride: Dims, padding: Dims) -> Any:
    filters = weight.shape[0]
    columns = weight.reshape(filters, -1).T @ g.swapaxes(0, 1).reshape(filters, -1)
    windows = columns.reshape(*weight.shape[1:], g.shape[0], *g.shape[2:]).transpose(3, 0, 4, 5, 1, 2)
    return _folded(windows, x, stride, padding)


def _conv_weight(g: Any, out: Any, x: Any, weight: Any, stride: Dims, padding: Dims) -> Any:
    windows = x.apply("unfold", x, size=weight.shape[2:], stride=stride, padding=padding)
    rows = g.swapaxes(0, 1).reshape(weight.shape[0], -1)
    return (rows @ windows.transpose(0, 2, 3, 1, 4, 5).reshape(rows.shape[1], -1)).reshape(weight.shape)


def _pool_rule(x: Shape, *, size: Any, stride: Any = None, padding: Any = 0) -> Inferred:
    windows, attrs = _unfold_rule(x, size=size, stride=size if stride is None else stride, padding=padding)
    return Shape(windows.dims[:4], x.dtype), {name: attrs[name] for name in ("size", "stride", "padding")}


def _max_pool(out: Array, x: Array, size: Dims, stride: Dims, padding: Dims) -> None:
    windows = _windows(x, size, stride, padding, -np.inf)
    out.fill(-np.inf)
    for row, column in np.ndindex(size):
        np.maximum(out, windows[..., row, column], out=out)


def _max_pool_gradient(g: Any, out: Any, x: Any, size: Dims, stride: Dims, padding: Dims) -> Any:
    windows = x.apply("unfold", x, size=size, stride=stride, padding=padding, fill=-np.inf)
    first_largest = windows.argmax((4, 5), keepdims=True) == np.arange(size[0] * size[1]).reshape(size)
    return _folded(where(first_largest, g[..., None, None], 0), x, stride, padding)


define("matmul", widened(_matmul), _matmul_rule, per_operand(_matmul_left, _matmul_right))
define("conv2d", widened(_conv), _conv_rule, per_operand(_conv_input, _conv_weight))
define("max_pool2d", _max_pool, _pool_rule, per_operand(_max_pool_gradient))
define(
    "unfold",
    lambda out, x, **attrs: np.copyto(out, _windows(x, **attrs)),
    _unfold_rule,
    per_operand(lambda g, out, x, size, stride, padding, fill: _folded(g, x, stride, padding)),
)
define(
    "fold",
    widened(_fold),
    _fold_rule,
    per_operand(lambda g, out, x, dims, **attrs: g.apply("unfold", g, size=x.shape[4:], **attrs)),
)
