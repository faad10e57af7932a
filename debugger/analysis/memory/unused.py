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
    stale = alive[(buffers.last_use[alive] < row) & buffers.is_made(alive) & (buffers.role[alive] == 0)]
    ends = [buffers.sites(buffers.born(stale)), buffers.sites(buffers.last_use[stale])]
    numbers = np.setdiff1d(np.union1d(*ends), buffers.sites(used)).tolist()
    sites = {each: site for each in numbers if (site := trace.catalog.site(each)).differentiable}
    dangles = Lookup({each: site.phase == "forward" for each, site in sites.items()}, False)
    saves = Lookup({each: site.name not in _PASSES_UNSEEN for each, site in sites.items()}, False)
    saved = stale[dangles[ends[0]] & dangles[ends[1]] & (saves[ends[0]] | saves[ends[1]])]

    calls = {each: site.stack.calling_frame for each, site in sites.items()}
    numbered = {frame: number for number, frame in enumerate(calls.values())}
    call_of = Lookup({each: numbered[frame] for each, frame in calls.items()})
    found = []
    for group in groups(call_of[buffers.maker(saved)], saved):
        sizes = buffers.nbytes(group)
        found.append(UnusedGraph(buffers.describe(int(group[sizes.argmax()])), len(group), int(sizes.sum())))
    return sorted(found, key=lambda graph: -graph.nbytes)
