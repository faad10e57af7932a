"""Finds the damage from which an explanation starts."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from eagerdbg import blame
from eagerdbg.analysis.explain.lineage import Lineage
from eagerdbg.blame import Blame
from eagerdbg.log.layout import NAN, NONFINITE, SKIPPED, Role
from eagerdbg.trace.columns import Column
from eagerdbg.trace.model import Mark
from eagerdbg.trace.trace import Trace

# A scaler that is finding its range halves the scale at each skip. It has failed when that cannot help:
LONG_STREAK = 8  # this many skips in a row, for a NaN that no scale would cure or at a scale of 1 or less;
ENDLESS_STREAK = 40  # this many in a row, whatever the reason;
COLLAPSED_SCALE = 2.0**-10  # or skips so frequent that the scale has sunk to this.


class Harm(NamedTuple):
    mark: Mark
    blame: Blame


class Stall(NamedTuple):
    """A loss scaler skips step after step."""

    harm: Harm
    first_step: int
    skips: int
    first_scale: float
    last_scale: float


class Harms:
    def __init__(self, trace: Trace, lineage: Lineage) -> None:
        self.trace = trace
        self.lineage = lineage
        self._marks = trace.tables["marks"]
        self.skipped_steps: set[int] = set(self._marks["step"][self._marks["role"] == Role.REJECTED].tolist())
        rows = trace.tensor_rows(self._marks["id"])
        self._nonfinite = rows >= 0
        self._nonfinite[rows >= 0] = trace.tensors["flags"][rows[rows >= 0]] & NONFINITE != 0

    def lasting(self) -> Harm | None:
        """The first harm to the model or its loss."""
        applied = ~np.isin(self._marks["step"], list(self.skipped_steps))
        roles = [Role.PARAMETER, Role.BUFFER, Role.LOSS, Role.FATAL]
        wanted = np.isin(self._marks["role"], roles) | (applied & (self._marks["role"] == Role.GRADIENT))
        return next(self._harms(wanted), None)

    def read_out(self) -> Harm | None:
        return next(self._harms(self._marks["role"] == Role.READ), None)

    def _harms(self, wanted: Column) -> Iterator[Harm]:
        for row in np.flatnonzero(wanted & self._nonfinite).tolist():
            mark = self.trace.mark_at(row)
            if harm := blame.harmful(mark.role, self.lineage.blames(mark.tensor), mark.step in self.skipped_steps):
                yield Harm(mark, harm)

    def stall(self) -> Stall | None:
        steps = self.trace.tables["steps"]
        scaled = np.flatnonzero(~np.isnan(steps["loss_scale"]))
        numbers, scales, skipped = (
            steps["step"][scaled],
            steps["loss_scale"][scaled],
            steps["flags"][scaled] & SKIPPED != 0,
        )
        edges = np.flatnonzero(np.diff(skipped, prepend=False, append=False))
        for start, end in zip(edges[::2].tolist(), edges[1::2].tolist(), strict=True):
            unscaled = np.flatnonzero(scales[start:end] <= 1)
            # The lower the scale, the surer that what overflows is not its doing.
            witness = start + int(unscaled[0]) if len(unscaled) else end - 1
            collapsed = scales[end - 1] <= COLLAPSED_SCALE
            if (end - start < LONG_STREAK and not collapsed) or (
                harm := self._rejection(int(numbers[witness]))
            ) is None:
                continue
            hopeless = self._needs_no_scale(harm) or (len(unscaled) > 0 and end == len(skipped))
            if collapsed or hopeless or end - start >= ENDLESS_STREAK:
                first = start if end - start >= LONG_STREAK else int(np.argmax(skipped))
                skips = int(skipped[first:end].sum())
                return Stall(harm, int(numbers[first]), skips, float(scales[first]), float(scales[end - 1]))
        return None

    def _rejection(self, step: int) -> Harm | None:
        rows = np.flatnonzero((self._marks["role"] == Role.REJECTED) & (self._marks["step"] == step) & self._nonfinite)
        harms = [
            Harm(mark, each)
            for mark in map(self.trace.mark_at, rows.tolist())
            for each in self.lineage.blames(mark.tensor).values()
        ]
        return min(harms, key=lambda harm: harm.blame.origin, default=None)

    def _needs_no_scale(self, harm: Harm) -> bool:
        producer = self.trace.producer(self.trace.tensor(harm.blame.origin))
        if producer is None or producer.site.phase != "backward":
            return True
        return harm.blame.kind == NAN and producer.site.name not in ("matmul", "addmm", "sum", "conv")
