"""Tells an overflow that runaway parameters led to from one that merely happened while they grew."""

import math
from typing import NamedTuple

import numpy as np

from eagerdbg.analysis.explain.scans import row_at
from eagerdbg.analysis.explain.scene import maker_of
from eagerdbg.families import EXPONENTIALS, MOVES
from eagerdbg.log.layout import NONFINITE, VIEW, Role
from eagerdbg.trace.columns import Column
from eagerdbg.trace.model import Execution, Tensor
from eagerdbg.trace.trace import Trace

LEAST_SIZE = 1.0  # Of a typical element. Smaller weights have not run away, however fast they grew.
USUAL_SIZE = 0.1  # Growth is counted from at least this, as many parameters start at 0.
PATIENCE = 3  # Steps of oscillation that do not end a stretch of growth.
_CANDIDATES = 6
_MAX_ANCESTORS = 3000
_MAX_UPDATES = 1500


class Runaway(NamedTuple):
    update: Execution  # The op that wrote the parameter in the step at which the growth began.
    name: str
    first_norm: float
    last_norm: float
    last_step: int


class _History(NamedTuple):
    """A parameter's norm after each step's update, with the norm before the first one in front."""

    name: str
    size: int
    norms: Column
    writers: Column  # Execution indexes.

    @property
    def typical(self) -> float:
        return float(self.norms[-1]) / math.sqrt(self.size)


def find_runaway(trace: Trace, overflow: Execution) -> Runaway | None:
    parameters, recurrent = _sources(trace, overflow)
    parameters.sort(key=_typical_size, reverse=True)
    histories = [_in_place_history(trace, tensor, overflow.index) for tensor in parameters[:_CANDIDATES]]
    if not any(histories):
        histories = [_chained_history(trace, update) for update in recurrent[:_CANDIDATES]]
    for history in sorted(filter(None, histories), key=lambda history: -history.typical):
        if (onset := _onset_of_runaway(trace, history, overflow)) is not None:
            update, last = (trace.execution(int(history.writers[at])) for at in (onset + 1, -1))
            return Runaway(update, history.name, float(history.norms[onset]), float(history.norms[-1]), last.step)
    return None


def _onset_of_runaway(trace: Trace, history: _History, overflow: Execution) -> int | None:
    """The position in the history of the last norm before the growth."""
    if history.typical < LEAST_SIZE:
        return None
    peaks = np.maximum.accumulate(np.maximum(history.norms, USUAL_SIZE * math.sqrt(history.size)))
    if peaks[-1] < 3 * peaks[0]:
        return None
    onset = _onset(peaks)
    growth = peaks[onset:] / peaks[onset]
    if growth[-1] < 3 or (growth[-1] < 1e6 and _is_sudden(trace, overflow, growth[-1] / growth[-2])):
        return None
    if growth[-1] >= 1000 and history.typical >= 100:
        return onset
    # Steady growth reaches the short range of exp sooner or later, and the remedy for that is a bound.
    vast = growth[-1] >= 30 and history.typical >= 10 and overflow.site.name not in EXPONENTIALS
    leap = growth[-1] >= 3 * growth[max(len(growth) - 1 - PATIENCE, 0)] and (onset > 0 or len(growth) <= PATIENCE + 1)
    rise = _rise_of_loss(trace, int(history.writers[onset + 1]), overflow.index)
    steep = vast or (history.typical >= 3 and _compounds(growth))
    return onset if (leap and rise >= 1) or (steep and rise >= 2) else None


def _onset(peaks: Column) -> int:
    """Back from the middle of the climb, for as long as each step's growth leads up to that of the next."""
    logs = np.log(peaks)
    start = int(np.argmax(logs >= (logs[-1] + max(logs[0], float(np.median(logs)) * 2 - logs[-1])) / 2)) or 1
    rate = logs[start] - logs[start - 1]
    least = min(0.02, rate / 4)
    while True:
        rates = {
            at: (logs[start] - logs[at]) / (start - at) for at in range(start - 1, max(start - PATIENCE, 0) - 1, -1)
        }
        earlier = next((at for at, each in rates.items() if each > max(least, rate / 20)), None)
        if earlier is None:
            return min(start, len(peaks) - 2)
        start, rate = earlier, rates[earlier]


def _compounds(growth: Column) -> bool:
    """Whether the growth gets faster, and keeps up its rate, where ordinary learning goes straight or slows."""
    third = max((len(growth) - 1) // 3, 1)
    faster = growth[-1] - growth[-1 - third] >= 2 * (growth[third] - growth[0])
    late_rate, mean_rate = math.log(growth[-1] / growth[-1 - third]) / third, math.log(growth[-1]) / (len(growth) - 1)
    return bool(faster and late_rate >= 0.7 * mean_rate)


def _is_sudden(trace: Trace, overflow: Execution, last_growth: float) -> bool:
    """Whether the op's operands are far larger than a step earlier, and the last update does not account for it."""
    row = row_at(trace, overflow.index)
    alike = np.flatnonzero(trace.ops["site"][:row] == trace.ops["site"][row])
    earlier = alike[trace.ops["step"][alike] < overflow.step][-PATIENCE:].tolist()
    before = max((_largest_operand(trace, trace.execution_at(each)) for each in earlier), default=0.0)
    return before > 0 and _largest_operand(trace, overflow) > 8 * before * last_growth**8


def _largest_operand(trace: Trace, execution: Execution) -> float:
    return max((abs(each.norm) for each in map(trace.tensor, execution.inputs) if math.isfinite(each.norm)), default=0)


def _rise_of_loss(trace: Trace, onset: int, end: int) -> float:
    """As a factor. Weights that grow while the loss falls are learning. Infinite where there is nothing to compare."""
    marks = trace.tables["marks"]
    losses = np.flatnonzero(marks["role"] == Role.LOSS)
    indexes = marks["index"][losses]
    before, after = losses[indexes <= onset][-PATIENCE:], losses[(indexes > onset) & (indexes <= end)][-PATIENCE:]
    sizes = [[abs(trace.tensor(each).norm) for each in marks["id"][rows].tolist()] for rows in (before, after)]
    return max(sizes[1]) / min(sizes[0]) if all(sizes) and min(sizes[0]) > 0 else math.inf


def _typical_size(tensor: Tensor) -> float:
    return abs(tensor.norm) / math.sqrt(tensor.spec.size) if tensor.spec.size and math.isfinite(tensor.norm) else 0.0


def _sources(trace: Trace, overflow: Execution) -> tuple[list[Tensor], list[Execution]]:
    """The parameters that fed the op, and the updates of the form `w = w - change` that did, nearest first."""
    storages, rows = trace.named_storages
    named = set(storages[trace.tables["marks"]["role"][rows] == Role.PARAMETER].tolist())
    parameters: dict[int, Tensor] = {}
    recurrent = [overflow] if _previous_update(trace, overflow) else []
    queue, visited = list(overflow.inputs), set(overflow.inputs)
    for number in queue:
        tensor = trace.tensor(number)
        if tensor.storage in named:
            parameters.setdefault(tensor.storage, tensor)
        producer = trace.producer(tensor)
        if producer is None:
            continue
        if _previous_update(trace, producer) and (producer.step < overflow.step or not named):
            recurrent.append(producer)
        elif len(queue) < _MAX_ANCESTORS and (producer.step == overflow.step or producer.site.name in MOVES):
            queue += [each for each in producer.inputs if each not in visited]
            visited.update(producer.inputs)
    return list(parameters.values()), recurrent


def _in_place_history(trace: Trace, parameter: Tensor, before: int) -> _History | None:
    tensors = trace.tensors
    rows = np.flatnonzero(tensors["storage"] == parameter.storage)
    usable = (tensors["flags"][rows] & (VIEW | NONFINITE) == 0) & (tensors["producer"][rows] < before)
    rows = rows[usable & np.isfinite(tensors["norm"][rows])]
    writers = tensors["producer"][rows]
    ops = trace.ops["index"].searchsorted(writers)
    updating = [site.id for site in trace.notes.sites if site.phase == "optimizer"]
    updates = np.flatnonzero((writers >= 0) & np.isin(trace.ops["site"][ops], updating))
    if not len(updates) or len(rows) < 2:
        return None
    steps = trace.ops["step"][ops[updates]]
    chosen = np.concatenate([[max(updates[0] - 1, 0)], updates[np.append(steps[1:] != steps[:-1], True)]])
    size = max(trace.catalog.spec(int(tensors["spec"][rows[-1]])).size, 1)
    return _History(trace.name_of(parameter), size, np.abs(tensors["norm"][rows[chosen]]), writers[chosen])


def _previous_update(trace: Trace, update: Execution) -> Execution | None:
    """The execution at the same site whose result this one adds to, perhaps after a decay."""
    if update.site.name not in ("add", "sub") or not update.inputs or update.site.phase == "backward":
        return None
    maker = maker_of(trace, trace.tensor(update.inputs[0]))
    if maker is not None and maker.site.name == "mul" and len(maker.inputs) == 1:
        maker = maker_of(trace, trace.tensor(maker.inputs[0]))
    return maker if maker is not None and maker.site is update.site and maker.index < update.index else None


def _chained_history(trace: Trace, last: Execution) -> _History | None:
    """Of an array that no optimizer owns, as in a program that writes its own gradient descent."""
    updates = [last]
    while len(updates) < _MAX_UPDATES and (previous := _previous_update(trace, updates[-1])):
        updates.append(previous)
    versions = [(trace.tensor(update.outputs[0]), update.index) for update in reversed(updates) if update.outputs]
    versions.insert(0, (trace.tensor(updates[-1].inputs[0]), updates[-1].index))
    finite = [(abs(tensor.norm), index) for tensor, index in versions if math.isfinite(tensor.norm)]
    if len(finite) < 2:
        return None
    spec = versions[-1][0].spec
    return _History(f"this {spec} array", max(spec.size, 1), *map(np.array, zip(*finite, strict=True)))
