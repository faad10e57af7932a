"""Finds the NumPy array from which another framework's tensor took its NaNs or infinities."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from eagerdbg.log.layout import NONFINITE
from eagerdbg.recorder.adapters.numpy.backend import NumpyBackend
from eagerdbg.recorder.events import Value
from eagerdbg.recorder.summaries import summarise
from eagerdbg.recorder.tensors import Tensors

_SAMPLES = 3


def find_origins(tensors: Tensors, backend: NumpyBackend, elements: NDArray[Any]) -> list[Value]:
    """Libraries copy, batch and cast on the way, so go by content: the same kinds, and some of the same numbers."""
    kinds = summarise(elements)[0] & NONFINITE
    finite = elements[np.isfinite(elements)]
    samples = finite[:: max(len(finite) // _SAMPLES, 1)][:_SAMPLES]
    for array in backend.living_arrays():
        home = tensors.storage_of(array)
        tainted = [value for value in home.contents if value.flags & kinds] if home else []
        if tainted and (candidate := backend.to_numpy(array)) is not None and _holds(candidate, samples):
            return tainted
    return []


def _holds(array: NDArray[Any], samples: NDArray[Any]) -> bool:
    with np.errstate(all="ignore"):
        comparable = array if samples.dtype.kind == "c" else array.real
        comparable = comparable.astype(samples.dtype, copy=False)
        return not len(samples) or any((comparable == sample).any() for sample in samples)
