"""The thorough summary of an array, for when one cheap reduction is not enough."""

import math
import sys
from functools import lru_cache
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from eagerdbg.log.entries import Counts, Detail, Profile
from eagerdbg.log.layout import CHECKED, MASK, NAN, NEG_INF, POS_INF

Summary = tuple[int, float, Detail | None]  # flags, norm, detail
UNKNOWN: Summary = (0, math.nan, None)

vdot = getattr(np.vdot, "__wrapped__", np.vdot)  # Unlike `dot`, it does not warn of overflow.


def summarise(array: NDArray[Any], profile: bool = False, entering: bool = False) -> Summary:
    """A tensor that is `entering` the recording also gets a digest, and may be recognised as a mask."""
    if array.dtype.kind not in "biufc":
        return UNKNOWN
    if not array.size and not profile:
        return CHECKED, 0.0, Detail(digest=digest(array)) if entering else None
    with np.errstate(all="ignore"):
        numbers = _real_numbers(array)
        norm = euclidean_norm(numbers)
        counts = Counts() if math.isfinite(norm) else Counts(*_count(array))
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


def look_closer(elements: NDArray[Any], norm: float) -> Summary | None:
    """The summary of real numbers whose quick norm is not finite. In a run that has gone bad, that is nearly all."""
    if norm == math.inf and math.isfinite(norm := _norm_of_huge(elements)):
        return CHECKED, norm, None
    flags, detail = _health(_count(elements))
    return None if flags == CHECKED else (flags, norm, detail)


@lru_cache(maxsize=1024)
def _health(counts: tuple[int, int, int]) -> tuple[int, Detail]:
    named = Counts(*counts)
    return CHECKED | flags_of(named), Detail(named)


def flags_of(counts: Counts) -> int:
    return (NAN if counts.nan else 0) | (POS_INF if counts.pos_inf else 0) | (NEG_INF if counts.neg_inf else 0)


def digest(array: NDArray[Any]) -> int:
    """Of the elements in row-major order, so that it tells a transpose from the original."""
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def quick_norm(array: NDArray[Any]) -> float:
    """In one pass, so it overflows where the squares do."""
    flat = array.ravel("K")
    return math.sqrt(vdot(flat, flat))


def euclidean_norm(numbers: NDArray[Any]) -> float:
    """Finite unless an element is not: the squares may overflow where the numbers do not."""
    norm = quick_norm(numbers)
    return _norm_of_huge(numbers) if norm == math.inf else norm


def _norm_of_huge(numbers: NDArray[Any]) -> float:
    """Scaling by a power of two is exact, and this one leaves room for the squares of any finite numbers."""
    scale = 2.0 ** -(min(np.finfo(numbers.dtype).maxexp, sys.float_info.max_exp) * 2 // 3)
    with np.errstate(all="ignore"):
        scaled = quick_norm(numbers * scale)
    return scaled if scaled == math.inf else min(scaled / scale, sys.float_info.max)


def _real_numbers(array: NDArray[Any]) -> NDArray[Any]:
    flat = array.ravel("K")
    if flat.dtype.kind == "c":
        return flat.view(flat.real.dtype)
    if flat.dtype.kind == "f":
        return flat if flat.itemsize >= 4 else flat.astype(np.float32)
    return flat.astype(np.float64)


def _count(array: NDArray[Any]) -> tuple[int, int, int]:
    """The fields of `Counts`."""
    nan = int(np.count_nonzero(np.isnan(array)))
    if nan == array.size:
        return nan, 0, 0
    if array.dtype.kind == "c":
        return nan, int(np.count_nonzero(np.isinf(array) & ~np.isnan(array))), 0
    return nan, int(np.count_nonzero(array == math.inf)), int(np.count_nonzero(array == -math.inf))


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
