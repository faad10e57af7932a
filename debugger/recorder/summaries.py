"""The thorough summary of an array, for when one cheap reduction is not enough."""

import math
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from eagerdbg.log.entries import Counts, Detail, Profile
from eagerdbg.log.layout import CHECKED, MASK, NAN, NEG_INF, POS_INF

Summary = tuple[int, float, Detail | None]  # flags, norm, detail
UNKNOWN: Summary = (0, math.nan, None)


def summarise(array: NDArray[Any], profile: bool = False, entering: bool = False) -> Summary:
    """A tensor that is `entering` the recording also gets a digest, and may be recognised as a mask."""
    if array.dtype.kind not in "biufc":
        return UNKNOWN
    if not array.size and not profile:
        return CHECKED, 0.0, Detail(digest=digest(array)) if entering else None
    with np.errstate(all="ignore"):
        numbers = _real_numbers(array)
        norm = euclidean_norm(numbers)
        counts = Counts() if math.isfinite(norm) else _count(array)
        flags = CHECKED | flags_of(counts)
        if any(counts) and (profile or entering):
            numbers = numbers[np.isfinite(numbers)]
            flags |= MASK if entering and not counts.nan and not numbers.any() else 0
        if array.size == 1 and array.dtype.kind != "c":
            norm = float(array.item())
        if not (any(counts) or profile or entering):
            return flags, norm, None
        return (
            flags,
            norm,
            Detail(counts, _profile(numbers) if profile else None, digest(array) if profile or entering else None),
        )


def summarise_nans(array: NDArray[Any] | None) -> Summary | None:
    """A shorter way for an array whose norm is NaN. In a run that has gone bad, that is nearly all of them."""
    counts = Counts() if array is None else _count(array)
    return (CHECKED | flags_of(counts), math.nan, Detail(counts)) if counts.nan else None


def flags_of(counts: Counts) -> int:
    return (NAN if counts.nan else 0) | (POS_INF if counts.pos_inf else 0) | (NEG_INF if counts.neg_inf else 0)


def digest(array: NDArray[Any]) -> int:
    """Of the elements in row-major order, so that it tells a transpose from the original."""
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def euclidean_norm(numbers: NDArray[Any]) -> float:
    """Finite unless an element is not: the squares may overflow where the numbers do not."""
    squares = float(np.vdot(numbers, numbers))
    if squares != math.inf:
        return math.sqrt(squares)
    largest = max(float(numbers.max()), -float(numbers.min()))
    if largest == math.inf:
        return math.inf
    return min(largest * euclidean_norm(numbers / largest), float(np.finfo(np.float64).max))


def _real_numbers(array: NDArray[Any]) -> NDArray[Any]:
    flat = array.ravel("K")
    if flat.dtype.kind == "c":
        return flat.view(flat.real.dtype)
    if flat.dtype.kind == "f":
        return flat if flat.itemsize >= 4 else flat.astype(np.float32)
    return flat.astype(np.float64)


def _count(array: NDArray[Any]) -> Counts:
    nan = int(np.count_nonzero(np.isnan(array)))
    if nan == array.size:
        return Counts(nan)
    if array.dtype.kind == "c":
        return Counts(nan, int(np.count_nonzero(np.isinf(array) & ~np.isnan(array))))
    return Counts(nan, int(np.count_nonzero(array == math.inf)), int(np.count_nonzero(array == -math.inf)))


def _profile(finite: NDArray[Any]) -> Profile:
    if not finite.size:
        return Profile(0, 0, math.nan, math.nan, math.nan)
    low, high = float(np.minimum.reduce(finite)), float(np.maximum.reduce(finite))
    negative = int(np.count_nonzero(finite < 0)) if low < 0 else 0
    zero = int(np.count_nonzero(finite == 0)) if low <= 0 <= high else 0
    total = float(np.einsum("i->", finite))  # Vectorised, where `sum` is not.
    return Profile(
        negative, zero, low, high, total / finite.size if math.isfinite(total) else float((finite / finite.size).sum())
    )
