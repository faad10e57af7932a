"""Reads TensorFlow's eager tensors. A variable is represented by its handle, and read through it."""

import math
import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context, core
from tensorflow.python.framework.ops import EagerTensor

from eagerdbg.recorder.adapters.arrays import Layout
from eagerdbg.recorder.backend import Backend
from eagerdbg.recorder.summaries import quick_norm
from eagerdbg.recorder.values import Measure, Window

_RESOURCE = tf.resource.as_datatype_enum
_NOT_NUMBERS = {_RESOURCE, tf.string.as_datatype_enum, tf.variant.as_datatype_enum}
_UNREADABLE = core._NotOkStatusException, tf.errors.OpError


def holds_numbers(value: Any) -> bool:
    return type(value) is EagerTensor and value._datatype_enum() not in _NOT_NUMBERS


def is_variable(value: Any) -> bool:
    """Whether it is the handle of a variable that holds numbers."""
    is_handle = type(value) is EagerTensor and value._datatype_enum() == _RESOURCE
    return is_handle and _variable_dtype(value) not in _NOT_NUMBERS


def is_tensor(value: Any) -> bool:
    return holds_numbers(value) or is_variable(value)


def _variable_dtype(handle: Any) -> int:
    data = handle._handle_data
    return int(data.shape_and_type[0].dtype) if data and data.shape_and_type and not handle.is_packed else _RESOURCE


def _read(handles: list[Any], kinds: list[int]) -> Any:
    """The variables' values, read below the tape and the callbacks."""
    runtime, count = context.context()._handle, len(handles)
    attributes = "N", count, "dtypes", kinds
    return pywrap_tfe.TFE_Py_Execute(runtime, handles[0].device, "_ReadVariablesOp", handles, attributes, count)


class _Buffer:
    """Lives as long as any of the tensors that share some memory."""

    __slots__ = ("__weakref__", "first", "place")

    def __init__(self, tensor: Any, nbytes: int) -> None:
        self.first = weakref.ref(tensor)
        self.place = nbytes, tensor.device


class _Known(weakref.ref[Any]):
    """A weak reference to a tensor that has been met."""

    __slots__ = ("key", "kind", "location", "shape")
    key: int  # The tensor's id.
    shape: tuple[int, ...]
    kind: int  # TensorFlow's number for the dtype.
    location: tuple[_Buffer, Window]


class TensorflowBackend(Backend):
    def __init__(self) -> None:
        self._known: dict[int, _Known] = {}
        self._snapshots: dict[int, Any] = {}  # By the id of the handle.
        self._on_death = self._forget  # Bound once, and not for each tensor.

    def locate(self, tensor: Any) -> tuple[Any, Window]:
        return (self._known.get(id(tensor)) or self._meet(tensor)).location

    def knows(self, tensor: Any) -> bool:
        return id(tensor) in self._known

    def share(self, view: Any, base: Any) -> None:
        """TensorFlow does not say which tensors share memory, so the adapter does."""
        buffer, _ = self.locate(base)
        self._meet(view, buffer)

    def borrow(self, snapshot: Any) -> None:
        """What is read from a variable takes no memory, and yet keeps its value when the variable is written."""
        self._meet(snapshot, _Buffer(snapshot, 0))

    def _meet(self, tensor: Any, buffer: _Buffer | None = None) -> _Known:
        kind = tensor._datatype_enum()
        if kind == _RESOURCE:
            array = self.to_numpy(tensor)
            shape, kind = () if array is None else array.shape, _variable_dtype(tensor)
        else:
            shape = tensor._shape_tuple()
        known = self._known[id(tensor)] = _Known(tensor, self._on_death)
        known.key, known.shape, known.kind = id(tensor), shape, kind
        known.location = buffer or _Buffer(tensor, math.prod(shape) * _size_of(kind)), (0, (shape, kind))
        return known

    def _forget(self, known: Any) -> None:
        self._known.pop(known.key, None)

    def _facts(self, tensor: Any) -> _Known:
        return self._known.get(id(tensor)) or self._meet(tensor)

    def place(self, buffer: _Buffer) -> tuple[int, Hashable]:
        return buffer.place

    def describe(self, tensor: Any) -> Layout:
        known = self._facts(tensor)
        strides = tuple(math.prod(known.shape[axis + 1 :]) for axis in range(len(known.shape)))
        return tf.as_dtype(known.kind).name, tuple(known.shape), strides, _size_of(known.kind)

    def measure_for(self, tensor: Any) -> Measure | None:
        return self._norm if tf.as_dtype(self._facts(tensor).kind) in (tf.float32, tf.float64) else None

    def _norm(self, tensor: Any) -> float:
        array = self._elements(tensor)
        if array is None:
            return math.nan
        return float(array.item()) if array.size == 1 else quick_norm(array)

    def _elements(self, tensor: Any) -> Any:
        """As an array or a NumPy scalar. None for a variable that has no value yet, or on a device that has failed."""
        try:
            if tensor._datatype_enum() == _RESOURCE:
                snapshot = self._snapshots.get(id(tensor))
                tensor = _read([tensor], [_variable_dtype(tensor)])[0] if snapshot is None else snapshot
            return tensor._numpy_internal()
        except _UNREADABLE:
            return None

    @contextmanager
    def having_read(self, handles: list[Any]) -> Iterator[None]:
        """One op reads many variables in the time that it takes to read three singly."""
        if len(handles) > 1 and len({handle.device for handle in handles}) == 1:
            kinds = [self._facts(handle).kind for handle in handles]
            with suppress(*_UNREADABLE):
                self._snapshots = dict(zip(map(id, handles), _read(handles, kinds), strict=True))
        try:
            yield
        finally:
            self._snapshots = {}

    def to_numpy(self, tensor: Any) -> NDArray[Any] | None:
        if (elements := self._elements(tensor)) is None:
            return None
        array = np.asarray(elements)
        if array.dtype.isbuiltin == 1:  # One of NumPy's own.
            return array
        return array.astype(np.float32) if "float" in array.dtype.name else None  # bfloat16 and float8.

    def rebuild(self, buffer: Any, window: Window) -> Any:
        tensor = buffer.first()
        return tensor if tensor is not None and self.locate(tensor) == (buffer, window) else None

    def fingerprint(self, buffer: Any) -> int:
        return 0  # No op leaves memory unwritten.


@cache
def _size_of(kind: int) -> int:
    return tf.as_dtype(kind).size or 1
