"""What the backends share that look at their tensors as NumPy arrays."""

from typing import Any

from numpy.typing import NDArray

Layout = tuple[str, tuple[int, ...], tuple[int, ...], int]  # As `Backend.describe` gives it.


def layout_of(array: NDArray[Any]) -> Layout:
    size = array.itemsize
    return array.dtype.name, array.shape, tuple(stride // size for stride in array.strides), size
