"""A resumed run may count its steps from 0 again. It starts with weights that the other has only reached later."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from eagerdbg.analysis.bulk import blocks
from eagerdbg.analysis.diff.flow import Flow
from eagerdbg.analysis.diff.keys import first_true
from eagerdbg.log.layout import VIEW
from eagerdbg.trace.columns import Column


class _Weights(NamedTuple):
    """The values of parameters and buffers, each with the first step to use it."""

    values: Column
    steps: Column


def step_offset(a: Flow, b: Flow, exact: bool) -> int:
    """B's step 0 is this step of A."""
    if not len(a) or not len(b):
        return 0
    ours, theirs = _weights(a, exact), _weights(b, exact)
    if not len(ours.values) or not len(theirs.values):
        return 0
    return _lead(ours, theirs) or -_lead(theirs, ours)


def evaluation_before(early: Flow, late: Flow, lead: int) -> int | None:
    """If `late` only evaluates a checkpoint, the node from which `early` evaluates it too: after the last update."""
    if lead <= 0 or late.in_phase("backward", "optimizer").any():
        return None
    in_step = early.step == int(late.step[0]) + lead - 1
    updates = np.flatnonzero(in_step & early.in_phase("optimizer"))
    return int(updates[-1]) + 1 if len(updates) and (in_step & early.in_model)[updates[-1] :].any() else None


def _weights(flow: Flow, exact: bool) -> _Weights:
    tensors, steps = (np.concatenate(parts) for parts in zip(*_weights_in_use(flow), strict=True))
    values = flow.content(exact)[tensors]
    telling = np.flatnonzero((values > 0) & (flow.size[tensors] > 1))
    values, first = np.unique(values[telling], return_index=True)
    tensors, steps = tensors[telling[first]], steps[telling[first]]
    # A run that keeps its count loads its weights in step 0, and goes on from a later one.
    start = flow.step[flow.in_model.argmax()]
    trained = flow.producer[tensors] > (first_true(flow.in_phase("backward")) or len(flow))
    return _Weights(values, np.maximum(steps, start + trained))


def _weights_in_use(flow: Flow) -> Iterator[tuple[Column, Column]]:
    """Tensors and steps, in order: what forward passes read, and what goes into a checkpoint or comes out of one."""
    forward, updates = flow.in_phase("forward"), flow.in_phase("optimizer") | flow.in_model
    copies, loads = flow.named({"cast", "copy"}), flow.named({"set"})
    for block in blocks(len(flow)):
        nodes = block.start + np.flatnonzero(forward[block])
        tensors, readers = flow.all_operands(nodes), np.repeat(nodes, flow.operand_count[nodes])
        is_weight = flow.is_state[tensors] & (flow.flags[tensors] & VIEW == 0)
        tensors, readers = tensors[is_weight], readers[is_weight]
        # An evaluation after an update belongs to that update's step, and reads the weights of the next. In the same
        # way, a second forward pass reads the next step's running statistics.
        made = flow.producer[tensors]
        steps = flow.step[readers] + ((flow.step[made] == flow.step[readers]) & updates[made])
        yield tensors, steps
        yield flow.first_result[readers[copies[readers]]], steps[copies[readers]]  # Saved in another dtype.
        loaded = nodes[loads[nodes]]  # These may never reach the model, as when their keys have another prefix.
        yield flow.first_result[loaded], flow.step[loaded]


def _lead(early: _Weights, late: _Weights) -> int:
    """By how many steps `early` had moved on when it held the weights with which `late` starts."""
    start = late.steps.min()
    shared = early.steps[np.isin(early.values, late.values[late.steps == start])]
    if not len(shared) or (reached := shared.max()) == early.steps.min():
        return 0
    # One norm may repeat by chance, but not a good part of all those that changed in a step.
    share = np.count_nonzero(shared == reached) / np.count_nonzero(early.steps == reached)
    return int(reached - start) if share >= 0.25 else 0
