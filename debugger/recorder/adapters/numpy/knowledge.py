"""What the recorder knows of NumPy's arrays, and whether that still holds."""

import cmath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eagerdbg.log.layout import NONFINITE
from eagerdbg.recorder.adapters.numpy.backend import SCALARS, NumpyBackend
from eagerdbg.recorder.summaries import summarise
from eagerdbg.recorder.tensors import Tensors
from eagerdbg.recorder.values import Value

_MAX_PIECES = 64  # Non-finite ones that are remembered for one array.
_ROUNDING = 1e-6  # The share by which two ways to take one norm may differ.
_SAMPLES = 3


class Knowledge:
    def __init__(self, tensors: Tensors, backend: NumpyBackend) -> None:
        self._tensors = tensors
        self._backend = backend
        self.has_met, self.release = backend.knows, backend.release

    def is_worth_a_look(self, tensor: Any) -> bool:
        """A finite scalar that no op made, such as a loop's index, is just a number."""
        return type(tensor) not in SCALARS or self.has_met(tensor) or not cmath.isfinite(tensor)

    def is_current(self, tensor: Any) -> bool:
        home = self._tensors.storages.home_of(tensor)
        _, window = self._backend.locate(tensor)
        return home is not None and home.find(window) is not None

    def is_blank(self, array: Any) -> bool:
        home = self._tensors.storages.home_of(array)
        return home is not None and home.blank is not None

    def nonfinite_kinds(self, tensor: Any) -> int:
        elements = self._backend.to_numpy(tensor)
        if elements is None:
            return 0
        flags, _, _ = summarise(elements)
        return flags & NONFINITE

    def has_changed(self, array: Any, before: Value) -> bool:
        """A library does not say what it writes, so compare the summaries."""
        elements = self._backend.to_numpy(array) if type(array) is np.ndarray and array.dtype.kind == "f" else None
        if elements is None or not self._tensors.recorder.mode.checks_health or not self.is_current(array):
            return False
        flags, norm, detail = summarise(elements)
        if (flags | before.flags) & NONFINITE:
            return (detail and detail.counts) != (before.detail and before.detail.counts)
        return abs(norm - before.norm) > _ROUNDING * abs(norm)

    def add_piece(self, array: Any, piece: Value) -> None:
        """The elements written are not a window on the array, and the rest must not be looked at yet."""
        if (home := self._tensors.storages.home_of(array)) is not None:
            home.forget()
            allocation, *pieces = home.contents
            tainted = [old for old in pieces if old.flags & NONFINITE]
            home.contents = (allocation, *tainted[-_MAX_PIECES:], piece)
            home.blank = home.blank and self._backend.fingerprint(home())

    def find_origins(self, elements: NDArray[Any]) -> list[Value]:
        """The values from which another framework's tensor took its NaNs or infinities.

        Libraries copy, batch and cast on the way, so go by content: the same kinds, and some of the same numbers.
        """
        flags, _, _ = summarise(elements)
        finite = elements[np.isfinite(elements)]
        samples = finite[:: max(len(finite) // _SAMPLES, 1)][:_SAMPLES]
        for array in self._backend.living_arrays():
            home = self._tensors.storages.home_of(array)
            tainted = [value for value in home.contents if value.flags & flags & NONFINITE] if home else []
            if tainted and (candidate := self._backend.to_numpy(array)) is not None and _holds(candidate, samples):
                return tainted
        return []


def _holds(array: NDArray[Any], samples: NDArray[Any]) -> bool:
    with np.errstate(all="ignore"):
        comparable = array if samples.dtype.kind == "c" else array.real
        comparable = comparable.astype(samples.dtype, copy=False)
        return not len(samples) or any((comparable == sample).any() for sample in samples)
