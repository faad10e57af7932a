"""Shapes, which include their dtype, and how Python numbers and arrays become operands."""

import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from eagerdbg.engine.errors import EngineError

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Dims: TypeAlias = tuple[int, ...]
Attrs: TypeAlias = Mapping[str, Any]
Path: TypeAlias = tuple[int, ...]  # The way to one array through nested tuples.

BOOL, INT64, FLOAT16, FLOAT32, FLOAT64 = map(np.dtype, ("bool", "int64", "float16", "float32", "float64"))
_MAX_RANK = 32


class Shape(NamedTuple):
    dims: Dims
    dtype: DType

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.dims))}]"


AnyShape: TypeAlias = "Shape | tuple[AnyShape, ...]"


def shape(dims: int | Iterable[int] = (), dtype: DTypeLike = "float32") -> Shape:
    """A checked shape: `shape((2, 3), "float16")`."""
    sizes = integers(dims)
    if any(size < 0 for size in sizes) or len(sizes) > _MAX_RANK or math.prod(filter(None, sizes)) >= 2**60:
        raise EngineError(f"no array can have the dimensions {sizes}")
    return Shape(sizes, checked_dtype(dtype))


def checked_shape(given: AnyShape) -> AnyShape:
    if isinstance(given, Shape):
        return shape(*given)
    if not isinstance(given, tuple):
        raise EngineError(f"expected engine.shape(dims, dtype) or a tuple of shapes, but found {given!r}")
    elements: Iterable[Any] = given
    return tuple(map(checked_shape, elements))


def checked_dtype(dtype: DTypeLike) -> DType:
    try:
        found = np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        raise EngineError(f"{dtype!r} is not a dtype") from None
    if found.kind not in "biuf" or found.itemsize > 8:
        raise EngineError(f"the dtype {found} is not supported: use booleans, integers or floats")
    return found if found.isnative else found.newbyteorder("=")


def integers(given: Any) -> Dims:
    """One integer or several, as a tuple."""
    try:
        return tuple(map(operator.index, given)) if np.iterable(given) else (operator.index(given),)
    except TypeError:
        raise EngineError(f"expected integers, but found {given!r}") from None


def shape_of(array: Array) -> Shape:
    return Shape(array.shape, array.dtype)


def leaves(given: AnyShape, path: Path = ()) -> Iterator[tuple[Path, Shape]]:
    if isinstance(given, Shape):
        yield path, given
    else:
        for index, element in enumerate(given):
            yield from leaves(element, (*path, index))


def to_array(data: Any, dtype: DTypeLike | None = None) -> Array:
    """A private, contiguous copy. A number too large for a float dtype becomes an infinity."""
    try:
        with np.errstate(all="ignore"):
            array = np.array(data, dtype=None if dtype is None else checked_dtype(dtype), order="C")
    except (TypeError, ValueError, OverflowError) as error:
        raise EngineError(f"cannot make an array of this {type(data).__name__}: {error}") from None
    return array.astype(checked_dtype(array.dtype), copy=False)


def is_number(operand: object) -> bool:
    return type(operand) in (float, int, bool)


def number_array(number: float, beside: Sequence[DType]) -> Array:
    """As in NumPy 2, a Python number takes the dtype of the operands beside it where its kind allows."""
    dtype = np.result_type(*beside) if beside else None
    kinds = {float: "f", int: "iuf", bool: "biuf"}[type(number)]
    return to_array(number, dtype if dtype is not None and dtype.kind in kinds else None)
