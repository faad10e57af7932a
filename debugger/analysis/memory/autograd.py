"""Evidence that a pile holds an autograd graph. A trace has the data flow and the frees, but not the graph itself."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from eagerdbg.analysis.bulk import Lookup, rows_where
from eagerdbg.analysis.memory.buffers import Buffers
from eagerdbg.analysis.places import Place
from eagerdbg.trace.columns import Column, find_row, spans, take_rows
from eagerdbg.trace.model import Site
from eagerdbg.trace.trace import Trace

_WITH_AUTOGRAD = ("aten.", "engine.")  # A NumPy array or a TensorFlow tensor holds no graph.
_MAX_WALK = 200_000  # Ops.


class _Op(NamedTuple):
    """Its tensors are given as their buffers, each with its maker."""

    row: int
    site: int
    operands: dict[int, int]
    results: dict[int, int]


def feeding_heaps(buffers: Buffers, heaps: Mapping[int, Column]) -> dict[int, list[int]]:
    """Each heap that feeds no other, with those that feed it. Autograd holds just such ancestors of a tensor.

    A heap is the buffers of one maker that are alive together, and goes by that maker.
    """
    head_of: dict[int, int] = {}  # By heap.
    feeds: dict[int, int] = {}  # By buffer: the heap that is computed from it.
    for op in _forward_ops(buffers, _last_rounds(buffers, heaps)[::-1]):
        head = next((feeds[buffer] for buffer in op.results if buffer in feeds), None)
        if head is None and op.site in heaps:
            head = head_of.get(op.site, op.site)
        if head is not None:
            for buffer, maker in (op.results | op.operands).items():
                feeds.setdefault(buffer, head)
                if maker in heaps:
                    head_of.setdefault(maker, head)

    graphs: dict[int, list[int]] = {heap: [] for heap in heaps if head_of.get(heap, heap) == heap}
    for heap, head in head_of.items():
        if head != heap:
            graphs[head].append(heap)
    return graphs


def detaching_rows(trace: Trace) -> Column:
    """What the program computes from a detached tensor has the tensor itself as its operand, so these are dead ends."""
    sites = trace.notes.sites
    detaches = Lookup({site.id: "detach" in site.op_type and site.phase != "backward" for site in sites}, False)
    return rows_where(len(trace), lambda block: detaches[trace.ops["site"][block]] & (trace.ops["outputs"][block] > 0))


class Detached:
    """The buffers that the program detached."""

    def __init__(self, buffers: Buffers) -> None:
        self._trace = trace = buffers.trace
        rows = detaching_rows(trace)
        owners = buffers.owner[trace.tensor_rows(trace.ops["first_output"][rows])]
        # Autograd too detaches a result in order to save it, but does so at once and from the same place.
        stacks = Lookup({site.id: site.stack for site in trace.notes.sites})
        is_own = stacks[buffers.sites(rows)] != stacks[buffers.sites(buffers.born(owners))]
        self._buffers, firsts = np.unique(owners[is_own], return_index=True)
        self._rows = rows[is_own][firsts]

    def __contains__(self, buffer: int) -> bool:
        return find_row(self._buffers, buffer) is not None

    def place(self, buffer: int) -> Place | None:
        at = find_row(self._buffers, buffer)
        return None if at is None else Place.of(self._trace.execution_at(int(self._rows[at])))


def has_autograd(site: Site) -> bool:
    return site.op_type.startswith(_WITH_AUTOGRAD)


def is_revisited(buffers: Buffers, buffer: int) -> bool:
    """Whether its own step's backward pass was not the last to reach it, which takes `retain_graph=True`."""
    alone = np.array([buffer])
    rows = np.append(buffers.born(alone), buffers.backward_uses(alone))
    steps = buffers.trace.step_starts.searchsorted(rows, "right")
    return bool(steps.max() - steps[0] >= 2)


def is_attached_gradient(buffers: Buffers, buffer: int) -> bool:
    """A backward pass joins the graph only under `create_graph=True`."""
    site = buffers.describe(buffer).place.site
    return site.phase == "backward" and site.differentiable


def is_in_backward(buffers: Buffers, buffer: int) -> bool:
    rows = np.append(buffers.born(np.array([buffer])), buffers.last_use[buffer])
    return bool(buffers.in_phase(rows, "backward").any())


def carrier(buffers: Buffers, heap: Column) -> Place | None:
    """In the step of the heap's newest, the first op to bring in a result that is in an earlier step's graph."""
    trace = buffers.trace
    bounds = np.append(trace.step_starts, len(trace))
    position = bounds.searchsorted(buffers.born(heap[-1:]).item(), "right")
    first, end = bounds[position - 1 : position + 1].tolist()
    for op in _forward_ops(buffers, np.arange(first, min(end, first + _MAX_WALK))):
        for buffer, maker in op.operands.items():
            is_old = maker > 0 and buffers.born(np.array([buffer])).item() < first
            if is_old and trace.catalog.site(maker).differentiable:
                return Place.of(trace.execution_at(op.row))
    return None


def running_total(buffers: Buffers, heap: Column, detached: Detached) -> Place | None:
    """An op that carries the heap's values from one round into the next, as `total += loss` does."""
    births = buffers.born(heap)
    first, second, third = np.unique(births)[-3:].tolist()  # Two whole rounds.
    flowing = set(heap[births == first].tolist())
    reached = {buffers.maker(heap[:1]).item(): first}  # By site, the first op that made or took in the values.
    for op in _forward_ops(buffers, np.arange(first, min(third, first + _MAX_WALK))):
        if flowing.isdisjoint(op.operands):
            continue
        if reached.setdefault(op.site, op.row) < second <= op.row:
            return Place.of(buffers.trace.execution_at(op.row))
        # A batch norm keeps the running statistics, which it writes but did not make, out of the graph.
        is_norm = buffers.trace.catalog.site(op.site).name == "batch_norm"
        results = [buffer for buffer, maker in op.results.items() if maker == op.site or not is_norm]
        flowing.update(buffer for buffer in results if buffer not in detached)
    return None


def _last_rounds(buffers: Buffers, heaps: Mapping[int, Column]) -> Column:
    """The rows that lie between the last two births of any heap, both included."""
    pieces, reached = [], 0
    for first, last in sorted(np.unique(buffers.born(heap))[-2:].tolist() for heap in heaps.values()):
        pieces.append(np.arange(max(first, reached), min(last + 1, len(buffers.trace))))
        reached = max(reached, last + 1)
    return np.concatenate(pieces)[-_MAX_WALK:]


def _forward_ops(buffers: Buffers, rows: Column) -> Iterator[_Op]:
    rows = rows[buffers.in_phase(rows, "data", "forward")]
    ops = take_rows(buffers.trace.ops, rows)
    operands = _buffers_by_op(buffers, buffers.trace.operands_of(ops), ops["inputs"])
    results = _buffers_by_op(buffers, spans(ops["first_output"], ops["outputs"]), ops["outputs"])
    return map(_Op, rows.tolist(), ops["site"].tolist(), operands, results)


def _buffers_by_op(buffers: Buffers, ids: Column, counts: Column) -> list[dict[int, int]]:
    """For each op, the buffers of its `counts` tensors among `ids`, with their makers."""
    by_op: list[dict[int, int]] = [{} for _ in counts]
    tensors = buffers.trace.tensor_rows(ids)
    owners, ops = buffers.owner[tensors[tensors >= 0]], np.repeat(np.arange(len(counts)), counts)[tensors >= 0]
    for op, buffer, maker in zip(ops.tolist(), owners.tolist(), buffers.maker(owners).tolist(), strict=True):
        by_op[op][buffer] = maker
    return by_op
