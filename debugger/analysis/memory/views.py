"""Finds large buffers that live on while only small views of them are in use."""

import numpy as np

from eagerdbg.analysis.bulk import groups
from eagerdbg.analysis.memory.buffers import Buffers
from eagerdbg.analysis.memory.findings import Pinned
from eagerdbg.analysis.memory.lifetimes import made_at, reads
from eagerdbg.log.layout import VIEW
from eagerdbg.trace.columns import Column

SMALL_SHARE = 4  # A small view has at most one part in this many of its buffer's bytes.
_MAX_CUTS = 2  # A buffer that is sliced more often is a data set, or the like, which the program holds itself.
_MIN_REPEATS = 3


def find_pinned(buffers: Buffers, alive: Column, row: int) -> list[Pinned]:
    """Among the buffers that are `alive` at this row.

    The trace tells when a buffer dies, and not who held it. So the evidence is that the whole is never used again,
    and that either a small view still is, or several such buffers from one op have gathered. If the program copied
    the view, then something else holds them.
    """
    tensors = buffers.tensors_in(alive[buffers.role[alive] == 0])
    cuts = _cut_from_the_whole(buffers, tensors[_is_small_view(buffers, tensors)])[::-1]
    bases, last, counts = np.unique(buffers.owner[cuts], return_index=True, return_counts=True)
    bases, views = bases[counts <= _MAX_CUTS], cuts[last[counts <= _MAX_CUTS]]
    if not len(bases):
        return []
    whole_used, view_used = _last_uses(buffers, bases, tensors[np.isin(buffers.owner[tensors], bases)])
    abandoned = np.flatnonzero((whole_used < row) & (whole_used <= view_used))

    found = []
    for group in groups(buffers.maker(bases[abandoned]), abandoned):
        is_kept = len(group) >= _MIN_REPEATS and not _is_copy(buffers, view_used[group[:1]])
        group = group if is_kept else group[view_used[group] >= row]
        if len(group):
            base, view = int(bases[group[-1]]), int(views[group[-1]])
            sizes = int(buffers.nbytes(bases[group]).sum()), int(buffers.tensor_bytes(views[group]).sum())
            found.append(Pinned(buffers.describe(base), buffers.describe(base, view), len(group), *sizes))
    return sorted(found, key=lambda pinned: -pinned.nbytes)


def _is_copy(buffers: Buffers, row: Column) -> bool:
    return buffers.trace.catalog.site(buffers.sites(row).item()).name == "copy"


def _is_small_view(buffers: Buffers, tensors: Column) -> Column:
    is_view = buffers.trace.tensors["flags"][tensors] & VIEW != 0
    return is_view & (buffers.tensor_bytes(tensors) * SMALL_SHARE <= buffers.nbytes(buffers.owner[tensors]))  # type: ignore[no-any-return]


def _cut_from_the_whole(buffers: Buffers, views: Column) -> Column:
    """Leaves out the views of views that were small already."""
    trace = buffers.trace
    views = views[trace.tensors["producer"][views] >= 0]
    views = views[trace.ops["inputs"][made_at(trace, views)] > 0]
    sources = trace.tensor_rows(trace.tables["inputs"]["id"][trace.ops["first_input"][made_at(trace, views)]])
    return views[buffers.tensor_bytes(sources) * SMALL_SHARE > buffers.nbytes(buffers.owner[views])]


def _last_uses(buffers: Buffers, bases: Column, tensors: Column) -> Column:
    """Two rows: when each base was last used as a whole, and through a small view. `tensors` are all those in them."""
    used = made_at(buffers.trace, tensors)
    is_wanted = np.zeros(len(buffers.owner), bool)
    is_wanted[tensors] = True
    for read, readers in reads(buffers.trace, int(used.min()), int(buffers.last_use[bases].max()) + 1):
        np.maximum.at(used, tensors.searchsorted(read[is_wanted[read]]), readers[is_wanted[read]])
    last, is_small = np.full((2, len(bases)), -1), _is_small_view(buffers, tensors)
    np.maximum.at(last, (is_small.astype(int), bases.searchsorted(buffers.owner[tensors])), used)
    return last
