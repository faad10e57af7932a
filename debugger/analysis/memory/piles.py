"""Finds tensors that pile up: from step to step, or from one call of the model to the next within a step."""

from typing import NamedTuple

import numpy as np

from eagerdbg.analysis.bulk import differentiated, groups
from eagerdbg.analysis.memory import autograd
from eagerdbg.analysis.memory.buffers import Buffers
from eagerdbg.analysis.memory.findings import Pile
from eagerdbg.analysis.memory.lifetimes import rows_at
from eagerdbg.log.layout import Role
from eagerdbg.trace.columns import Column

MIN_STEPS = 3  # A variable holds the last step's tensor while this step's is made, so two are no pile.
MIN_CALLS = 5
_MIN_GRAPH = 3  # This many ops whose results pile up and feed another's are taken for its autograd graph.
_FOLLOWED = 16  # The largest heaps, from which the data flow is searched for a running total.


class _Heap(NamedTuple):
    """What one site has made and is alive together, at the highest."""

    members: Column  # The oldest first.
    rounds: int
    unit: str

    @property
    def oldest(self) -> int:
        return int(self.members[0])


def find_piles(buffers: Buffers, device: str) -> list[Pile]:
    """A heap that holds an autograd graph is one pile with the heaps that feed it. Any other is a pile by itself."""
    heaps = _heaps(buffers, device)
    if not heaps:
        return []
    graphs = autograd.feeding_heaps(buffers, {maker: heap.members for maker, heap in heaps.items()})
    whole = {head: _pile(buffers, heaps[head], [heaps[each] for each in graphs[head]]) for head in graphs}
    detached, (_, losses) = autograd.detached_buffers(buffers), buffers.marked(Role.LOSS)
    piles = []
    for position, head in enumerate(sorted(graphs, key=lambda head: -whole[head].nbytes)):
        heap, pile = heaps[head], whole[head]
        may_hold = autograd.may_hold_graph(pile.oldest.place.site, heap.oldest, detached)
        total = autograd.running_total(buffers, heap.members, detached) if may_hold and position < _FOLLOWED else None
        has_graph = pile.oldest.place.site.differentiable and (pile.upstream > 0 or total is not None)
        if may_hold and (has_graph or pile.upstream >= _MIN_GRAPH or heap.oldest in losses):
            piles.append(pile._replace(attached=True, running_total=total))
        else:
            piles += [_pile(buffers, heaps[each], []) for each in (head, *graphs[head])]
    return sorted(piles, key=lambda pile: -pile.nbytes)


def _pile(buffers: Buffers, head: _Heap, upstream: list[_Heap]) -> Pile:
    members = np.concatenate([head.members, *(each.members for each in upstream)])
    nbytes = int(buffers.nbytes(members).sum())
    return Pile(buffers.describe(head.oldest), len(members), nbytes, head.rounds, head.unit, len(upstream))


def _heaps(buffers: Buffers, device: str) -> dict[int, _Heap]:
    """By their maker. A round begins with each step, and with each call of the model."""
    trace = buffers.trace
    calls, _ = buffers.marked(Role.INPUT)
    rounds = np.union1d(trace.step_starts, rows_at(trace, trace.tables["marks"]["index"][calls]))
    suspects = _suspects(buffers, device, rounds)
    heaps = {}
    for made in groups(buffers.maker(suspects), suspects):
        if len(made) >= MIN_STEPS:
            members, maker = _growing(buffers, made), buffers.maker(made[:1]).item()
            if (steps := _count_rounds(trace.step_starts, buffers.born(members))) >= MIN_STEPS:
                heaps[maker] = _Heap(members, steps, "step")
            elif (count := _count_rounds(rounds, buffers.born(members))) >= MIN_CALLS:
                heaps[maker] = _Heap(members, count, "call")
    awaited = _awaiting_backward(buffers, [heap.members for heap in heaps.values() if heap.unit == "call"])
    return {maker: heap for maker, heap in heaps.items() if maker not in awaited}


def _suspects(buffers: Buffers, device: str, rounds: Column) -> Column:
    """All the buffers of each maker that has one alive through a whole round."""
    round_of = np.repeat(np.arange(len(rounds), dtype=np.int32), np.diff(rounds, append=len(buffers.trace) + 1))

    def lasts(block: slice) -> Column:
        return round_of.take(buffers.end[block] - 1, mode="clip") - round_of[buffers.born(block)] >= 2

    makers = np.unique(buffers.maker(buffers.select(device, lasts)))
    return buffers.select(device, lambda block: np.isin(buffers.maker(block), makers)) if len(makers) else makers


def _awaiting_backward(buffers: Buffers, heaps: list[Column]) -> set[int]:
    """Their makers. A recurrent model keeps what each call made until its backward pass, and has to."""
    if not heaps:
        return set()
    members = np.concatenate(heaps)
    made = members[buffers.is_made(members)]
    awaited = made[differentiated(buffers.trace)[buffers.born(made)]]
    saved = members[buffers.in_phase(buffers.last_use[members], "backward")]
    return set(buffers.maker(np.append(awaited, saved)).tolist())


def _count_rounds(starts: Column, rows: Column) -> int:
    return int(np.count_nonzero(np.diff(np.searchsorted(starts, rows, "right"), prepend=-1)))


def _growing(buffers: Buffers, made: Column) -> Column:
    """Those that are alive when most are. None are, if the oldest then makes room for a new one, as in a queue."""
    made = made[np.argsort(buffers.born(made), kind="stable")]
    born, ends = buffers.born(made), buffers.end[made]
    highest = int((np.arange(len(made)) - np.searchsorted(np.sort(ends), born, "right")).argmax())
    alive = np.flatnonzero(ends[: highest + 1] > born[highest])
    younger = alive[born[alive] > born[alive[:1]].min(initial=born[highest])]
    is_queue = len(younger) > 0 and ((ends[alive[0]] <= born) & (born < ends[younger[0]])).any()
    return made[:0] if is_queue else made[alive]
