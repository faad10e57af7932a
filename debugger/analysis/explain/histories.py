"""How large the parameters behind an op were after each of their updates."""

import math
from typing import NamedTuple

import numpy as np

from eagerdbg.analysis.bulk import groups
from eagerdbg.analysis.explain.sources import maker_of, source_of
from eagerdbg.families import MOVES
from eagerdbg.log.layout import NONFINITE, VIEW, Role
from eagerdbg.trace.columns import Column
from eagerdbg.trace.model import Execution, Spec, Tensor
from eagerdbg.trace.trace import Trace

_MAX_ANCESTORS = 3000
_NEAR_ANCESTORS = 16
_MAX_CHAINS = 6
_MANY_WRITES = 4
_KEEP_A_GRADIENT = ("add", "mul", "clip")  # Accumulating and clipping.
_MAX_UPDATES = 1500


class History(NamedTuple):
    """A parameter's norm after each step's update, with the norm before the first one in front."""

    name: str
    spec: Spec
    norms: Column
    writers: Column  # Execution indexes.


def histories_behind(trace: Trace, execution: Execution) -> list[History]:
    """Of the parameters that an optimizer updates in place or, failing those, of arrays that are rebound."""
    storages, updates = _sources(trace, execution)
    in_place = _in_place_histories(trace, storages, execution.index)
    return in_place or [history for update in updates[:_MAX_CHAINS] if (history := _chained_history(trace, update))]


def depends_on_parameters(trace: Trace, tensor: Tensor) -> bool:
    """Whether it is one, or its step made it from one."""
    parts = [tensor, *map(trace.tensor, tensor.sighting.parents if tensor.sighting else ())]
    producers = filter(None, map(trace.producer, parts))
    return bool(trace.name_of(tensor)) or any(any(_sources(trace, producer)) for producer in producers)


def depends_on_gradients(trace: Trace, update: Execution) -> bool:
    """As against an update that only mixes weights, such as a moving average."""
    queue = [update]
    for execution in queue:
        if execution.site.phase in ("backward", "optimizer") or len(queue) > _NEAR_ANCESTORS:
            return True
        operands = (each for each in map(trace.tensor, execution.inputs) if not _is_a_parameter(trace, each))
        queue += filter(None, map(trace.producer, operands))
    return False


def gradients_pile_up(trace: Trace, before: int) -> bool:
    """Whether the last gradient that was applied had been added to one that was applied before it."""
    marks = trace.tables["marks"]
    applied = marks["id"][(marks["role"] == Role.GRADIENT) & (marks["index"] <= before)]
    if not len(applied):
        return False
    gradient, earlier = trace.tensor(int(applied[-1])), set(applied[-_MAX_ANCESTORS:].tolist())
    while source := source_of(trace, gradient, lambda site: site.name in _KEEP_A_GRADIENT):
        if source.id in earlier and source.storage == gradient.storage:
            return bool(source.norm)
        gradient = source
    return False


def _is_a_parameter(trace: Trace, tensor: Tensor) -> bool:
    name = trace.name_of(tensor)
    return bool(name) and not name.endswith(".grad")


def _sources(trace: Trace, execution: Execution) -> tuple[set[int], list[Execution]]:
    """The storages of the parameters that fed the op, and the updates like `w = w - change` that did, nearest first."""
    storages, rows = trace.named_storages
    parameters = set(storages[trace.tables["marks"]["role"][rows] == Role.PARAMETER].tolist())
    reached: set[int] = set()
    updates = [execution] if _previous_update(trace, execution) else []
    queue, visited = list(execution.inputs), set(execution.inputs)
    for tensor in map(trace.tensor, queue):
        reached.add(tensor.storage)
        producer = trace.producer(tensor)
        if producer is None:
            continue
        if _previous_update(trace, producer) and (producer.step < execution.step or not parameters):
            updates.append(producer)
        elif len(queue) < _MAX_ANCESTORS and (producer.step == execution.step or producer.site.name in MOVES):
            queue += [each for each in producer.inputs if each not in visited]
            visited.update(producer.inputs)
    return reached & parameters, updates


def _in_place_histories(trace: Trace, storages: set[int], before: int) -> list[History]:
    tensors = trace.tensors
    rows = np.flatnonzero(np.isin(tensors["storage"], list(storages)))
    usable = (tensors["flags"][rows] & (VIEW | NONFINITE) == 0) & (tensors["producer"][rows] < before)
    rows = rows[usable & np.isfinite(tensors["norm"][rows])]
    updating = [site.id for site in trace.notes.sites if site.phase == "optimizer"]
    by_storage = groups(tensors["storage"][rows], rows)
    return [history for versions in by_storage if (history := _in_place_history(trace, versions, updating))]


def _in_place_history(trace: Trace, versions: Column, updating_sites: list[int]) -> History | None:
    """`versions` are the rows of the tensors that one parameter has been."""
    writers = trace.tensors["producer"][versions]
    ops = trace.ops["index"].searchsorted(writers)
    updates = np.flatnonzero((writers >= 0) & np.isin(trace.ops["site"][ops], updating_sites))
    if not len(updates):  # Something other than an optimizer may rewrite it step after step.
        updates = np.flatnonzero((writers >= 0) & (trace.ops["step"][ops] > 0))
        if len(np.unique(trace.ops["step"][ops[updates]])) < _MANY_WRITES:
            return None
    if len(versions) < 2:
        return None
    steps = trace.ops["step"][ops[updates]]
    last_of_each_step = updates[np.append(steps[1:] != steps[:-1], True)]
    chosen = np.concatenate([[max(updates[0] - 1, 0)], last_of_each_step])
    latest = trace.tensor(int(trace.tensors["id"][versions[-1]]))
    return History(trace.name_of(latest), latest.spec, np.abs(trace.tensors["norm"][versions[chosen]]), writers[chosen])


def _previous_update(trace: Trace, update: Execution) -> Execution | None:
    """The execution at the same site whose result this one adds to, perhaps after a decay."""
    if update.site.name not in ("add", "sub") or not update.inputs or update.site.phase == "backward":
        return None
    maker = maker_of(trace, trace.tensor(update.inputs[0]))
    if maker is not None and maker.site.name == "mul" and len(maker.inputs) == 1:
        maker = maker_of(trace, trace.tensor(maker.inputs[0]))
    return maker if maker is not None and maker.site is update.site and maker.index < update.index else None


def _chained_history(trace: Trace, last: Execution) -> History | None:
    """Of an array that no optimizer owns, as in a program that writes its own gradient descent."""
    updates = [last]
    while len(updates) < _MAX_UPDATES and (previous := _previous_update(trace, updates[-1])):
        updates.append(previous)
    first = updates[-1]
    versions = [(trace.tensor(first.inputs[0]), first.index)]
    versions += [(trace.tensor(update.outputs[0]), update.index) for update in reversed(updates) if update.outputs]
    finite = [(tensor, writer) for tensor, writer in versions if math.isfinite(tensor.norm)]
    if len(finite) < 2:
        return None
    tensors, writers = zip(*finite, strict=True)
    spec = tensors[-1].spec
    return History(f"this {spec} array", spec, np.abs([tensor.norm for tensor in tensors]), np.array(writers))
