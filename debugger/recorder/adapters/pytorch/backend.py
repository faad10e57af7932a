"""Reads PyTorch tensors without leaving a mark on them.

`Tensor.numpy()` would make a storage non-resizable for good, so CPU memory is read through its address.
"""

import ctypes
import math
import sys
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from eagerdbg.recorder.adapters.arrays import quick_norm, vdot
from eagerdbg.recorder.values import Measure, Window

# All of memory as one buffer, so that NumPy can look at an address in one cheap call.
_BASE = 64
_MEMORY: Any = (ctypes.c_char * (sys.maxsize - _BASE)).from_address(_BASE)

_SHARED = "bool uint8 int8 int16 int32 int64 float16 float32 float64 complex64 complex128"
_NUMPY_DTYPES = {getattr(torch, name): np.dtype(name) for name in _SHARED.split()}
_LONE_ELEMENTS: dict[Any, Any] = {
    torch.float32: ctypes.c_float,
    torch.float64: ctypes.c_double,
    torch.int64: ctypes.c_int64,
    torch.bool: ctypes.c_bool,
}
_FINGERPRINT_BYTES = 4096
_PARALLEL_ELEMENTS = 1 << 18  # From here on, PyTorch's threads beat NumPy's one.
_OPENBLAS_THREADS_FROM = 10_000  # Elements of float64. Its threads would then spin against PyTorch's.
_HALF_WORD = np.uint32(16)
_KEPT_ADDRESSES = 32
_OPAQUE = "opaque"
_CPU = torch.device("cpu")
_DISPATCHES_TO_PYTHON = torch._C.DispatchKey.Python


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def is_wrapper(tensor: Any) -> bool:
    """Whether the tensor is a subclass that implements its own ops, and so may have no memory of its own."""
    return type(tensor) is not torch.Tensor and bool(torch._C._dispatch_keys(tensor).has(_DISPATCHES_TO_PYTHON))


class TorchBackend:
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
        if not (tensor.is_cpu and is_strided(tensor) and torch._C._has_storage(tensor)):
            return None
        if not tensor.numel():
            return (lambda tensor: 0.0) if tensor.is_floating_point() else None
        if tensor.numel() == 1:
            return _lone_element(_LONE_ELEMENTS[tensor.dtype]) if tensor.dtype in _LONE_ELEMENTS else None
        if not tensor.is_floating_point():
            return None
        many, is_dense = _PARALLEL_ELEMENTS if torch.get_num_threads() > 1 else math.inf, _is_dense(tensor)
        if tensor.dtype is torch.bfloat16 and is_dense and tensor.numel() < many:
            return _norm_of_bfloat16(tensor.numel())
        if tensor.dtype not in (torch.float32, torch.float64) or not is_dense:
            return _norm_by_copy if tensor.element_size() > 1 else None
        if tensor.numel() >= (many if tensor.dtype is torch.float32 else _OPENBLAS_THREADS_FROM):
            return _norm_by_torch
        return _norm_by_numpy(_NUMPY_DTYPES[tensor.dtype], tensor.numel())

    def to_numpy(self, tensor: Any) -> NDArray[Any] | None:
        if tensor.is_meta or is_wrapper(tensor):
            return None
        if is_strided(tensor):
            if not is_backed(tensor):
                return None
            if tensor.is_cpu and tensor.dtype in _NUMPY_DTYPES and not (tensor.is_conj() or tensor.is_neg()):
                return _window(tensor)
        try:
            with unobserved():
                plain = _elements(tensor).resolve_conj().resolve_neg().cpu()
                if plain.dtype not in _NUMPY_DTYPES:
                    plain = plain.to(_wider_dtype(plain))
                return _window(plain).copy()
        except RuntimeError:  # A packed dtype that cannot be converted.
            return None

    def rebuild(self, buffer: Any, window: Window) -> Any:
        form: Any = window[1]
        shape, strides, dtype = form
        if (
            strides is _OPAQUE
            or buffer.device.type == "meta"
            or (not dtype.is_floating_point and dtype not in _NUMPY_DTYPES)
        ):
            return None
        if _extent(window[0], shape, strides) * dtype.itemsize > buffer.nbytes():
            return None  # `set_` would grow a storage that the program has shrunk.
        with unobserved():
            return torch.empty(0, dtype=dtype, device=buffer.device).set_(buffer, window[0], shape, strides)

    def fingerprint(self, buffer: Any) -> int:
        if not isinstance(buffer, torch.UntypedStorage) or buffer.device != _CPU or not buffer.nbytes():
            return 0
        start, length = buffer.data_ptr(), min(buffer.nbytes(), _FINGERPRINT_BYTES)
        ends = ctypes.string_at(start, length) + ctypes.string_at(start + buffer.nbytes() - length, length)
        return xxhash.xxh3_64_intdigest(ends)


class unobserved:
    """Our own ops must reach neither a mode, a subclass nor autograd."""

    def __enter__(self) -> None:
        self._guards = (
            torch._C._DisableTorchDispatch(),
            torch._C.DisableTorchFunction(),
            torch._C._AutoDispatchBelowAutograd(),
        )
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *error: object) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(None, None, None)


def _lone_element(kind: Any) -> Measure:
    def value(tensor: Any) -> float:
        address = tensor.data_ptr()
        return float(kind.from_address(address).value) if address else math.nan

    return value


def _norm_by_numpy(dtype: np.dtype[Any], count: int) -> Measure:
    arrays: dict[int, NDArray[Any]] = {}  # By address, as the allocator uses the same ones again and again.

    def norm(tensor: Any) -> float:
        address = tensor.data_ptr()
        elements = arrays.get(address)
        if elements is None:
            if not address:
                return math.nan
            if len(arrays) >= _KEPT_ADDRESSES:
                arrays.clear()
            elements = arrays[address] = np.frombuffer(_MEMORY, dtype, count, address - _BASE)
        return math.sqrt(vdot(elements, elements))

    return norm


def _norm_of_bfloat16(count: int) -> Measure:
    """A bfloat16 is the upper half of a float32."""

    def norm(tensor: Any) -> float:
        address = tensor.data_ptr()
        if not address:
            return math.nan
        bits = np.frombuffer(_MEMORY, np.uint16, count, address - _BASE).astype(np.uint32)
        bits <<= _HALF_WORD
        return quick_norm(bits.view(np.float32))

    return norm


def _norm_by_torch(tensor: Any) -> float:
    with unobserved():
        flat = tensor.as_strided((tensor.numel(),), (1,))
        return math.sqrt(torch.dot(flat, flat).item())


def _norm_by_copy(tensor: Any) -> float:
    with unobserved():
        wide = tensor.to(torch.float64 if tensor.dtype is torch.float64 else torch.float32, copy=True)
        flat = wide.as_strided((wide.numel(),), (1,))
        return math.sqrt(torch.dot(flat, flat).item())


def _window(tensor: Any) -> NDArray[Any]:
    dtype = _NUMPY_DTYPES[tensor.dtype]
    if not tensor.numel():
        return np.empty(tensor.size(), dtype)
    strides = None if tensor.is_contiguous() else [stride * dtype.itemsize for stride in tensor.stride()]
    return np.ndarray(tensor.shape, dtype, _MEMORY, tensor.data_ptr() - _BASE, strides)


def is_strided(tensor: Any) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def _is_dense(tensor: Any) -> bool:
    """Whether its elements fill one stretch of memory, in whatever order."""
    expected = 1
    for stride, length in sorted(zip(tensor.stride(), tensor.size(), strict=True)):
        if length > 1 and stride != expected:
            return False
        expected *= length
    return True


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
