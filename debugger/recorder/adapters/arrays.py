"""What the backends share that look at their tensors as NumPy arrays."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Layout = tuple[str, tuple[int, ...], tuple[int, ...], int]  # As `Backend.describe` gives it.

vdot = getattr(np.vdot, "__wrapped__", np.vdot)  # Unlike `dot`, it does not warn of overflow.


def layout_of(array: NDArray[Any]) -> Layout:
    size = array.itemsize
    return array.dtype.name, array.shape, tuple(stride // size for stride in array.strides), size


def quick_norm(array: NDArray[Any]) -> float:
    """In one pass, so it overflows where the squares do."""
    flat = array.ravel("K")
    return math.sqrt(vdot(flat, flat))
