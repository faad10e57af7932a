"""Pairs the nodes of two runs.

Each round gives the nodes that are still single a key, and pairs those with equal keys. The keys go from the most
telling to the least. A round is one sort, so the time does not depend on how much was inserted or moved.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from eagerdbg.analysis.diff.flow import Flow, own_code
from eagerdbg.analysis.diff.keys import mix, pair_up, take_or
from eagerdbg.families import works_on_lists
from eagerdbg.log.layout import VIEW
from eagerdbg.trace.columns import Column
from eagerdbg.trace.model import Site

_FLOW_ROUNDS = 4


@dataclass(eq=False)
class Side:
    """One run's half of an alignment. The columns are by node."""

    flow: Flow
    step: Column  # As A counts.
    compared: Column  # Whether both traces hold its step.
    partner: Column  # The other run's node, or -1.
    same_code: Column  # Whether its partner comes from the same text.


@dataclass(frozen=True, eq=False)
class Alignment:
    a: Side
    b: Side
    offset: int  # B's step 0 is this step of A.
    steps: Column  # That both hold, as A counts.


def align(a: Flow, b: Flow, exact: bool) -> Alignment:
    contents = {flow: flow.content(exact) for flow in (a, b)}
    offset = _step_offset(_weights_in_use(a, contents[a]), _weights_in_use(b, contents[b]))
    steps = np.intersect1d(_sound_steps(a), _sound_steps(b) + offset)
    sides = [
        Side(flow, step, np.isin(step, steps), np.full(len(flow), -1), np.zeros(len(flow), bool))
        for flow, step in ((a, a.step), (b, b.step + offset))
    ]
    ours, theirs = (_Keys(side, contents[side.flow]) for side in sides)
    _pair_in_rounds(ours, theirs)
    for keys, other in ((ours, theirs), (theirs, ours)):
        paired = np.flatnonzero(keys.side.partner >= 0)
        keys.side.same_code[paired] = keys.line[paired] == other.line[keys.side.partner[paired]]
    return Alignment(ours.side, theirs.side, offset, steps)


def _sound_steps(flow: Flow) -> Column:
    """Those before the first op whose description was lost, and which would pass for another op."""
    if flow.trace.complete:
        return flow.step
    lost = flow.by_site(lambda site: site.op_type == "<unknown>")
    lost |= flow.any_result(flow.by_spec(lambda spec: spec.dtype == "unknown", bool))
    return flow.step[flow.step < flow.step[lost].min()] if lost.any() else flow.step


class _Keys:
    """What can be said of each node of one run, in terms that mean the same in the other."""

    sources: Column  # These three are set by `_describe_neighbours`.
    has_sources: Column
    after: Column

    def __init__(self, side: Side, content: Column) -> None:
        self.side = side
        flow = side.flow
        self.step = side.step
        self.call = flow.site_keys(_whole_call)
        self.line = flow.site_keys(lambda site: (_op(site), own_code(site.stack)[-1:]))
        self.module = flow.site_keys(lambda site: site.stack.module)
        self.op = flow.site_keys(_op)
        self.shapes = flow.over_results(flow.shape_key)
        self.operands = flow.over_operands(content)
        self.values = mix(self.operands, flow.over_results(content))
        self.has_values = flow.any_result(content > 0)
        self.has_operands = self.operands > 0
        self.visits_parameters = flow.in_phase("backward", "optimizer")
        self.names = flow.over_results(flow.name_key) + flow.over_operands(flow.name_key)

    def mixed(self, fields: str, nodes: Column) -> Column:
        return mix(*(getattr(self, name)[nodes] for name in fields.split()))

    def single(self, only: str = "") -> Column:
        mask = (self.side.partner < 0) & self.side.compared
        return np.flatnonzero(mask & getattr(self, only) if only else mask)


def _op(site: Site) -> Hashable:
    """An op over a list of tensors is no counterpart of the same op over one of them."""
    return site.name, site.phase if site.phase in ("backward", "optimizer") else "", works_on_lists(site.op_type)


def _whole_call(site: Site) -> Hashable:
    innermost = tuple(frame.code for frame in site.own_stack.frames[-1:])
    return _op(site), site.derivative, site.stack.module, own_code(site.stack), own_code(site.own_stack), innermost


def _pair_in_rounds(a: _Keys, b: _Keys) -> None:
    def pair(fields: str, only: str = "", evenly: bool = True) -> int:
        """Pair the single nodes that agree in these fields of `_Keys`. `only` names a field that selects among them."""
        ours, theirs = a.single(only), b.single(only)
        first, second = pair_up(a.mixed(fields, ours), b.mixed(fields, theirs), evenly)
        a.side.partner[ours[first]], b.side.partner[theirs[second]] = theirs[second], ours[first]
        return len(first)

    def unfinished() -> bool:
        return bool(len(a.single()) and len(b.single()))

    # The order in which parameters are visited means nothing. The order of batches and of random draws does.
    pair("step call shapes names values", only="visits_parameters", evenly=False)
    pair("step call shapes names", only="visits_parameters")
    pair("step call shapes", only="visits_parameters")
    pair("step call")
    pair("step call values", only="has_values", evenly=False)
    pair("step module line values", only="has_values", evenly=False)
    pair("step module line")
    pair("step op values", only="has_values", evenly=False)
    pair("step op operands", only="has_operands")
    pair("op values", only="has_values")
    for _ in range(_FLOW_ROUNDS):
        if not unfinished():
            return
        _describe_neighbours(a, b)
        if not pair("step op sources", only="has_sources") + pair("step call after", evenly=False):
            break
    pair("step call shapes")
    pair("step module op shapes")
    _describe_neighbours(a, b)
    pair("step op shapes after")
    pair("step module op after")


def _describe_neighbours(a: _Keys, b: _Keys) -> None:
    """Name paired nodes by their number in A, and say which of them feed each node and which one ran last before it."""
    numbers = np.where(a.side.partner >= 0, np.arange(len(a.step)), -1), b.side.partner
    for keys, number in zip((a, b), numbers, strict=True):
        flow = keys.side.flow
        source = take_or(number, flow.producer, -1)
        keys.sources = flow.over_operands(np.where(source >= 0, mix(source), np.uint64(0)))
        keys.has_sources = keys.sources > 0
        latest = np.maximum.accumulate(np.where(number >= 0, np.arange(len(number)), -1))
        keys.after = take_or(number, latest, -1)


class _Weights(NamedTuple):
    """The values of parameters and buffers that forward passes read, each with the first step to do so."""

    values: Column
    steps: Column


def _step_offset(ours: _Weights, theirs: _Weights) -> int:
    """A resumed run may count from 0 again. It starts with weights that the other has only reached later."""
    if not len(ours.values) or not len(theirs.values):
        return 0
    return _lead(ours, theirs) or -_lead(theirs, ours)


def _weights_in_use(flow: Flow, content: Column) -> _Weights:
    nodes = np.flatnonzero(flow.in_phase("forward"))
    tensors = flow.all_operands(nodes)
    steps = np.repeat(flow.step[nodes], flow.operand_count[nodes])
    telling = (flow.is_state & (flow.flags & VIEW == 0) & (content > 0) & (flow.size > 1))[tensors]
    # An evaluation after an update belongs to that update's step, and reads the weights of the next.
    made = flow.producer[tensors]
    steps += (flow.step[made] == steps) & flow.in_phase("optimizer")[made]
    values, first = np.unique(content[tensors[telling]], return_index=True)
    return _Weights(values, steps[telling][first])


def _lead(early: _Weights, late: _Weights) -> int:
    """By how many steps `early` had moved on when it held the weights with which `late` starts."""
    start = late.steps.min()
    shared = early.steps[np.isin(early.values, late.values[late.steps == start])]
    if not len(shared) or (reached := shared.max()) == early.steps.min():
        return 0
    # One norm may repeat by chance, but not a good part of all those that changed in a step.
    share = np.count_nonzero(shared == reached) / np.count_nonzero(early.steps == reached)
    return int(reached - start) if share >= 0.25 else 0
