"""Ops that move elements without computing on them: views, concatenation and indexing."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from eagerdbg.engine.errors import require
from eagerdbg.engine.operand import axis_number
from eagerdbg.engine.ops.table import Inferred, broadcast_dims, common_dtype, define, per_operand
from eagerdbg.engine.shapes import Array, Attrs, Dims, Shape, integers, shape


def _reshape_rule(x: Shape, *, dims: Any) -> Inferred:
    sizes = integers(dims)
    if sizes.count(-1) == 1 and (known := -math.prod(sizes)) > 0:
        sizes = tuple(x.size // known if size == -1 else size for size in sizes)
    require(math.prod(sizes) == x.size, f"{x.size} elements do not fill {dims}")
    return shape(sizes, x.dtype), {"dims": sizes}


def _transpose_rule(x: Shape, *, axes: Any = None) -> Inferred:
    rank = len(x.dims)
    order = tuple(range(rank))[::-1] if axes is None else tuple(axis_number(axis, rank) for axis in integers(axes))
    require(sorted(order) == list(range(rank)), f"{axes} is not an order of {rank} axes")
    return Shape(tuple(x.dims[axis] for axis in order), x.dtype), {"axes": order}


def _broadcast_rule(x: Shape, *, dims: Any) -> Inferred:
    result = shape(dims, x.dtype)
    fits = all(size in (1, wanted) for size, wanted in zip(x.dims[::-1], result.dims[::-1], strict=False))
    require(fits and len(x.dims) <= len(result.dims), f"it does not broadcast to {dims}")
    return result, {"dims": result.dims}


def _slice_rule(x: Shape, *, starts: Any, sizes: Any, steps: Any = None) -> Inferred:
    starts, sizes, steps = integers(starts), integers(sizes), integers([1] * len(x.dims) if steps is None else steps)
    require(len(starts) == len(sizes) == len(steps) == len(x.dims), "give a start, size and step for every axis")
    for axis, (start, size, step, limit) in enumerate(zip(starts, sizes, steps, x.dims, strict=True)):
        inside = 0 <= start < limit and 0 <= start + (size - 1) * step < limit if size else 0 <= start <= limit
        require(step and inside, f"{size} elements from {start} in steps of {step} do not fit axis {axis}")
    return shape(sizes, x.dtype), {"starts": starts, "sizes": sizes, "steps": steps}


def _slice(x: Array, starts: Dims, sizes: Dims, steps: Dims) -> Array:
    onwards: Any = (*(slice(start, None, step) for start, step in zip(starts, steps, strict=True)), ...)
    first: Any = (*map(slice, sizes), ...)  # The ellipsis keeps a scalar an array.
    return np.asarray(x[onwards][first])


def _pad_rule(x: Shape, *, dims: Any, starts: Any, steps: Any = None) -> Inferred:
    result = shape(dims, x.dtype)
    _, attrs = _slice_rule(result, starts=starts, sizes=x.dims, steps=steps)
    return result, {"dims": result.dims, "starts": attrs["starts"], "steps": attrs["steps"]}


def _pad(out: Array, x: Array, dims: Dims, starts: Dims, steps: Dims) -> None:
    out.fill(0)
    _slice(out, starts, x.shape, steps)[...] = x


def _without(dims: Dims, axis: int) -> Dims:
    return dims[:axis] + dims[axis + 1 :]


def _concat_rule(first: Shape, *others: Shape, axis: int = 0) -> Inferred:
    axis = axis_number(axis, len(first.dims))
    agree = (len(x.dims) == len(first.dims) and _without(x.dims, axis) == _without(first.dims, axis) for x in others)
    require(all(agree), f"the shapes may differ only along axis {axis}")
    length = sum(x.dims[axis] for x in (first, *others))
    dtype = common_dtype(*{Shape((), x.dtype) for x in (first, *others)})
    return Shape((*first.dims[:axis], length, *first.dims[axis + 1 :]), dtype), {"axis": axis}


def concat_corners(parts: Sequence[Dims], axis: int) -> list[Dims]:
    """Where each operand of a concat begins in its result."""
    corners, offset = [], 0
    for dims in parts:
        corners.append(tuple(offset if number == axis else 0 for number in range(len(dims))))
        offset += dims[axis]
    return corners


def _concat_gradient(wanted: Sequence[bool], g: Any, out: Any, operands: Sequence[Any], attrs: Attrs) -> list[Any]:
    corners = concat_corners([x.shape for x in operands], attrs["axis"])
    return [
        g.apply("slice", g, starts=corner, sizes=x.shape) if want else None
        for want, x, corner in zip(wanted, operands, corners, strict=True)
    ]


def _require_integers(*indices: Shape) -> None:
    require(all(index.dtype.kind in "iu" for index in indices), "indices must be integers")


def _take_rule(x: Shape, index: Shape, *more: Shape, axis: int = 0) -> Inferred:
    axis = axis_number(axis, len(x.dims))
    _require_integers(index, *more)
    require(axis + len(more) < len(x.dims), "there are more indices than axes")
    chosen = broadcast_dims(index.dims, *(each.dims for each in more))
    return Shape((*x.dims[:axis], *chosen, *x.dims[axis + 1 + len(more) :]), x.dtype), {"axis": axis}


def _take_key(indices: Sequence[Array], axis: int) -> tuple[Any, ...]:
    return (*[slice(None)] * axis, *indices)


def _gather_rule(x: Shape, index: Shape, *, axis: int = -1) -> Inferred:
    axis = axis_number(axis, len(x.dims))
    _require_integers(index)
    require(len(index.dims) == len(x.dims), "the index must have as many axes as the source")
    fits = (size <= limit for size, limit in zip(_without(index.dims, axis), _without(x.dims, axis), strict=True))
    require(all(fits), f"the index may be larger than the source only along axis {axis}")
    return Shape(index.dims, x.dtype), {"axis": axis}


def _gather_key(indices: Sequence[Array], axis: int) -> tuple[Any, ...]:
    grid = np.indices(indices[0].shape, sparse=True)
    return (*grid[:axis], indices[0], *grid[axis + 1 :])


def _define_indexing(read: str, write: str, read_rule: Any, key: Any) -> None:
    """An op that reads indexed elements, and its adjoint, which adds elements into zeros at those indices."""

    def write_rule(x: Shape, *indices: Shape, axis: int, dims: Any) -> Inferred:
        result = shape(dims, x.dtype)
        taken, attrs = read_rule(result, *indices, axis=axis)
        require(taken == x, f"the indices address {taken}")
        return result, {**attrs, "dims": result.dims}

    def add_into(out: Array, x: Array, *indices: Array, axis: int, dims: Dims) -> None:
        out.fill(0)
        np.add.at(out, key(indices, axis), x)

    define(
        read,
        lambda out, x, *indices, axis: np.copyto(out, x[key(indices, axis)]),
        read_rule,
        per_operand(lambda g, out, x, *indices, axis: g.apply(write, g, *indices, axis=axis, dims=x.shape)),
        promoted_from=None,
    )
    gradient = per_operand(lambda g, out, x, *indices, axis, dims: g.apply(read, g, *indices, axis=axis))
    define(write, add_into, write_rule, gradient, promoted_from=None)


define("identity", lambda x: x[...], lambda x: (x, {}), per_operand(lambda g, out, x: g), view=True)
define("detach", lambda x: x[...], lambda x: (x, {}), per_operand(), view=True)
define(
    "broadcast",
    lambda x, dims: np.broadcast_to(x, dims),
    _broadcast_rule,
    per_operand(lambda g, out, x, dims: g),
    view=True,
)
define(
    "reshape",
    lambda x, dims: x.reshape(dims),
    _reshape_rule,
    per_operand(lambda g, out, x, dims: g.reshape(x.shape)),
    view=True,
)
define(
    "transpose",
    lambda x, axes: x.transpose(axes),
    _transpose_rule,
    per_operand(lambda g, out, x, axes: g.transpose(tuple(map(axes.index, range(len(axes)))))),
    view=True,
)
define(
    "slice",
    _slice,
    _slice_rule,
    per_operand(lambda g, out, x, starts, sizes, steps: g.apply("pad", g, dims=x.shape, starts=starts, steps=steps)),
    view=True,
)
define(
    "pad",
    _pad,
    _pad_rule,
    per_operand(lambda g, out, x, dims, starts, steps: g.apply("slice", g, starts=starts, sizes=x.shape, steps=steps)),
)
# NumPy skips the copy of a part that already lies where it belongs, as the planner arranges.
define("concat", lambda out, *parts, axis: np.concatenate(parts, axis, out=out), _concat_rule, _concat_gradient)
_define_indexing("take", "index_add", _take_rule, _take_key)
_define_indexing("gather", "scatter_add", _gather_rule, _gather_key)
