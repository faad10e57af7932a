"""Tells an overflow that runaway parameters led to from one that merely happened while they grew.

Weights that grow while the loss falls are learning. They have run away if they have become absurdly large, or if they
grew steeply and the loss got worse. The thresholds come from sweeps of models, losses and learning rates.
"""

import math
from typing import NamedTuple

import numpy as np

from eagerdbg.analysis.explain.batches import Surge
from eagerdbg.analysis.explain.histories import History, histories_behind
from eagerdbg.analysis.explain.scans import norms_of, row_from
from eagerdbg.families import EXPONENTIALS
from eagerdbg.log.layout import Role
from eagerdbg.trace.columns import Column
from eagerdbg.trace.model import Execution, Spec
from eagerdbg.trace.trace import Trace

_PATIENCE = 3  # Steps that are looked at together, as diverging weights and their loss oscillate.
_CANDIDATES = 6


class Runaway(NamedTuple):
    update: Execution  # The op that wrote the parameter in the step at which the growth began.
    name: str
    first_norm: float
    last_norm: float
    last_update: Execution
    loss_plunges: bool


class _Climb(NamedTuple):
    """The stretch of a history in which the parameter grew."""

    history: History
    onset: int  # The position of the last norm before it.
    growth: Column  # The greatest norm so far, from the onset on, as a multiple of that one.

    @property
    def total(self) -> float:
        return float(self.growth[-1])

    @property
    def typical(self) -> float:
        """The size of an element at the end."""
        return float(self.history.norms[-1]) / math.sqrt(max(self.history.spec.size, 1))

    @property
    def first_update(self) -> int:
        return int(self.history.writers[self.onset + 1])


def find_runaway(trace: Trace, overflow: Execution, surge: Surge | None) -> Runaway | None:
    most_grown = sorted(histories_behind(trace, overflow), key=lambda history: -_peaks(history)[-1])
    climbs = map(_climb, most_grown[:_CANDIDATES])
    runaways = [climb for climb in climbs if _is_runaway(trace, climb, overflow, surge)]
    if not runaways:
        return None
    climb = min(runaways, key=lambda climb: trace.execution(climb.first_update).step)
    name, _, norms, writers = climb.history
    update, last = trace.execution(climb.first_update), trace.execution(int(writers[-1]))
    plunges = _plunges(_setbacks(trace, climb, overflow))
    return Runaway(update, name, float(norms[climb.onset]), float(norms[-1]), last, plunges)


def _plunges(setbacks: Column) -> bool:
    """Whether the loss never doubled, and ends below its start by a hundred times its size."""
    return bool(len(setbacks) > _PATIENCE and setbacks.max() < 1 and setbacks[-_PATIENCE:].max() < -100)


def _is_runaway(trace: Trace, climb: _Climb, overflow: Execution, surge: Surge | None) -> bool:
    if climb.total < 2:
        return False
    setbacks, leaps = _setbacks(trace, climb, overflow), _leaps(climb.growth)
    if surge and surge.is_outlier:  # A bumpy loss is then no proof: the model has to be ruined before that batch.
        return bool(climb.total >= 1e6 or (climb.total > surge.ratio and (setbacks[-1:] >= 30).any()))
    if climb.total >= 1e6 or (leaps and (setbacks[-_PATIENCE:] >= 1).any()):
        return True
    if climb.typical >= 100 and (climb.growth[1:] >= 100 * climb.growth[:-1]).any():
        return True  # One update has wrecked the model. Its loss may not show it: that of a dead model is just chance.
    jump, last_growth = _jump(trace, overflow), climb.growth[-1] / climb.growth[-2]
    if surge and surge.is_usual and overflow.site.name in EXPONENTIALS and jump >= 3 and last_growth >= 1.2:
        return True  # One update has thrown the exponent out of range, before any loss could show it.
    if jump > 8 * last_growth**8:  # More than the last update can account for, even through many layers.
        return False
    if climb.total >= 1000 and climb.typical >= 100:
        return True
    # Steady growth reaches the short range of exp sooner or later, and the remedy for that is a bound.
    vast = climb.total >= 30 and climb.typical >= 10 and overflow.site.name not in EXPONENTIALS
    compounding = climb.total >= 3 and climb.typical >= 3 and _compounds(climb.growth)
    no_better = not len(setbacks) or (setbacks.max() >= 1 and setbacks[-_PATIENCE:].max() >= 0)
    return bool(no_better and (leaps or vast or compounding))


def _peaks(history: History) -> Column:
    """The greatest norm so far, as a multiple of the first."""
    norms = np.maximum(history.norms, _usual_norm(history.spec))
    peaks: Column = np.maximum.accumulate(norms) / norms[0]
    return peaks


def _climb(history: History) -> _Climb:
    peaks = _peaks(history)
    onset = _onset(np.log(peaks))
    return _Climb(history, onset, peaks[onset:] / peaks[onset])


def _usual_norm(spec: Spec) -> float:
    """Growth is counted from at least this, as many parameters start at 0. A wide matrix starts with small elements."""
    width = max(spec.shape[0], spec.size // max(spec.shape[0], 1), 1) if len(spec.shape) > 1 else 1
    return min(0.1, 1 / math.sqrt(3 * width)) * math.sqrt(max(spec.size, 1))


def _onset(logs: Column) -> int:
    """Back from the middle of the climb, for as long as each step's growth leads up to that of the next."""
    middle = max((logs[0] + logs[-1]) / 2, float(np.median(logs)))
    start = max(int(np.argmax(logs >= middle)), 1)
    rate = logs[start] - logs[start - 1]
    least_rate = min(0.02, rate / 4)
    while True:
        rates = {at: (logs[start] - logs[at]) / (start - at) for at in range(max(start - _PATIENCE, 0), start)}
        earlier = max((at for at, each in rates.items() if each > max(least_rate, rate / 20)), default=None)
        if earlier is None:
            return min(start, len(logs) - 2)
        start, rate = earlier, rates[earlier]


def _leaps(growth: Column) -> bool:
    """Whether the parameter doubles within a few steps, anywhere on the way."""
    span = min(_PATIENCE, len(growth) - 1)
    return bool((growth[span:] >= 2 * growth[:-span]).any())


def _compounds(growth: Column) -> bool:
    """Whether the growth gets faster, and keeps up its rate, where ordinary learning goes straight or slows."""
    third = max((len(growth) - 1) // 3, 1)
    faster = growth[-1] - growth[-1 - third] >= 2 * (growth[third] - growth[0])
    late_rate, mean_rate = math.log(growth[-1] / growth[-1 - third]) / third, math.log(growth[-1]) / (len(growth) - 1)
    return bool(faster and late_rate >= 0.7 * mean_rate)


def _jump(trace: Trace, overflow: Execution) -> float:
    """How many times larger the op's operands are than in the steps just before, or 0 if that is not known."""
    row = row_from(trace, overflow.index)
    alike = np.flatnonzero(trace.ops["site"][:row] == trace.ops["site"][row])
    earlier = alike[trace.ops["step"][alike] < overflow.step][-_PATIENCE:].tolist()
    before = max((_largest_operand(trace, trace.execution_at(each)) for each in earlier), default=0.0)
    return _largest_operand(trace, overflow) / before if before else 0.0


def _largest_operand(trace: Trace, execution: Execution) -> float:
    return max((abs(each.norm) for each in map(trace.tensor, execution.inputs) if math.isfinite(each.norm)), default=0)


def _setbacks(trace: Trace, climb: _Climb, overflow: Execution) -> Column:
    """How far each finite loss since the onset lies above those just before it: 1 is double, and below 0 is better."""
    marks = trace.tables["marks"]
    rows = np.flatnonzero((marks["role"] == Role.LOSS) & (marks["index"] <= overflow.index))
    losses = norms_of(trace, marks["id"][rows])
    early, known = marks["index"][rows] <= climb.first_update, np.isfinite(losses)
    before, after = losses[known & early][-_PATIENCE:], losses[known & ~early]
    if not before.any():
        return np.empty(0)
    setbacks: Column = (after - before.min()) / np.abs(before).max()
    return setbacks
