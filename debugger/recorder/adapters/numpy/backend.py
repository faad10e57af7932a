"""Reads NumPy arrays and scalars."""

import ctypes
import sys
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from eagerdbg.recorder.adapters.arrays import Layout, layout_of
from eagerdbg.recorder.backend import Backend
from eagerdbg.recorder.summaries import quick_norm
from eagerdbg.recorder.values import Measure, Window

SCALARS = frozenset(np.dtype(code).type for code in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"])

_ndarray = np.ndarray
_pointer_at = ctypes.c_size_t.from_address
_DATA_FIELD = object.__basicsize__  # An array's address follows its object header. `.ctypes.data` is ten times slower.
_FIRST_SWEEP = 256
_FINGERPRINT_BYTES = 4096
_MAX_VIRTUAL_BYTES = 1 << 28  # Of a mapped file or a broadcast, which the program may never read in full.


def is_tensor(value: Any) -> bool:
    """By its type alone, since `isinstance` can run a proxy's code."""
    kind = type(value)
    if kind is _ndarray or issubclass(kind, _ndarray):
        return value.dtype.kind in "fbiuc"
    return issubclass(kind, np.generic) and kind in SCALARS


class _Memory(weakref.ref[Any]):
    """Lives as long as the array that owns some memory. The recorder holds this in place of the array."""

    __slots__ = ("__weakref__", "key", "nbytes")
    key: int
    nbytes: int
    __hash__, __eq__ = object.__hash__, object.__eq__  # A weak reference would ask the array.


class _Scalar:
    """NumPy's scalars allow no weak references, so they are held until nothing else does."""

    __slots__ = ("__weakref__", "nbytes", "value")

    def __init__(self, value: Any) -> None:
        self.value, self.nbytes = value, value.itemsize

    def __call__(self) -> Any:
        return self.value


class NumpyBackend(Backend):
    is_numpy = True

    def __init__(self) -> None:
        self._memories: dict[int, _Memory] = {}
        self._scalars: dict[int, _Scalar] = {}
        self._sweep_at = _FIRST_SWEEP
        self._on_death = self._forget  # Bound once, and not for each array.

    def locate(self, tensor: Any) -> tuple[Any, Window]:
        kind: Any = type(tensor)
        if kind is not _ndarray and kind in SCALARS:
            return self._scalars.get(id(tensor)) or self._hold(tensor), (0, kind)
        owner, offset = tensor, 0
        if tensor.base is not None:
            owner = _owner(tensor)
            offset = _address(tensor) - _address(owner)
        memory = self._memories.get(id(owner))
        if memory is None:
            memory = self._memories[id(owner)] = _Memory(owner, self._on_death)
            memory.key, memory.nbytes = id(owner), owner.nbytes
        return memory, (offset, (tensor.shape, tensor.strides, tensor.dtype, kind))

    def knows(self, tensor: Any) -> bool:
        return id(tensor) in self._scalars if type(tensor) in SCALARS else id(_owner(tensor)) in self._memories

    def living_arrays(self) -> Iterator[NDArray[Any]]:
        """Those that own memory, newest first."""
        return (array for memory in reversed(list(self._memories.values())) if (array := memory()) is not None)

    def release(self, array: Any) -> None:
        """Drop even our weak reference, for which `resize` would refuse the array."""
        self._memories.pop(id(array), None)

    def _forget(self, memory: Any) -> None:
        self._memories.pop(memory.key, None)

    def _hold(self, scalar: Any) -> _Scalar:
        if len(self._scalars) >= self._sweep_at:
            # Ours, and the argument of `getrefcount`.
            for key in [key for key, held in list(self._scalars.items()) if sys.getrefcount(held.value) <= 2]:
                self._scalars.pop(key, None)
            self._sweep_at = 2 * len(self._scalars) + _FIRST_SWEEP
        held = self._scalars[id(scalar)] = _Scalar(scalar)
        return held

    def place(self, buffer: Any) -> tuple[int, Hashable]:
        return buffer.nbytes, "cpu"

    def describe(self, tensor: Any) -> Layout:
        return layout_of(tensor)

    def measure_for(self, tensor: Any) -> Measure | None:
        if type(tensor) in SCALARS:
            return None if tensor.dtype.kind == "c" else float
        if type(tensor) is not _ndarray or tensor.dtype.char not in "fd" or _is_virtual(tensor):
            return None
        return _ndarray.item if tensor.size == 1 else quick_norm

    def to_numpy(self, tensor: Any) -> NDArray[Any] | None:
        if type(tensor) in SCALARS:
            return np.asarray(tensor)
        if tensor is None or _is_virtual(tensor):  # None stands for an operand that was not kept.
            return None
        array: NDArray[Any] = tensor if type(tensor) is _ndarray else _ndarray.view(tensor, _ndarray)
        mask = vars(tensor).get("_mask") if hasattr(type(tensor), "filled") else None
        return array if mask is None else np.where(mask, array.dtype.type(0), array)  # What is masked does not count.

    def rebuild(self, buffer: Any, window: Window) -> Any:
        owner, (offset, form) = buffer(), window
        if owner is None or not isinstance(form, tuple):  # A scalar is its own buffer.
            return owner
        shape, strides, dtype, kind = form
        if kind is not _ndarray or type(owner) is not _ndarray or not owner.flags.forc:
            return None
        return _ndarray(shape, dtype, owner.ravel("K"), offset, strides)

    def fingerprint(self, buffer: Any) -> int:
        owner = buffer()
        if type(owner) is not _ndarray or not owner.flags.forc:
            return 0
        data = owner.ravel("K").view(np.uint8)
        return xxhash.xxh3_64_intdigest(data[:_FINGERPRINT_BYTES].tobytes() + data[-_FINGERPRINT_BYTES:].tobytes())


def _owner(array: Any) -> Any:
    while issubclass(type(array.base), _ndarray):
        array = array.base
    return array


def _address(array: Any) -> int:
    return _pointer_at(id(array) + _DATA_FIELD).value


def _is_virtual(array: Any) -> bool:
    return bool(array.nbytes > _MAX_VIRTUAL_BYTES and (0 in array.strides or not _owner(array).flags.owndata))
