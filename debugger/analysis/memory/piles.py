"""Finds tensors that pile up: from step to step, or from one call of the model to the next within a step."""

from typing import NamedTuple

import numpy as np

from eagerdbg.analysis.bulk import are_differentiated, groups
from eagerdbg.analysis.memory.buffers import Buffers
from eagerdbg.analysis.memory.findings import Pile
from eagerdbg.analysis.memory.lifetimes import made_at, rows_at
from eagerdbg.log.layout import Role
from eagerdbg.trace.columns import Column, spans, take_rows

MIN_STEPS = 3  # A variable holds the last step's tensor while this step's is made, so two are no pile.
MIN_CALLS = 5
_MIN_GRAPH = 3  # This many ops whose results pile up and feed another's are taken for its autograd graph.
_WITH_AUTOGRAD = ("aten.", "engine.")  # A NumPy array or a TensorFlow tensor holds no graph.
_MAX_WALK = 200_000  # Ops.


class _Heap(NamedTuple):
    """What one site has made and is alive together, at the highest."""

    members: Column  # The oldest first.
    rounds: int
    unit: str

    @property
    def oldest(self) -> int:
        return int(self.members[0])


def find_piles(buffers: Buffers, device: str) -> list[Pile]:
    heaps = _heaps(buffers, device)
    if not heaps:
        return []
    _, losses = buffers.marked(Role.LOSS)
    graphs = _graphs(buffers, heaps)
    likely = [head for head, upstream in graphs.items() if len(upstream) >= _MIN_GRAPH or heaps[head].oldest in losses]
    attached = _still_attached(buffers, np.array([heaps[head].oldest for head in likely], np.int64))
    piles = []
    for head, upstream in graphs.items():
        if heaps[head].oldest in attached:
            piles.append(_pile(buffers, heaps[head], [heaps[each] for each in upstream], attached=True))
        else:
            piles += [_pile(buffers, heaps[each], [], attached=False) for each in (head, *upstream)]
    return sorted(piles, key=lambda pile: -pile.nbytes)


def _pile(buffers: Buffers, head: _Heap, upstream: list[_Heap], attached: bool) -> Pile:
    members = np.concatenate([head.members, *(each.members for each in upstream)])
    nbytes = int(buffers.nbytes(members).sum())
    return Pile(buffers.describe(head.oldest), len(members), nbytes, head.rounds, head.unit, attached, len(upstream))


def _heaps(buffers: Buffers, device: str) -> dict[int, _Heap]:
    """By their maker. A round begins with each step, and with each call of the model."""
    trace = buffers.trace
    calls, _ = buffers.marked(Role.INPUT)
    rounds = np.union1d(buffers.step_starts, rows_at(trace, trace.tables["marks"]["index"][calls]))
    suspects = _suspects(buffers, device, rounds)
    heaps = {}
    for made in groups(buffers.maker(suspects), suspects):
        if len(made) >= MIN_STEPS:
            members, maker = _growing(buffers, made), buffers.maker(made[:1]).item()
            if (steps := _count_rounds(buffers.step_starts, buffers.born(members))) >= MIN_STEPS:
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
    differentiated = made[are_differentiated(buffers.trace, buffers.born(made))]
    saved = members[buffers.in_phase(buffers.last_use[members], "backward")]
    return set(buffers.maker(np.append(differentiated, saved)).tolist())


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


def _graphs(buffers: Buffers, heaps: dict[int, _Heap]) -> dict[int, list[int]]:
    """Each heap that feeds no other, with those that feed it. Autograd holds just such ancestors of a tensor."""
    rows = _last_rounds(buffers, heaps)[::-1][:_MAX_WALK]
    ops = take_rows(buffers.trace.ops, rows[buffers.in_phase(rows, "data", "forward")])
    results = _buffers_by_op(buffers, spans(ops["first_output"], ops["outputs"]), ops["outputs"])
    operands = _buffers_by_op(buffers, buffers.trace.operands_of(ops), ops["inputs"])
    head_of: dict[int, int] = {}  # By heap.
    feeds: dict[int, int] = {}  # By buffer: the heap that is computed from it.
    for site, outputs, inputs in zip(ops["site"].tolist(), results, operands, strict=True):
        head = next((feeds[buffer] for buffer in outputs if buffer in feeds), None)
        if head is None and site in heaps:
            head = head_of.get(site, site)
        if head is not None:
            for buffer, maker in (outputs | inputs).items():
                feeds.setdefault(buffer, head)
                if maker in heaps:
                    head_of.setdefault(maker, head)

    graphs: dict[int, list[int]] = {heap: [] for heap in heaps if head_of.get(heap, heap) == heap}
    for heap, head in head_of.items():
        if head != heap:
            graphs[head].append(heap)
    return graphs


def _buffers_by_op(buffers: Buffers, ids: Column, counts: Column) -> list[dict[int, int]]:
    """For each op, the buffers of its `counts` tensors among `ids`, with their makers."""
    by_op: list[dict[int, int]] = [{} for _ in counts]
    tensors = buffers.trace.tensor_rows(ids)
    owners, ops = buffers.owner[tensors[tensors >= 0]], np.repeat(np.arange(len(counts)), counts)[tensors >= 0]
    for op, buffer, maker in zip(ops.tolist(), owners.tolist(), buffers.maker(owners).tolist(), strict=True):
        by_op[op][buffer] = maker
    return by_op


def _last_rounds(buffers: Buffers, heaps: dict[int, _Heap]) -> Column:
    """The rows that lie between the last two births of any heap, both included."""
    pieces, reached = [], 0
    for first, last in sorted(np.unique(buffers.born(heap.members))[-2:].tolist() for heap in heaps.values()):
        pieces.append(np.arange(max(first, reached), min(last + 1, len(buffers.trace))))
        reached = max(reached, last + 1)
    return np.concatenate(pieces)


def _still_attached(buffers: Buffers, among: Column) -> set[int]:
    """Those that come from a framework with autograd, and that the program did not detach."""
    trace, attached = buffers.trace, set()
    tensors = buffers.tensors_in(among)
    for rows in groups(buffers.owner[tensors], tensors):
        first, *later = map(trace.catalog.site, buffers.sites(made_at(trace, rows)).tolist())
        # Autograd too detaches a result in order to save it, but does so at once and from the same place.
        detaches = [site for site in later if "detach" in site.op_type and site.phase != "backward"]
        if first.op_type.startswith(_WITH_AUTOGRAD) and all(site.stack is first.stack for site in detaches):
            attached.add(int(buffers.owner[rows[0]]))
    return attached
