"""The quickest way to the norm of a CPU tensor, for each layout. One with no memory has a norm of NaN."""

import ctypes
import math
from typing import Any

import numpy as np
import torch

from eagerdbg.recorder.adapters.pytorch.guards import unobserved
from eagerdbg.recorder.adapters.pytorch.memory import BASE, MEMORY, NUMPY_DTYPES, array_over
from eagerdbg.recorder.summaries import quick_norm, vdot
from eagerdbg.recorder.values import Measure

_LONE_ELEMENTS: dict[Any, Any] = {
    torch.float32: ctypes.c_float,
    torch.float64: ctypes.c_double,
    torch.int64: ctypes.c_int64,
    torch.bool: ctypes.c_bool,
}
_PARALLEL_ELEMENTS = 1 << 18  # From here on, PyTorch's threads beat NumPy's one.
_OPENBLAS_THREADS_FROM = 10_000  # Elements of float64. Its threads would then spin against PyTorch's.
_WORDS, _HALF_WORDS, _FLOATS = np.dtype(np.uint32), np.dtype(np.uint16), np.dtype(np.float32)


def norm_for(tensor: Any) -> Measure | None:
    """For all strided tensors with the shape, strides and dtype of this one."""
    dtype, count = tensor.dtype, tensor.numel()
    if count == 1:
        return _lone_element(_LONE_ELEMENTS[dtype]) if dtype in _LONE_ELEMENTS else None
    if not dtype.is_floating_point:
        return None
    if not count:
        return lambda tensor: 0.0
    many, is_dense = _PARALLEL_ELEMENTS if torch.get_num_threads() > 1 else math.inf, _is_dense(tensor)
    if dtype is torch.bfloat16 and is_dense and count < many:
        return _norm_of_bfloat16(count)
    if dtype not in (torch.float32, torch.float64):
        return _norm_by_copy if dtype.itemsize > 1 else None
    if count >= (many if dtype is torch.float32 else _OPENBLAS_THREADS_FROM):
        return _norm_by_torch if is_dense else _norm_by_copy
    return _norm_of_dense(NUMPY_DTYPES[dtype], count) if is_dense else _norm_with_gaps


def _is_dense(tensor: Any) -> bool:
    """Whether its elements fill one stretch of memory, in whatever order."""
    expected = 1
    for stride, length in sorted(zip(tensor.stride(), tensor.size(), strict=True)):
        if length > 1 and stride != expected:
            return False
        expected *= length
    return True


def _lone_element(kind: Any) -> Measure:
    def value(tensor: Any) -> float:
        address = tensor.data_ptr()
        return float(kind.from_address(address).value) if address else math.nan

    return value


def _norm_of_dense(dtype: np.dtype[Any], count: int) -> Measure:
    def norm(tensor: Any) -> float:
        address = tensor.data_ptr()
        if not address:
            return math.nan
        elements = np.frombuffer(MEMORY, dtype, count, address - BASE)
        return math.sqrt(vdot(elements, elements))

    return norm


def _norm_with_gaps(tensor: Any) -> float:
    return quick_norm(array_over(tensor)) if tensor.data_ptr() else math.nan


def _norm_of_bfloat16(count: int) -> Measure:
    """A bfloat16 is the upper half of a float32. Widened and written half a word on, each lands in its place."""

    def norm(tensor: Any) -> float:
        address = tensor.data_ptr()
        if not address:
            return math.nan
        wide = np.empty(count + 1, _FLOATS)
        wide[0] = wide[-1] = 0
        np.frombuffer(wide, _WORDS, count, 2)[:] = np.frombuffer(MEMORY, _HALF_WORDS, count, address - BASE)
        return math.sqrt(vdot(wide, wide))

    return norm


def _norm_by_torch(tensor: Any) -> float:
    with unobserved():
        return _norm_of_stretch(tensor)


def _norm_by_copy(tensor: Any) -> float:
    with unobserved():
        return _norm_of_stretch(tensor.to(torch.float64 if tensor.dtype is torch.float64 else torch.float32, copy=True))


def _norm_of_stretch(dense: Any) -> float:
    flat = dense.as_strided((dense.numel(),), (1,))
    return math.sqrt(torch.dot(flat, flat).item())
