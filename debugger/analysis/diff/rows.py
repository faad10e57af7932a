"""The executions of two runs in one table, for showing them side by side."""

from dataclasses import dataclass

import numpy as np

from eagerdbg.analysis.diff.evidence import Match
from eagerdbg.analysis.diff.findings import Difference
from eagerdbg.analysis.diff.keys import take_or
from eagerdbg.trace.columns import Column


@dataclass(frozen=True)
class Rows:
    """Every execution of both runs, once. A's are in order; one that B runs elsewhere stands beside its partner."""

    a: Column  # Rows of `trace.ops`, or -1.
    b: Column
    match: Column
    error: Column
    divergence: int | None  # The position at which the runs part.

    def __len__(self) -> int:
        return len(self.a)


def side_by_side(difference: Difference) -> Rows:
    both = difference.comparison
    assert both is not None
    a, b = both.flows
    ours = np.flatnonzero(a.row >= 0)
    beside = take_or(b.row, both.partner[ours], -1)
    shown = np.zeros(len(b) + 1, bool)
    shown[both.partner[ours]] = True
    extra = np.flatnonzero((b.row >= 0) & ~shown[:-1])

    # B's own ops go just before the next op that both ran, and so after A's own.
    partner = np.append(both.alignment.b.partner, np.int64(len(a)))
    following = np.minimum.accumulate(np.where(partner >= 0, np.arange(len(partner)), len(b))[::-1])[::-1]
    order = np.argsort(np.concatenate([partner[following[extra]], ours]), kind="stable")

    def merged(of_extra: Column | float, of_ours: Column) -> Column:
        return np.concatenate([np.broadcast_to(of_extra, len(extra)), of_ours])[order]

    rows = merged(-1, a.row[ours]), merged(b.row[extra], beside)
    match = merged(Match.ONLY_B, np.where(beside < 0, Match.ONLY_A, both.match[ours])).astype(np.uint8)
    positions = [
        int(np.argmax(column == min(flow.trace.ops["index"].searchsorted(place.index), len(flow.trace) - 1)))
        for flow, column, place in zip(both.flows, rows, (difference.a, difference.b), strict=True)
        if place is not None
    ]
    return Rows(*rows, match, merged(np.nan, both.error[ours]), min(positions, default=None))
