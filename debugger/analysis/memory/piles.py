"""Finds tensors that pile up: from step to step, or from one call of the model to the next within a step."""

from typing import NamedTuple

import numpy as np

from eagerdbg.analysis.memory.buffers import Buffers, groups
from eagerdbg.analysis.memory.findings import Pile
from eagerdbg.log.layout import PHASES, Role
from eagerdbg.trace.columns import Column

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


def find_piles(buffers: Buffers, among: Column) -> list[Pile]:
    heaps = _heaps(buffers, among)
    piles = []
    for head, upstream in _graphs(buffers, heaps).items():
        oldest = int(heaps[head].members[0])
        if (len(upstream) >= _MIN_GRAPH or _is_loss(buffers, oldest)) and _may_hold_graph(buffers, oldest):
            piles.append(_pile(buffers, heaps[head], [heaps[each] for each in upstream], attached=True))
        else:
            piles += [_pile(buffers, heaps[each], [], attached=False) for each in (head, *upstream)]
    return sorted(piles, key=lambda pile: -pile.nbytes)


def _pile(buffers: Buffers, head: _Heap, upstream: list[_Heap], attached: bool) -> Pile:
    members = np.concatenate([head.members, *(each.members for each in upstream)])
    size = len(members), int(buffers.nbytes[members].sum())
    return Pile(buffers.describe(int(head.members[0])), *size, head.rounds, head.unit, attached, len(upstream))


def _heaps(buffers: Buffers, among: Column) -> dict[int, _Heap]:
    """By their maker."""
    trace = buffers.trace
    calls = buffers.rows_at(trace.tables["marks"]["index"][buffers.marked([Role.INPUT])[0]])
    rounds = np.union1d(buffers.step_starts, calls)
    born_in, last_in = (
        np.searchsorted(rounds, rows, "right") for rows in (buffers.born[among], buffers.end[among] - 1)
    )
    suspects = among[np.isin(buffers.maker[among], np.unique(buffers.maker[among[last_in - born_in >= 2]]))]
    suspects = suspects[np.argsort(buffers.born[suspects], kind="stable")]
    awaits_backward = np.zeros(len(buffers.first), bool)
    awaits_backward[suspects] = _awaits_backward(buffers, suspects)

    heaps = {}
    for made in groups(buffers.maker[suspects], suspects):
        members = _growing(buffers, made) if len(made) >= MIN_STEPS else made[:0]
        if (steps := _count_rounds(buffers.step_starts, buffers.born[members])) >= MIN_STEPS:
            heaps[int(buffers.maker[made[0]])] = _Heap(members, steps, "step")
        elif (count := _count_rounds(rounds, buffers.born[members])) >= MIN_CALLS and not awaits_backward[
            members
        ].any():
            heaps[int(buffers.maker[made[0]])] = _Heap(members, count, "call")
    return heaps


def _awaits_backward(buffers: Buffers, among: Column) -> Column:
    """A recurrent model keeps what each call made until its backward pass, and has to."""
    forward = buffers.trace.ops["forward"]
    is_differentiated = np.zeros(len(forward) + 1, bool)
    is_differentiated[buffers.rows_at(forward[forward >= 0])] = True
    is_saved = buffers.phases(buffers.last_use[among]) == PHASES.index("backward")
    return is_saved | (is_differentiated[buffers.born[among]] & buffers.is_made[among])  # type: ignore[no-any-return]


def _count_rounds(starts: Column, rows: Column) -> int:
    return int(np.count_nonzero(np.diff(np.searchsorted(starts, rows, "right"), prepend=-1)))


def _growing(buffers: Buffers, made: Column) -> Column:
    """Those that are alive when most are. None are, if the oldest then makes room for a new one, as in a queue."""
    born, ends = buffers.born[made], buffers.end[made]
    highest = int((np.arange(len(made)) - np.searchsorted(np.sort(ends), born, "right")).argmax())
    members = made[: highest + 1][ends[: highest + 1] > born[highest]]
    younger = members[buffers.born[members] > buffers.born[members[:1]].min(initial=born[highest])]
    if not len(younger):
        return members  # type: ignore[no-any-return]
    oldest, next_oldest = buffers.end[members[0]], buffers.end[younger[0]]
    return members[:0] if ((oldest <= born) & (born < next_oldest)).any() else members  # type: ignore[no-any-return]


def _graphs(buffers: Buffers, heaps: dict[int, _Heap]) -> dict[int, list[int]]:
    """Each heap that feeds no other, with those that feed it. Autograd holds just such ancestors of a tensor."""
    trace, ops = buffers.trace, buffers.trace.ops
    stretches = [np.unique(buffers.born[heap.members])[-2:] for heap in heaps.values()]  # A whole round of each.
    rows = _covered(stretches, len(trace))[::-1][:_MAX_WALK]
    head_of: dict[int, int] = {}  # By heap.
    feeds: dict[int, int] = {}  # By buffer: the heap that is computed from it.

    def owners(tensors: Column) -> list[int]:
        found = trace.tensor_rows(tensors)
        return buffers.owner[found[found >= 0]].tolist()  # type: ignore[no-any-return]

    for row in rows[np.isin(buffers.phases(rows), (PHASES.index("data"), PHASES.index("forward")))].tolist():
        first_output, first_input = int(ops["first_output"][row]), int(ops["first_input"][row])
        outputs = owners(np.arange(first_output, first_output + int(ops["outputs"][row])))
        head = next((feeds[each] for each in outputs if each in feeds), None)
        site = int(ops["site"][row])
        if head is None and site in heaps:
            head = head_of.get(site, site)
        if head is not None:
            inputs = owners(trace.tables["inputs"]["id"][first_input : first_input + int(ops["inputs"][row])])
            for each in (*outputs, *inputs):
                feeds.setdefault(each, head)
                if (maker := int(buffers.maker[each])) in heaps:
                    head_of.setdefault(maker, head)

    graphs: dict[int, list[int]] = {heap: [] for heap in heaps if head_of.get(heap, heap) == heap}
    for heap, head in head_of.items():
        if head != heap:
            graphs[head].append(heap)
    return graphs


def _covered(stretches: list[Column], count: int) -> Column:
    """The rows in any of the stretches, both ends included."""
    covered = np.zeros(count, bool)
    reached = 0
    for first, last in sorted(map(tuple, stretches)):
        covered[max(first, reached) : last + 1] = True
        reached = max(reached, last)
    return np.flatnonzero(covered)


def _is_loss(buffers: Buffers, buffer: int) -> bool:
    return buffer in buffers.marked([Role.LOSS])[1]


def _may_hold_graph(buffers: Buffers, buffer: int) -> bool:
    rows = np.flatnonzero(buffers.owner == buffer)
    first, *later = map(buffers.trace.catalog.site, buffers.sites(buffers.made_at[rows]).tolist())
    # Autograd too detaches a result in order to save it, but does so at once and from the same place.
    detached = any("detach" in x.op_type and x.phase != "backward" and x.stack is not first.stack for x in later)
    return first.op_type.startswith(_WITH_AUTOGRAD) and not detached
