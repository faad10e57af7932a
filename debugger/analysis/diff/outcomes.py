"""What a run is for: its losses, its updates and what it reads out. A difference counts if it reaches one of them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from eagerdbg.analysis.bulk import blocks
from eagerdbg.analysis.diff.comparison import Comparison
from eagerdbg.analysis.diff.draws import is_draw
from eagerdbg.analysis.diff.evidence import ROUNDING, Match
from eagerdbg.analysis.diff.flow import Flow, own_code
from eagerdbg.analysis.diff.keys import first_true, key_of, last_of_each, look_up, mix, pair_up, sum_by_group, take_or
from eagerdbg.log.layout import VIEW, WRITTEN, Role
from eagerdbg.trace.columns import Column, find_rows

# Scores that differ count even when the choice made from them happens to be the same.
_READS = {"read", "argmax", "argmin", "multinomial", "topk"}
# So does a model's output when a checksum of it does: after a normalisation, any sum is next to 0.
_CHECKSUMS = {"sum", "mean", "norm", "std", "var", "max", "min"}


class Outcome(NamedTuple):
    """Tensors that should be equal, and are not."""

    ours: list[int]
    theirs: list[int]

    @classmethod
    def of_node(cls, both: Comparison, node: int) -> "Outcome":
        return cls(list(both.a.results(node)), list(both.b.results(both.partner[node])))


def _trains(both: Comparison) -> bool:
    return all(len(flow.marked(Role.LOSS, Role.GRADIENT)[0]) for flow in both.flows)


def first_in_training(both: Comparison) -> Outcome | None:
    """Under a tolerance only losses count: a weight that starts at 0 is all noise, in relative terms."""
    found = [*_marked(both, Role.LOSS)]
    if not both.tolerance:
        found += [*_marked(both, Role.GRADIENT), *_first_update(both)]
    return _earliest(both, found or [*_final_state(both)])


def first_read_out(both: Comparison, excused: Column) -> Outcome | None:
    """Leaving out the results of A's `excused` nodes."""
    ours, theirs = paired_marks(both, Role.READ)
    counts = ~excused[both.a.producer[ours]]
    marked = _first_unequal(both, ours[counts], theirs[counts])
    return _earliest(both, [*marked, *_first_read(both, excused), *_first_left_over(both, excused)])


def first_rival_read_out(both: Comparison, excused: Column) -> Outcome | None:
    """From lines of their own, the runs read out different functions of one tensor: two versions of a metric."""
    (ours, our_steps), (theirs, their_steps) = (_own_reads(both, flow) for flow in both.flows)
    ours, theirs = _by_key(ours, mix(our_steps), theirs, mix(their_steps))
    counts = ~excused[both.a.producer[ours]]
    for outcome in _first_unequal(both, ours[counts], theirs[counts]):
        our_sources = _shared_sources(both, both.a, outcome.ours)
        if np.isin(both.partner[our_sources], _shared_sources(both, both.b, outcome.theirs)).any():
            return outcome
    return None


def paired_marks(both: Comparison, role: Role) -> tuple[Column, Column]:
    """A's tensors and B's that had this role. They pair up by step and name, or by step and line."""
    return _by_key(*_mark_keys(both, both.a, role), *_mark_keys(both, both.b, role))


def paired_updates(both: Comparison) -> tuple[Column, Column]:
    """A's tensors and B's that their optimizers wrote to parameters."""
    a, ours = both.a, both.ours
    updates = a.is_state[ours] & (a.flags[ours] & WRITTEN > 0) & a.in_phase("optimizer")[a.producer[ours]]
    return ours[updates], both.theirs[updates]


def _by_key(ours: Column, our_keys: Column, theirs: Column, their_keys: Column) -> tuple[Column, Column]:
    """In A's order."""
    first, second = pair_up(our_keys, their_keys, evenly=True)
    order = np.argsort(first)
    return ours[first[order]], theirs[second[order]]


def _own_reads(both: Comparison, flow: Flow) -> tuple[Column, Column]:
    side = both.side(flow)
    reads = flow.named({"read"}) & flow.in_phase("forward") & (flow.operand_count > 0)
    items = flow.first_operands(reads & ~side.same_code)
    tensors = np.union1d(items, flow.marked(Role.READ)[0])
    tensors = tensors[~both.settled[flow][tensors] & side.compared[flow.producer[tensors]]]
    tensors = tensors[~side.same_code[flow.producer[tensors]]]
    return tensors, side.step[flow.producer[tensors]]


def _shared_sources(both: Comparison, flow: Flow, tensors: list[int]) -> Column:
    own = take_or(~both.side(flow).same_code, flow.producer, False)
    operands = flow.all_operands(both.ancestors(flow, tensors, own))
    return flow.producer[operands[~own[operands]]]


def _earliest(both: Comparison, outcomes: list[Outcome]) -> Outcome | None:
    return min(outcomes, key=lambda outcome: both.a.producer[outcome.ours].max(initial=0), default=None)


def _marked(both: Comparison, role: Role) -> Iterator[Outcome]:
    return _first_unequal(both, *paired_marks(both, role))


def _mark_keys(both: Comparison, flow: Flow, role: Role) -> tuple[Column, Column]:
    tensors, rows = flow.marked(role)
    if role is Role.READ:  # A loader draws a seed and reads it even when it has no use for one.
        wanted = ~flow.by_site(lambda site: site.phase == "data" and is_draw(site))[flow.producer[tensors]]
        wanted &= both.side(flow).compared[flow.nodes_at(flow.trace.tables["marks"]["index"][rows] - 1)] | _trains(both)
        tensors, rows = tensors[wanted], rows[wanted]
    marks, catalog = flow.trace.tables["marks"], flow.trace.catalog
    if role is Role.READ and _trains(both):
        names = look_up(marks["stack"][rows], lambda stack: key_of(own_code(catalog.stack(stack))), np.uint64)
    else:
        names = look_up(marks["name"][rows], lambda text: key_of(catalog.text(text)), np.uint64)
    return tensors, mix(both.steps_of_marks(flow, rows), names)


def _first_unequal(both: Comparison, ours: Column, theirs: Column) -> Iterator[Outcome]:
    if (at := first_true(both.evidence.match(ours, theirs) == Match.DIFFERENT)) is not None:
        yield Outcome([int(ours[at])], [int(theirs[at])])


def _results_of_first(both: Comparison, nodes: Column) -> Iterator[Outcome]:
    if (node := first_true(nodes)) is not None:
        yield Outcome.of_node(both, node)


def _first_update(both: Comparison) -> Iterator[Outcome]:
    ours, theirs = (flow.any_result(_is_update(flow)) for flow in both.flows)
    yield from _results_of_first(both, both.differs & (ours | theirs[both.partner]))


def _is_update(flow: Flow) -> Column:
    """By tensor: written to a parameter or a buffer that was already in use."""
    updates: Column = flow.is_state & (flow.flags & WRITTEN > 0)
    updates[flow.marked(Role.PARAMETER, Role.BUFFER)[0]] = False
    return updates


def _final_state(both: Comparison) -> Iterator[Outcome]:
    """The last values of parameters and buffers, which no later op compares. A run cut short has none."""
    if both.tolerance or any(not flow.trace.complete or flow.trace.notes.end.error for flow in both.flows):
        return
    ours, theirs = (_last_values(both, flow) for flow in both.flows)
    names = [name for name in ours if name in theirs]
    first, second = np.array([ours[name] for name in names], int), np.array([theirs[name] for name in names], int)
    news = ~both.settled[both.a][first] | ~both.settled[both.b][second]
    yield from _first_unequal(both, first[news], second[news])


def _last_values(both: Comparison, flow: Flow) -> dict[str, int]:
    compared = take_or(both.side(flow).compared, flow.producer, False)
    tensors = np.flatnonzero(flow.is_state & compared & (flow.flags & VIEW == 0))
    last = np.sort(tensors[last_of_each(flow.storage[tensors])])
    return {flow.name_of(tensor): tensor for tensor in last.tolist()}


def _comparable(both: Comparison) -> Column:
    """By node of A. Beside a training loop, different lines that read or leave a number are different logging."""
    comparable = both.alignment.a.same_code if _trains(both) else both.partner >= 0
    updates = both.a.in_phase("optimizer").any()  # Then gradients are no end in themselves.
    return comparable & both.a.in_phase(*(["forward"] if updates else ["forward", "backward"]))


def _first_read(both: Comparison, excused: Column) -> Iterator[Outcome]:
    a, b = both.flows
    checksums = a.by_site(lambda site: site.name in _CHECKSUMS and not site.stack.module)
    nodes = np.flatnonzero(_comparable(both) & (a.named(_READS) | checksums) & (a.operand_count > 0))
    nodes = nodes[b.operand_count[both.partner[nodes]] > 0]
    ours, theirs = a.first_operands(nodes), b.first_operands(both.partner[nodes])
    counts = ~checksums[nodes] | a.in_model[a.producer[ours]] & (a.size[ours] == b.size[theirs])
    counts &= ~excused[a.producer[ours]]
    yield from _first_unequal(both, ours[counts], theirs[counts])


def _first_left_over(both: Comparison, excused: Column) -> Iterator[Outcome]:
    """Results that no op takes may have been saved or returned."""
    a, b = both.flows
    ends = {a: _is_end(a) & ~excused, b: _is_end(b) & ~take_or(excused, both.alignment.b.partner, False)}
    left_over = _comparable(both) & (ends[a] | ends[b][both.partner])
    if both.tolerance:  # A gradient that is 0 by design, as that of a key's bias, is all noise.
        nodes = np.flatnonzero(left_over & a.in_phase("backward"))
        norms = np.fmax(abs(a.norm[a.first_result[nodes]]), abs(b.norm[b.first_result[both.partner[nodes]]]))
        left_over[nodes[norms < ROUNDING * np.fmax.reduce(norms, initial=0)]] = False
    yield from _results_of_first(both, both.differs & left_over)
    if not _trains(both):
        ours, theirs = (
            np.flatnonzero(ends[flow] & both.single(flow) & flow.any_result(~both.settled[flow])) for flow in both.flows
        )
        first, second = a.first_result[ours], b.first_result[theirs]
        yield from _first_unequal(both, *_by_key(first, mix(a.size[first]), second, mix(b.size[second])))


def _is_end(flow: Flow) -> Column:
    """By node: nothing takes its results, nor overwrites them. Weights that were drawn and never used are left out."""
    initialises = flow.by_site(is_draw) & flow.any_result(flow.flags & WRITTEN > 0)
    ends: Column = ~flow.any_result(flow.used) & ~initialises & (flow.row >= 0)
    # A model may reshape a tensor and go on with the original.
    views = np.flatnonzero(ends & flow.in_model & flow.named({"reshape"}) & (flow.operand_count > 0))
    originals = flow.first_operands(views)
    taken, times = np.unique(flow.operand_list[np.isin(flow.operand_list, originals)], return_counts=True)
    ends[views] = times[taken.searchsorted(originals)] == 1
    nodes = np.flatnonzero(ends)
    ends[nodes] = sum_by_group(_is_kept(flow, flow.all_results(nodes)), flow.result_count[nodes]) > 0
    return ends


def _is_kept(flow: Flow, tensors: Column) -> Column:
    """Whether no later op writes to the storage of each."""
    storages, group = np.unique(flow.storage[tensors], return_inverse=True)
    last_write = np.full(len(storages), -1)
    for block in blocks(flow.missing):
        found = find_rows(storages, flow.storage[block])
        writes = np.flatnonzero((found >= 0) & (flow.flags[block] & VIEW == 0))
        np.maximum.at(last_write, found[writes], block.start + writes)
    return tensors >= last_write[group]
