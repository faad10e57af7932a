"""The operators and methods that eager tensors and a builder's values share."""

import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from eagerdbg.engine.errors import EngineError
from eagerdbg.engine.shapes import Dims, DType, integers

Axis = int | tuple[int, ...] | None
Self = TypeVar("Self", bound="Operand")

_SAME_NAMES = "add matmul exp expm1 log log1p sqrt sign floor tanh sin cos hypot logaddexp maximum minimum isfinite"
_UFUNCS = {
    **{name: name for name in (*_SAME_NAMES.split(), "logical_and", "logical_or", "logical_not")},
    **{"subtract": "sub", "multiply": "mul", "divide": "div", "negative": "neg", "power": "pow", "absolute": "abs"},
    **{"greater": "gt", "greater_equal": "ge", "less": "lt", "less_equal": "le", "equal": "eq", "not_equal": "ne"},
    **{"arcsin": "asin", "arccos": "acos", "arctanh": "atanh"},
    **{"bitwise_and": "logical_and", "bitwise_or": "logical_or"},
}


def _unary(op: str) -> Callable[[Self], Self]:
    return lambda self: self.apply(op, self)


def _binary(op: str) -> Callable[[Self, Any], Self]:
    return lambda self, other: self.apply(op, self, other)


def _reflected(op: str) -> Callable[[Self, Any], Self]:
    return lambda self, other: self.apply(op, other, self)


class Operand:
    """Gradient rules are written against this class, so each serves eager tensors and computations alike."""

    __slots__ = ()

    @property
    def shape(self) -> Dims:
        raise NotImplementedError

    @property
    def dtype(self) -> DType:
        raise NotImplementedError

    def apply(self: Self, op: str, /, *operands: Any, **attrs: Any) -> Self:
        """Runs or appends the op. `self` only says where: it need not be one of the operands."""
        raise NotImplementedError

    def compose(self: Self, name: str, steps: Callable[[], Self]) -> Self:
        """Calls `steps`, and treats an error that it raises like that of a single op called `name`."""
        raise NotImplementedError

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self: Self) -> Self:
        return self.transpose()

    __add__, __radd__ = _binary("add"), _reflected("add")
    __sub__, __rsub__ = _binary("sub"), _reflected("sub")
    __mul__, __rmul__ = _binary("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _binary("div"), _reflected("div")
    __pow__, __rpow__ = _binary("pow"), _reflected("pow")
    __matmul__, __rmatmul__ = _binary("matmul"), _reflected("matmul")
    __and__, __rand__ = _binary("logical_and"), _reflected("logical_and")
    __or__, __ror__ = _binary("logical_or"), _reflected("logical_or")
    __gt__, __ge__, __lt__, __le__ = _binary("gt"), _binary("ge"), _binary("lt"), _binary("le")
    __eq__, __ne__ = _binary("eq"), _binary("ne")  # type: ignore[assignment]
    __neg__, __abs__, __invert__ = _unary("neg"), _unary("abs"), _unary("logical_not")
    __hash__ = object.__hash__
    exp, log, sqrt, abs = _unary("exp"), _unary("log"), _unary("sqrt"), _unary("abs")
    tanh, sigmoid, relu, detach = _unary("tanh"), _unary("sigmoid"), _unary("relu"), _unary("detach")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """Makes `array + operand` and `np.exp(operand)` engine ops."""
        op = _UFUNCS.get(ufunc.__name__)
        return self.apply(op, *inputs) if op and method == "__call__" and not options else NotImplemented

    def sum(self: Self, axis: Axis = None, keepdims: bool = False) -> Self:
        return self.apply("sum", self, axis=axis, keepdims=keepdims)

    def mean(self: Self, axis: Axis = None, keepdims: bool = False) -> Self:
        return self.apply("mean", self, axis=axis, keepdims=keepdims)

    def prod(self: Self, axis: Axis = None, keepdims: bool = False) -> Self:
        return self.apply("prod", self, axis=axis, keepdims=keepdims)

    def max(self: Self, axis: Axis = None, keepdims: bool = False) -> Self:
        return self.apply("max", self, axis=axis, keepdims=keepdims)

    def min(self: Self, axis: Axis = None, keepdims: bool = False) -> Self:
        return self.apply("min", self, axis=axis, keepdims=keepdims)

    def argmax(self: Self, axis: Axis = None, keepdims: bool = False) -> Self:
        return self.apply("argmax", self, axis=axis, keepdims=keepdims)

    def var(self: Self, axis: Axis = None, keepdims: bool = False, ddof: int = 0) -> Self:
        return self.apply("var", self, axis=axis, keepdims=keepdims, ddof=ddof)

    def std(self: Self, axis: Axis = None, keepdims: bool = False, ddof: int = 0) -> Self:
        return self.var(axis, keepdims, ddof).sqrt()

    def clip(self: Self, low: Any = None, high: Any = None) -> Self:
        if low is None:
            return self.apply("minimum", self, high)
        return self.apply("maximum", self, low) if high is None else self.apply("clip", self, low, high)

    def astype(self: Self, dtype: DTypeLike) -> Self:
        return self.apply("cast", self, dtype=dtype)

    def reshape(self: Self, *dims: Any) -> Self:
        return self.apply("reshape", self, dims=dims[0] if len(dims) == 1 else dims)

    def transpose(self: Self, *axes: Any) -> Self:
        return self.apply("transpose", self, axes=axes[0] if len(axes) == 1 else axes or None)

    def broadcast(self: Self, dims: Dims) -> Self:
        return self.apply("broadcast", self, dims=dims)

    def swapaxes(self: Self, first: int, second: int) -> Self:
        def swap() -> Self:
            a, b = axis_number(first, self.ndim), axis_number(second, self.ndim)
            return self.transpose(tuple({a: b, b: a}.get(axis, axis) for axis in range(self.ndim)))

        return self.compose("swapaxes", swap)

    def __getitem__(self: Self, key: Any) -> Self:
        return self.compose("index", lambda: _index(self, key if isinstance(key, tuple) else (key,)))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a scalar has no length")
        return self.shape[0]

    def __iter__(self: Self) -> Iterator[Self]:
        return (self[index] for index in range(len(self)))


def axis_number(axis: Any, rank: int) -> int:
    numbers = integers(axis)
    if len(numbers) != 1 or not -rank <= numbers[0] < rank:
        raise EngineError(f"axis {axis} is not one of {rank} dimensions")
    return numbers[0] % rank


def _index(x: Self, key: tuple[Any, ...]) -> Self:
    """NumPy's indexing as a slice, a reshape and a take. Index arrays must stand next to each other."""
    parts = _one_part_per_axis(key, x.ndim)
    advanced = any(_is_array(part) for part in parts)
    ranges: list[range] = []
    dims: list[int] = []
    arrays: dict[int, Any] = {}
    for part in parts:
        if part is None:
            dims.append(1)
            continue
        whole = range(x.shape[len(ranges)])
        if advanced and not isinstance(part, slice):
            arrays[len(dims)], part = part, slice(None)
        try:
            chosen = whole[part]
        except (IndexError, TypeError, ValueError):
            raise EngineError(f"{part!r} does not index axis {len(ranges)} of size {len(whole)}") from None
        ranges.append(chosen if isinstance(chosen, range) else range(chosen, chosen + 1))
        if isinstance(chosen, range):
            dims.append(len(chosen))
    if arrays and max(arrays) - min(arrays) >= len(arrays):
        raise EngineError("index arrays must stand next to each other")
    if ranges != [range(size) for size in x.shape]:
        starts, steps = tuple(each.start if each else 0 for each in ranges), tuple(each.step for each in ranges)
        x = x.apply("slice", x, starts=starts, sizes=tuple(map(len, ranges)), steps=steps)
    if tuple(dims) != x.shape:
        x = x.reshape(tuple(dims))
    return x.apply("take", x, *arrays.values(), axis=min(arrays)) if arrays else x


def _is_array(part: Any) -> bool:
    return isinstance(part, Operand | np.ndarray | list | range)


def _one_part_per_axis(key: tuple[Any, ...], rank: int) -> list[Any]:
    parts: list[Any] = []
    for part in key:
        part = np.asarray(part) if isinstance(part, list) else part
        parts += np.asarray(part).nonzero() if _is_array(part) and getattr(part, "dtype", None) == "bool" else [part]
    missing = rank - sum(part is not None and part is not ... for part in parts)
    if missing < 0:
        raise EngineError(f"too many indices for {rank} dimensions")
    gap = next((place for place, part in enumerate(parts) if part is ...), len(parts))
    return [*parts[:gap], *[slice(None)] * missing, *parts[gap + 1 :]]
