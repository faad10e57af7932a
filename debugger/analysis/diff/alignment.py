"""Pairs the nodes of two runs.

Each round gives the nodes that are still single a key, and pairs those with equal keys. The keys go from the most
telling to the least. A round is one sort, so the time does not depend on how much was inserted or moved.
Most nodes find their partner in their own step, so the first rounds take a few steps at a time.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from eagerdbg.analysis.bulk import blocks
from eagerdbg.analysis.diff.flow import Flow, module_path, own_code
from eagerdbg.analysis.diff.keys import Computed, distinct, in_blocks, mix, pair_up, split_at, sum_by_group, take_or
from eagerdbg.analysis.diff.offsets import evaluation_before, step_offset
from eagerdbg.families import works_on_lists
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

    def single(self, nodes: Column | slice = slice(None)) -> Column:
        """Whether each is without a partner, in a step that both traces hold."""
        return (self.partner[nodes] < 0) & self.compared[nodes]


@dataclass(frozen=True, eq=False)
class Alignment:
    a: Side
    b: Side
    offset: int  # B's step 0 is this step of A.
    steps: Column  # That both hold, as A counts.


def align(a: Flow, b: Flow, exact: bool) -> Alignment:
    offset = step_offset(a, b, exact)
    evaluations = evaluation_before(a, b, offset), evaluation_before(b, a, -offset)
    offset += (evaluations[1] is not None) - (evaluations[0] is not None)
    steps = np.intersect1d(distinct(_sound_steps(a)), distinct(_sound_steps(b)).astype(np.int64) + offset)
    their_step = b.step.astype(np.int64) + offset if offset else b.step
    sides = _unpaired(a, a.step, steps, b), _unpaired(b, their_step, steps, a)
    for side, start in zip(sides, evaluations, strict=True):
        side.compared[: start or 0] = False
    ours, theirs = (_Terms(side, side.flow.content(exact)) for side in sides)
    for our_nodes, their_nodes in _by_steps(*sides):
        _pair_within_steps(_Keys(ours, our_nodes), _Keys(theirs, their_nodes))
    _pair_the_rest(*(_Keys(terms, np.flatnonzero(terms.side.single())) for terms in (ours, theirs)))
    return Alignment(*sides, offset, steps)


def _unpaired(flow: Flow, step: Column, common_steps: Column, other: Flow) -> Side:
    compared = in_blocks(len(flow), bool, lambda block: np.isin(step[block], common_steps))
    return Side(flow, step, compared, np.full(len(flow), -1, other.position_type), np.zeros(len(flow), bool))


def _by_steps(a: Side, b: Side) -> Iterator[tuple[Column, Column]]:
    """The nodes of both runs, in blocks of the same whole steps."""
    cuts = np.unique([side.step[block.start] for side in (a, b) for block in blocks(len(side.step))])
    return zip(split_at(a.step, cuts), split_at(b.step, cuts), strict=True)


def _sound_steps(flow: Flow) -> Column:
    """Those before the first op whose description was lost, and which would pass for another op."""
    if flow.trace.complete:
        return flow.step
    lost = flow.by_site(lambda site: site.op_type == "<unknown>")
    lost |= flow.any_result(flow.by_spec(lambda spec: spec.dtype == "unknown", bool)[:])
    return flow.step[flow.step < flow.step[lost].min()] if lost.any() else flow.step


class _Terms:
    """What can be said of the nodes and tensors of one run, in terms that mean the same in the other."""

    def __init__(self, side: Side, content: Computed) -> None:
        self.side, self.content = side, content
        flow = side.flow
        self.call = flow.site_keys(_whole_call)
        self.line = flow.site_keys(lambda site: (_op(site), own_code(site.stack)[-1:]))
        self.module = flow.site_keys(module_path)
        self.op = flow.site_keys(_op)
        self.visits_parameters = flow.in_phase("backward", "optimizer")
        self.name = flow.name_keys


class _Keys:
    """The keys of some nodes of one run. Those that take work are computed when a round first needs them."""

    sources: Column  # These three are set by `_describe_neighbours`.
    has_sources: Column
    after: Column

    def __init__(self, terms: _Terms, nodes: Column) -> None:
        self.terms, self.nodes = terms, nodes
        self.side, self.flow = terms.side, terms.side.flow
        self.step = self.side.step[nodes]
        self.call, self.line, self.module, self.op = (
            keys[nodes] for keys in (terms.call, terms.line, terms.module, terms.op)
        )
        self.visits_parameters = terms.visits_parameters[nodes]
        self.result_list, self.operand_list = self.flow.all_results(nodes), self.flow.all_operands(nodes)

    def over_results(self, keys: Column) -> Column:
        return sum_by_group(keys, self.flow.result_count[self.nodes])

    def over_operands(self, keys: Column) -> Column:
        return sum_by_group(keys, self.flow.operand_count[self.nodes])

    @cached_property
    def shapes(self) -> Column:
        return self.over_results(self.flow.shape_key[self.result_list])

    @cached_property
    def names(self) -> Column:
        name = self.terms.name
        return self.over_results(name[self.result_list]) + self.over_operands(name[self.operand_list])

    @cached_property
    def operands(self) -> Column:
        return self.over_operands(self.terms.content[self.operand_list])

    @cached_property
    def result_contents(self) -> Column:
        return np.asarray(self.terms.content[self.result_list])

    @cached_property
    def values(self) -> Column:
        return mix(self.operands, self.over_results(self.result_contents))

    @cached_property
    def has_operands(self) -> Column:
        return self.operands > 0

    @cached_property
    def has_values(self) -> Column:
        return self.over_results(self.result_contents > 0) > 0

    def mixed(self, fields: str, positions: Column) -> Column:
        return mix(*(getattr(self, name)[positions] for name in fields.split()))

    def single(self, only: str = "") -> Column:
        """Positions in `nodes`."""
        mask = self.side.single(self.nodes)
        return np.flatnonzero(mask & getattr(self, only) if only else mask)


def _op(site: Site) -> Hashable:
    """An op over a list of tensors is no counterpart of the same op over one of them."""
    return site.name, site.phase if site.phase in ("backward", "optimizer") else "", works_on_lists(site.op_type)


def _whole_call(site: Site) -> Hashable:
    innermost = tuple(frame.code for frame in site.own_stack.frames[-1:])
    return _op(site), site.derivative, module_path(site), own_code(site.stack), own_code(site.own_stack), innermost


def _unfinished(a: _Keys, b: _Keys) -> bool:
    return all(keys.side.single(keys.nodes).any() for keys in (a, b))


def _pair(a: _Keys, b: _Keys, fields: str, only: str = "", evenly: bool = True) -> int:
    """Pair the single nodes that agree in these fields of `_Keys`. `only` names a field that selects among them."""
    if not _unfinished(a, b):
        return 0
    ours, theirs = a.single(only), b.single(only)
    first, second = pair_up(a.mixed(fields, ours), b.mixed(fields, theirs), evenly)
    ours, theirs = ours[first], theirs[second]
    our_nodes, their_nodes = a.nodes[ours], b.nodes[theirs]
    a.side.partner[our_nodes], b.side.partner[their_nodes] = their_nodes, our_nodes
    a.side.same_code[our_nodes] = b.side.same_code[their_nodes] = a.line[ours] == b.line[theirs]
    return len(first)


def _pair_within_steps(a: _Keys, b: _Keys) -> None:
    pair = partial(_pair, a, b)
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


def _pair_the_rest(a: _Keys, b: _Keys) -> None:
    pair = partial(_pair, a, b)
    pair("op values", only="has_values")
    for _ in range(_FLOW_ROUNDS):
        if not _unfinished(a, b):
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
    numbers = np.where(a.side.partner >= 0, np.arange(len(a.flow)), -1), b.side.partner
    for keys, number in zip((a, b), numbers, strict=True):
        source = take_or(number, keys.flow.producer[keys.operand_list], -1)
        keys.sources = keys.over_operands(np.where(source >= 0, mix(source), np.uint64(0)))
        keys.has_sources = keys.sources > 0
        latest = np.maximum.accumulate(np.where(number >= 0, np.arange(len(number)), -1))
        keys.after = take_or(number, latest[keys.nodes], -1)
