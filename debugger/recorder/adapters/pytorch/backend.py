"""Reads PyTorch tensors without leaving a mark on them."""

import ctypes
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from eagerdbg.recorder.adapters.pytorch.guards import unobserved
from eagerdbg.recorder.adapters.pytorch.memory import NUMPY_DTYPES, array_over, windows_may_overlap
from eagerdbg.recorder.adapters.pytorch.norms import norm_for
from eagerdbg.recorder.backend import Backend
from eagerdbg.recorder.values import Measure, Window

_FINGERPRINT_BYTES = 4096
_OPAQUE = "opaque"
_CPU = torch.device("cpu")
_DISPATCHES_TO_PYTHON = torch._C.DispatchKey.Python


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def is_wrapper(tensor: Any) -> bool:
    """Whether the tensor is a subclass that implements its own ops, and so may have no memory of its own."""
    return type(tensor) is not torch.Tensor and bool(torch._C._dispatch_keys(tensor).has(_DISPATCHES_TO_PYTHON))


class TorchBackend(Backend):
    def __init__(self, on_complex: Callable[[], None]) -> None:
        self._on_complex = on_complex

    def locate(self, tensor: Any) -> tuple[Any, Window]:
        try:
            return tensor.untyped_storage(), (tensor.storage_offset(), (tensor.shape, tensor.stride(), tensor.dtype))
        except RuntimeError:  # Sparse, nested, mkldnn or batched.
            with unobserved():
                elements = tensor if tensor.is_mkldnn else _elements(tensor)
                buffer = elements.untyped_storage() if torch._C._has_storage(elements) else tensor
                return buffer, (0, (_opaque_shape(tensor), _OPAQUE, tensor.dtype))

    def place(self, buffer: Any) -> tuple[int, Hashable]:
        try:
            return buffer.nbytes(), buffer.device
        except (RuntimeError, TypeError):
            return 0, buffer.device

    def describe(self, tensor: Any) -> tuple[str, tuple[int, ...], tuple[int, ...], int]:
        form: Any = self.locate(tensor)[1][1]
        shape, strides, dtype = form
        if dtype.is_complex or tensor.is_neg():
            self._on_complex()
        return dtype_name(dtype), tuple(shape), () if strides is _OPAQUE else strides, tensor.element_size()

    def measure_for(self, tensor: Any) -> Measure | None:
        return norm_for(tensor) if tensor.is_cpu and is_strided(tensor) and torch._C._has_storage(tensor) else None

    def to_numpy(self, tensor: Any) -> NDArray[Any] | None:
        if tensor.is_meta or is_wrapper(tensor):
            return None
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            return None  # A copy to the host would spoil the CUDA graph.
        if is_strided(tensor):
            if tensor._is_zerotensor():  # Forward-mode differentiation makes these, with no memory.
                return np.zeros(tensor.shape, NUMPY_DTYPES.get(tensor.dtype, np.float32))
            if not is_backed(tensor):
                return None
            if tensor.is_cpu and tensor.dtype in NUMPY_DTYPES and not (tensor.is_conj() or tensor.is_neg()):
                return array_over(tensor)
        try:
            with unobserved():
                plain = _elements(tensor).resolve_conj().resolve_neg().cpu()
                if plain.dtype not in NUMPY_DTYPES:
                    plain = plain.to(_wider_dtype(plain))
                return array_over(plain).copy()
        except RuntimeError:  # A packed dtype that cannot be converted.
            return None

    def flatten(self, tensor: Any) -> NDArray[Any] | None:
        if tensor.data_ptr() and tensor.dtype in NUMPY_DTYPES and not tensor.is_neg():
            return array_over(tensor)
        return self.to_numpy(tensor)

    def may_overlap(self, window: Any, other: Any) -> bool:
        return _OPAQUE in window[1] or _OPAQUE in other[1] or windows_may_overlap(window, other)

    def rebuild(self, buffer: Any, window: Window) -> Any:
        form: Any = window[1]
        shape, strides, dtype = form
        if (
            strides is _OPAQUE
            or buffer.device.type == "meta"
            or (not dtype.is_floating_point and dtype not in NUMPY_DTYPES)
        ):
            return None
        if _extent(window[0], shape, strides) * dtype.itemsize > buffer.nbytes():
            return None  # `set_` would grow a storage that the program has shrunk.
        with unobserved():
            return torch.empty(0, dtype=dtype, device=buffer.device).set_(buffer, window[0], shape, strides)

    def fingerprint(self, buffer: Any) -> int:
        if not isinstance(buffer, torch.UntypedStorage) or buffer.device.type == "meta" or not buffer.nbytes():
            return 0
        length = min(buffer.nbytes(), _FINGERPRINT_BYTES)
        ends = self._bytes_in(buffer, 0, length) + self._bytes_in(buffer, buffer.nbytes() - length, length)
        return xxhash.xxh3_64_intdigest(ends) if ends else 0

    def _bytes_in(self, buffer: Any, start: int, length: int) -> bytes:
        if buffer.device == _CPU:
            return ctypes.string_at(buffer.data_ptr() + start, length)
        array = self.to_numpy(self.rebuild(buffer, (start, ((length,), (1,), torch.uint8))))
        return b"" if array is None else array.tobytes()


def is_strided(tensor: Any) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def _extent(offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    if 0 in shape:
        return 0
    return offset + 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))


def is_backed(tensor: Any) -> bool:
    """Sharded training frees a parameter's storage and keeps the tensor."""
    if tensor._is_zerotensor() or torch._is_functional_tensor(tensor) or not torch._C._has_storage(tensor):
        return False
    offset = tensor.storage_offset()
    extent = offset + tensor.numel() if tensor.is_contiguous() else _extent(offset, tensor.size(), tensor.stride())
    return bool(not tensor.numel() or extent * tensor.element_size() <= tensor.untyped_storage().nbytes())


def _elements(tensor: Any) -> Any:
    """An ordinary tensor with the elements that this one stores."""
    if tensor.is_mkldnn:
        return tensor.to_dense()
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.is_sparse:
        return tensor._values()
    return tensor if is_strided(tensor) else tensor.values()


def _opaque_shape(tensor: Any) -> tuple[int, ...]:
    return (tensor.numel(),) if tensor.is_nested else tuple(tensor.size())  # A lazy parameter refuses `shape`.


def _wider_dtype(tensor: Any) -> Any:
    return torch.complex64 if tensor.is_complex() else torch.float32 if tensor.is_floating_point() else torch.int64
