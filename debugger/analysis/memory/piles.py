"""Turns the heaps of tensors into findings: which belong together, and what holds them."""

import itertools
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from eagerdbg.analysis.bulk import Lookup, groups, rows_where
from eagerdbg.analysis.memory import autograd
from eagerdbg.analysis.memory.buffers import Buffers
from eagerdbg.analysis.memory.findings import Pile
from eagerdbg.analysis.memory.heaps import MIN_STEPS, Heap, Rounds, find_heaps
from eagerdbg.analysis.memory.lifetimes import reads
from eagerdbg.log.layout import Role
from eagerdbg.trace.columns import Column

_MIN_GRAPH = 3  # This many ops whose results pile up and feed another's are taken for its autograd graph.
_FOLLOWED = 16  # The largest heaps, from which the data flow is searched for a running total.

Family = list[Heap]  # A heap that feeds no other, and then those that feed it.


def find_piles(buffers: Buffers, device: str) -> list[Pile]:
    rounds = Rounds.of(buffers)
    heaps = find_heaps(buffers, device, rounds)
    piles = [*(_gathered(buffers, heaps) if heaps else ()), *_joined(buffers, device, rounds)]
    return sorted(piles, key=lambda pile: -pile.nbytes)


def _gathered(buffers: Buffers, heaps: Mapping[int, Heap]) -> Iterator[Pile]:
    """A heap that holds an autograd graph is one pile with the heaps that feed it. Any other is a pile by itself."""
    graphs = autograd.feeding_heaps(buffers, {maker: heap.members for maker, heap in heaps.items()})
    families = [[heaps[each] for each in (head, *graphs[head])] for head in graphs]
    families.sort(key=lambda family: -sum(buffers.nbytes(heap.members).sum() for heap in family))
    held, pile = _held_by_backward(buffers, families)
    if pile:
        yield pile
    yield from _held_by_program(buffers, [family for family in families if not any(family is each for each in held)])


def _held_by_backward(buffers: Buffers, families: list[Family]) -> tuple[list[Family], Pile | None]:
    """The families that `retain_graph=True` or `create_graph=True` keeps alive, and the one pile that they make."""
    if held := _those_with(buffers, families, autograd.is_revisited):
        carrier = autograd.carrier(buffers, held[0][0].members)
        return held, _pile(buffers, *itertools.chain(*held))._replace(holder="retained graph", holder_place=carrier)
    if gradients := _those_with(buffers, families, autograd.is_attached_gradient):
        held = _those_with(buffers, families, autograd.is_in_backward)
        oldest = buffers.describe(gradients[0][0].oldest)
        return held, _pile(buffers, *itertools.chain(*held))._replace(oldest=oldest, holder="gradient graph")
    return [], None


def _held_by_program(buffers: Buffers, families: list[Family]) -> Iterator[Pile]:
    """A family is one pile if its head still has its graph, and otherwise one for each heap."""
    detached, (_, losses) = autograd.Detached(buffers), buffers.marked(Role.LOSS)
    for position, family in enumerate(families):
        head, pile = family[0], _pile(buffers, *family)
        site = pile.oldest.place.site
        if autograd.has_autograd(site) and head.oldest not in detached:
            total = autograd.running_total(buffers, head.members, detached) if position < _FOLLOWED else None
            has_graph = site.differentiable and (pile.upstream > 0 or total is not None)
            if has_graph or pile.upstream >= _MIN_GRAPH or head.oldest in losses:
                yield pile._replace(holder="running total" if total else "graph", holder_place=total)
                continue
        yield from (_pile(buffers, heap)._replace(holder_place=detached.place(heap.oldest)) for heap in family)


def _those_with(buffers: Buffers, families: list[Family], test: Callable[[Buffers, int], bool]) -> list[Family]:
    """Those with a heap whose oldest buffer passes the test."""
    return [family for family in families if any(test(buffers, heap.oldest) for heap in family)]


def _pile(buffers: Buffers, head: Heap, *upstream: Heap) -> Pile:
    members = np.concatenate([each.members for each in (head, *upstream)])
    nbytes = int(buffers.nbytes(members).sum())
    pile = Pile(buffers.describe(head.oldest), len(members), nbytes, head.rounds, head.unit, len(upstream))
    return pile._replace(is_read_later=bool(buffers.last_use[head.oldest] > buffers.born(head.members[-1:]).item()))


def _joined(buffers: Buffers, device: str, rounds: Rounds) -> Iterator[Pile]:
    """`seen = cat([seen, new])` keeps a single buffer, which is larger each time."""
    trace = buffers.trace
    joins = Lookup({each: trace.catalog.site(each).name == "concat" for each in trace.catalog.site_messages}, False)
    rows = rows_where(len(trace), lambda block: joins[trace.ops["site"][block]] & (trace.ops["outputs"][block] > 0))
    made = buffers.owner[trace.tensor_rows(trace.ops["first_output"][rows])]
    made = made[buffers.bytes_on(device, made) > 0]
    for results in groups(buffers.maker(made), made):
        run = _longest_growth(buffers, results)
        trend = rounds.trend(trace, buffers.born(run)) if len(run) >= MIN_STEPS else None
        # Within a step, one that is put to use in between is the context of a generation, which has to grow.
        if trend and (trend[1] == "step" or not _is_read_before(buffers, *run[-2:].tolist())):
            yield Pile(buffers.describe(int(run[0])), 1, buffers.nbytes(run[-1:]).item(), *trend, 0, "concat")


def _longest_growth(buffers: Buffers, results: Column) -> Column:
    """Of those that are each larger than the one before, which was last used to make it. A window levels off."""
    follows = buffers.last_use[results[:-1]] == buffers.born(results[1:])
    grows = follows & (np.diff(buffers.nbytes(results)) > 0)
    edges = np.concatenate([[0], np.flatnonzero(~grows) + 1, [len(results)]])
    longest = int(np.diff(edges).argmax())
    first, end = edges[longest : longest + 2].tolist()
    return results[:0] if follows[end - 1 : end].any() else results[first:end]


def _is_read_before(buffers: Buffers, buffer: int, successor: int) -> bool:
    first, end = buffers.born(np.array([buffer, successor])).tolist()
    return any(
        ((buffers.owner[tensors] == buffer) & (readers < end)).any()
        for tensors, readers in reads(buffers.trace, first, end)
    )
