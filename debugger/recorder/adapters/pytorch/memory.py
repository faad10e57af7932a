"""Shows NumPy the memory of a CPU tensor, by its address. `Tensor.numpy()` would make it non-resizable for good."""

import ctypes
import sys
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from eagerdbg.recorder.values import Window

# All of memory as one buffer, so that NumPy can look at an address in one cheap call. It may not begin at 0.
BASE = 64
MEMORY: Any = (ctypes.c_char * (sys.maxsize - BASE)).from_address(BASE)

_SHARED = "bool uint8 int8 int16 int32 int64 float16 float32 float64 complex64 complex128"
NUMPY_DTYPES = {getattr(torch, name): np.dtype(name) for name in _SHARED.split()}
_MAX_OVERLAP_WORK = 1000  # Past this many candidates, NumPy gives up and says that they may.


def array_over(tensor: Any) -> NDArray[Any]:
    dtype = NUMPY_DTYPES[tensor.dtype]
    if not tensor.numel():
        return np.empty(tensor.size(), dtype)
    strides = None if tensor.is_contiguous() else [stride * dtype.itemsize for stride in tensor.stride()]
    return np.ndarray(tensor.shape, dtype, MEMORY, tensor.data_ptr() - BASE, strides)


@lru_cache(maxsize=1024)
def windows_may_overlap(window: Window, other: Window) -> bool:
    return np.may_share_memory(_outline(window), _outline(other), _MAX_OVERLAP_WORK)  # type: ignore[arg-type]


def _outline(window: Any) -> NDArray[Any]:
    """An array with the window's geometry, whose elements must not be read."""
    offset, (shape, strides, dtype) = window
    size = dtype.itemsize
    return np.ndarray(shape, f"V{size}", MEMORY, offset * size, [stride * size for stride in strides])
