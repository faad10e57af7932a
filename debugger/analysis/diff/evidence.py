"""What the summaries of two tensors say about whether they are equal."""

import math
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from eagerdbg.analysis.diff.flow import Flow
from eagerdbg.analysis.diff.keys import in_blocks, key_of
from eagerdbg.errors import EagerdbgError
from eagerdbg.log.layout import CHECKED, NONFINITE
from eagerdbg.trace.columns import Column

ROUNDING = 1e-5  # A relative error that another order of summation can cause.
# The norms of equal tensors may be this far apart when their squares were summed in different orders.
_SUMMATION_NOISE = 2e-5


class Match(IntEnum):
    SAME = 0  # To the bit.
    ALIKE = 1  # As far as the summaries show, or within the tolerance.
    UNSEEN = 2  # There is no summary to compare.
    DIFFERENT = 3
    ONLY_A = 4
    ONLY_B = 5


@dataclass(frozen=True)
class Tolerance:
    rtol: float = 0.0
    atol: float = 0.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not 0 <= value < math.inf:
                raise EagerdbgError(f"{name} is a finite number from 0 up, not {value}")

    def __bool__(self) -> bool:
        return bool(self.rtol or self.atol)

    def __str__(self) -> str:
        return " and ".join(f"{name} {value:g}" for name, value in vars(self).items() if value)


class Evidence:
    """Each method takes a column of A's tensors and one of B's."""

    def __init__(self, a: Flow, b: Flow, tolerance: Tolerance) -> None:
        self.a, self.b = a, b
        self.tolerance = tolerance
        self.exact = all(flow.trace.mode.profiles and flow.digest.any() for flow in (a, b))  # TensorFlow's have none.
        self._sums_alike = a.trace.mode is b.trace.mode and all(
            a.trace.notes.settings.get(name) == b.trace.notes.settings.get(name)
            for name in ("threads", "cpu capability", "machine", "numpy", "torch")
        )
        self._layouts = [flow.by_spec(lambda spec: key_of((spec.strides, spec.device)), np.uint64) for flow in (a, b)]

    def match(self, ours: Column, theirs: Column) -> Column:
        # NumPy widens narrow positions at every use, so it is done once here.
        return in_blocks(len(ours), np.uint8, lambda at: self._match(ours[at].astype(int), theirs[at].astype(int)))

    def _match(self, ours: Column, theirs: Column) -> Column:
        a, b = self.a, self.b
        size, our_digest, their_digest = a.size[ours], a.digest[ours], b.digest[theirs]
        digested = (our_digest > 0) & (their_digest > 0)
        lone = (size == 1) & ~digested  # Its norm is its value.
        same = digested & (our_digest == their_digest)
        same[lone] = a.norm[ours[lone]] == b.norm[theirs[lone]]
        same = (size == b.size[theirs]) & (same | (size == 0)) | a.blank[ours] & b.blank[theirs]
        match = np.where(same, np.uint8(Match.SAME), np.uint8(Match.DIFFERENT))
        rest = np.flatnonzero(~same if self.tolerance else ~same & ~digested)
        match[rest] = self._match_by_statistics(ours[rest], theirs[rest], digested[rest], lone[rest])
        return match

    def _match_by_statistics(self, ours: Column, theirs: Column, digested: Column, lone: Column) -> Column:
        a, b = self.a, self.b
        gap, scale = self._gap(ours, theirs)
        same_sum = lone | self._sums_alike & (self._layouts[0][ours] == self._layouts[1][theirs])
        rtol = np.maximum(self.tolerance.rtol, np.where(same_sum, 0, _SUMMATION_NOISE))
        with np.errstate(invalid="ignore"):
            apart = gap > self.tolerance.atol + rtol * scale
        apart |= self._of_other_kinds(ours, theirs)
        apart |= (a.size[ours] != b.size[theirs]) & (ours != a.missing) & (theirs != b.missing)
        if digested.any():  # Indexes and masks have no rounding noise, and a shuffle leaves their statistics alone.
            apart |= digested & ~a.floating[ours] & ~b.floating[theirs] & ~(gap > 0)
        return np.where(apart, Match.DIFFERENT, np.where(np.isnan(gap), Match.UNSEEN, Match.ALIKE))

    def error(self, ours: Column, theirs: Column) -> Column:
        """A lower bound on the largest difference between elements, relative to the elements' size."""
        gap, scale = self._gap(ours, theirs)
        with np.errstate(all="ignore"):
            return np.where(self._of_other_kinds(ours, theirs), math.inf, np.where(gap == 0, 0, gap / scale))

    def _of_other_kinds(self, ours: Column, theirs: Column) -> Column:
        flags, other = self.a.flags[ours], self.b.flags[theirs]
        return (flags & other & CHECKED > 0) & ((flags ^ other) & NONFINITE > 0)

    def _gap(self, ours: Column, theirs: Column) -> tuple[Column, Column]:
        """No statistic here can move further than the element that moved most."""
        gap = scale = np.full(len(ours), math.nan)
        with np.errstate(all="ignore"):
            for first, second in zip(self._statistics(self.a, ours), self._statistics(self.b, theirs), strict=True):
                gap = np.fmax(gap, abs(first - second))
                size = np.maximum(abs(first), abs(second))
                scale = np.fmax(scale, np.where(np.isfinite(size), size, math.nan))
        return gap, scale

    def _statistics(self, flow: Flow, tensors: Column) -> list[Column]:
        profiled = self.a.trace.mode.profiles and self.b.trace.mode.profiles
        root_mean_square = flow.norm[tensors] / np.sqrt(flow.size[tensors])
        return [root_mean_square, *(flow.profile(tensors).values() if profiled else ())]
