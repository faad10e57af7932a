"""Finds activations that autograd saved for a backward pass that never came: an evaluation with gradients on."""

import numpy as np

from eagerdbg.analysis.bulk import Lookup, groups, rows_where
from eagerdbg.analysis.memory.buffers import Buffers
from eagerdbg.analysis.memory.findings import UnusedGraph
from eagerdbg.families import MOVES
from eagerdbg.trace.columns import Column

_PASSES_UNSEEN = MOVES | {"add", "sub"}  # A backward pass may go through them and run no op.


def find_unused_graphs(buffers: Buffers, alive: Column, row: int) -> list[UnusedGraph]:
    """Among the buffers that are `alive` at this row: those past their last use, by the line that ran the model."""
    trace = buffers.trace
    used = rows_where(len(trace), lambda block: buffers.last_backward[block] >= 0)
    if not len(used) and (trace.notes.failures or not trace.complete):  # It may have died before its backward pass.
        return []
    saved = _saved(buffers, alive[buffers.last_use[alive] < row], buffers.sites(used))
    found = []
    for group in groups(_calls(buffers, saved), saved):
        sizes = buffers.nbytes(group)
        found.append(UnusedGraph(buffers.describe(int(group[sizes.argmax()])), len(group), int(sizes.sum())))
    return sorted(found, key=lambda graph: -graph.nbytes)


def _saved(buffers: Buffers, stale: Column, differentiated: Column) -> Column:
    """Those that were made and last used by sites that join the graph, and are not among the `differentiated`."""
    stale = stale[buffers.is_made(stale) & (buffers.role[stale] == 0)]
    makers, users = buffers.sites(buffers.born(stale)), buffers.sites(buffers.last_use[stale])
    numbers = np.setdiff1d(np.union1d(makers, users), differentiated).tolist()
    sites = {each: site for each in numbers if (site := buffers.trace.catalog.site(each)).differentiable}
    dangles = Lookup({each: site.phase == "forward" for each, site in sites.items()}, False)
    saves = Lookup({each: site.name not in _PASSES_UNSEEN for each, site in sites.items()}, False)
    return stale[dangles[makers] & dangles[users] & (saves[makers] | saves[users])]  # type: ignore[no-any-return]


def _calls(buffers: Buffers, saved: Column) -> Column:
    """For each, a number for the line that ran the model."""
    makers = buffers.maker(saved)
    frames = {each: buffers.trace.catalog.site(each).stack.calling_frame for each in np.unique(makers).tolist()}
    numbers = {frame: number for number, frame in enumerate(frames.values())}
    return Lookup({each: numbers[frame] for each, frame in frames.items()})[makers]
