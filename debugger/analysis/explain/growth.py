"""Tells an overflow that runaway parameters led to from one that merely happened while they grew."""

import math
from typing import NamedTuple

import numpy as np

from eagerdbg.log.layout import NONFINITE, VIEW, Role
from eagerdbg.trace.columns import Column
from eagerdbg.trace.model import Execution, Tensor
from eagerdbg.trace.trace import Trace

RUNAWAY_FACTOR = 10.0  # The least growth that counts,
RUNAWAY_SIZE = 3.0  # to elements of at least this typical size,
STEADY_RATE = 1.02  # never slower than this for each step,
PATIENCE = 3  # give or take this many steps of oscillation.
_MAX_ANCESTORS = 5000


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


def find_runaway(trace: Trace, overflow: Execution) -> Runaway | None:
    parameters, data = _sources(trace, overflow)
    candidates = [(history, _onset(history.norms)) for history in _histories(trace, parameters, overflow.index)]
    grown = [(history, onset) for history, onset in candidates if _has_run_away(history, onset)]
    if not grown:
        return None
    history, onset = max(grown, key=lambda pair: pair[0].norms[-1] / math.sqrt(pair[0].size))
    if max(map(_typical_size, data), default=0) > history.norms[-1] / math.sqrt(history.size) * RUNAWAY_FACTOR**2:
        return None  # The data is far larger than the weights have become.
    update, last = trace.execution(int(history.writers[onset + 1])), trace.execution(int(history.writers[-1]))
    return Runaway(update, history.name, float(history.norms[onset]), float(history.norms[-1]), last.step)


def _has_run_away(history: _History, onset: int) -> bool:
    first, last = history.norms[onset], history.norms[-1]
    return bool(
        onset < len(history.norms) - 1
        and last >= RUNAWAY_FACTOR * first
        and last >= RUNAWAY_SIZE * math.sqrt(history.size)
    )


def _onset(norms: Column) -> int:
    """Where the last stretch of compounding growth begins."""
    start = len(norms) - 1
    while True:
        earlier = range(start - 1, max(start - 1 - PATIENCE, -1), -1)
        found = next((at for at in earlier if norms[start] > norms[at] * STEADY_RATE ** (start - at)), None)
        if found is None:
            return start
        start = found


def _typical_size(tensor: Tensor) -> float:
    return abs(tensor.norm) / math.sqrt(tensor.spec.size) if tensor.spec.size and math.isfinite(tensor.norm) else 0.0


def _sources(trace: Trace, overflow: Execution) -> tuple[set[int], list[Tensor]]:
    """The name ids of the parameters that fed the op, and the other tensors that its step started from."""
    storages, rows = trace.named_storages
    marks = trace.tables["marks"]
    is_parameter = marks["role"][rows] == Role.PARAMETER
    names = dict(zip(storages[is_parameter].tolist(), marks["name"][rows[is_parameter]].tolist(), strict=True))
    parameters, data = set(), []
    queue, visited = list(overflow.inputs), set(overflow.inputs)
    for number in queue:
        tensor = trace.tensor(number)
        producer = trace.producer(tensor)
        if tensor.storage in names:
            parameters.add(names[tensor.storage])
        elif producer is None or not producer.inputs or producer.step < overflow.step:
            data += [tensor] if producer is None or producer.site.phase in ("data", "forward") else []
        elif len(queue) < _MAX_ANCESTORS:
            queue += [each for each in producer.inputs if each not in visited]
            visited.update(producer.inputs)
    return parameters, [tensor for tensor in data if tensor.spec.size > 1]


def _histories(trace: Trace, names: set[int], before: int) -> list[_History]:
    storages, mark_rows = trace.named_storages
    marks, tensors = trace.tables["marks"], trace.tensors
    wanted = np.isin(marks["name"][mark_rows], list(names)) & (marks["role"][mark_rows] == Role.PARAMETER)
    storages, storage_names = storages[wanted], marks["name"][mark_rows[wanted]]
    rows = np.flatnonzero(np.isin(tensors["storage"].view(np.int64), storages))
    usable = (tensors["flags"][rows] & (VIEW | NONFINITE) == 0) & (tensors["producer"][rows] < before)
    rows = rows[usable & ~np.isnan(tensors["norm"][rows])]
    row_names = storage_names[np.searchsorted(storages, tensors["storage"][rows].astype(np.int64))]
    updating = [site.id for site in trace.notes.sites if site.phase == "optimizer"]
    histories = [_history(trace, name, rows[row_names == name], updating) for name in sorted(names)]
    return [history for history in histories if history is not None]


def _history(trace: Trace, name: int, rows: Column, updating_sites: list[int]) -> _History | None:
    writers = trace.tensors["producer"][rows]
    ops = np.searchsorted(trace.ops["index"], writers)
    updates = np.flatnonzero((writers >= 0) & np.isin(trace.ops["site"][ops], updating_sites))
    if not len(updates):
        return None
    steps = trace.ops["step"][ops[updates]]
    chosen = np.concatenate([[max(updates[0] - 1, 0)], updates[np.append(steps[1:] != steps[:-1], True)]])
    size = trace.catalog.spec(int(trace.tensors["spec"][rows[-1]])).size
    return _History(
        trace.catalog.text(name), max(size, 1), np.abs(trace.tensors["norm"][rows[chosen]]), writers[chosen]
    )
