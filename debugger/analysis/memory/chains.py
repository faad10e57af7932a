"""Finds a value that is carried from step to step with its autograd graph, which then grows without end.

Such a graph may hold no tensor at all, so only the data flow shows it. Its ops joined the graph, yet no backward pass
went through them: that sets it apart from a recurrent state, whose `.data` or `detach_()` leaves no op in the trace.
"""

import itertools
from collections import deque
from collections.abc import Iterator

import numpy as np

from eagerdbg.analysis.bulk import Lookup, blocks, differentiated, groups
from eagerdbg.analysis.memory.autograd import detaching_rows
from eagerdbg.analysis.memory.findings import GrowingGraph
from eagerdbg.analysis.memory.heaps import MIN_STEPS
from eagerdbg.analysis.places import Place
from eagerdbg.log.layout import WRITTEN
from eagerdbg.trace.columns import Column, find_row, find_rows, take_rows
from eagerdbg.trace.model import Execution, Frame, Tensor
from eagerdbg.trace.trace import Trace

_MAX_SITES = 64  # That are followed, those that carry a value most often first.
_MAX_TENSORS = 64  # Between one step's value and the next.


def find_growing_graphs(trace: Trace) -> list[GrowingGraph]:
    """One for each line."""
    if not any(site.differentiable for site in trace.notes.sites):
        return []
    chains = _Chains(trace)
    found: dict[Frame, GrowingGraph] = {}
    for rows in sorted(chains.carriers(), key=len, reverse=True)[:_MAX_SITES]:
        latest = map(trace.execution_at, rows[-MIN_STEPS:].tolist())  # The very last may follow a reset.
        if any(len(list(itertools.islice(chains.back_from(each), MIN_STEPS))) == MIN_STEPS for each in latest):
            first = trace.execution_at(int(rows[0]))
            steps = len(np.unique(trace.ops["step"][rows]))
            found.setdefault(first.site.stack.telling_frame, GrowingGraph(Place.of(first), steps))
    return list(found.values())


class _Chains:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        joins = Lookup({site.id: site.differentiable for site in trace.notes.sites}, False)
        self._dangles = ~differentiated(trace)  # By row: it joined the graph, and no backward pass used it.
        for block in blocks(len(trace)):
            self._dangles[block] &= joins[trace.ops["site"][block]]
        self._detached = np.unique(trace.operands_of(take_rows(trace.ops, detaching_rows(trace))))

    def carriers(self) -> list[Column]:
        """By site, the dangling ops that use what one made in an earlier step, or what a view wrote."""
        trace, found = self._trace, []
        linked = np.unique(trace.tables["links"]["id"])
        for block in blocks(len(trace)):
            rows = block.start + np.flatnonzero(self._dangles[block])
            users, operands = np.repeat(rows, trace.ops["inputs"][rows]), trace.operands_of(take_rows(trace.ops, rows))
            producers = trace.tensors["producer"][trace.tensor_rows(operands)]
            makers = trace.rows_of(producers).clip(0)
            is_carried = self._dangles[makers] & (trace.ops["step"][makers] != trace.ops["step"][users])
            found.append(np.unique(users[np.where(producers < 0, find_rows(linked, operands) >= 0, is_carried)]))
        rows = np.concatenate(found)
        return groups(trace.ops["site"][rows], rows)

    def back_from(self, execution: Execution) -> Iterator[Execution]:
        """Its like in the earlier steps whose graphs it holds. For the view in `kept[i] = x`, that is the write."""
        steps = {execution.step}
        pending, seen = deque(execution.inputs), set(execution.inputs)
        while pending and len(seen) < _MAX_TENSORS:
            tensor = self._trace.tensor(pending.popleft())
            producer = self._trace.producer(tensor)
            if not self._keeps_graph(tensor, producer):
                continue
            if producer and producer.site.stack is execution.site.stack and producer.step not in steps:
                steps.add(producer.step)
                yield producer
                if producer.site is execution.site:
                    yield from self.back_from(producer)
                    return
            earlier = producer.inputs if producer else tensor.sighting.parents if tensor.sighting else ()
            pending += [each for each in earlier if each not in seen]
            seen.update(earlier)

    def _keeps_graph(self, tensor: Tensor, producer: Execution | None) -> bool:
        if find_row(self._detached, tensor.id) is not None:
            return False
        if producer is None:
            return True
        is_running_statistic = producer.site.name == "batch_norm" and bool(tensor.flags & WRITTEN)
        return bool(self._dangles[self._trace.row_of(producer.index)]) and not is_running_statistic
