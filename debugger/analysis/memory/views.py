"""Finds large buffers that live on while only small views of them are in use."""

import numpy as np

from eagerdbg.analysis.memory.buffers import Buffers, groups
from eagerdbg.analysis.memory.findings import Pinned
from eagerdbg.log.layout import VIEW
from eagerdbg.trace.columns import Column

SMALL_SHARE = 4  # A small view has at most one part in this many of its buffer's bytes.
_MAX_CUTS = 2  # A buffer that is sliced more often is a data set, or the like, which the program holds itself.
_MIN_REPEATS = 3


def find_pinned(buffers: Buffers, alive: Column, row: int) -> list[Pinned]:
    """Among the buffers that are `alive` at this row.

    The trace tells when a buffer dies, and not who held it. So the evidence is that the whole is never used again,
    and that either a small view still is, or several such buffers from one op have gathered.
    """
    tensors = np.flatnonzero(np.isin(buffers.owner, alive[buffers.role[alive] == 0]))
    owners = buffers.owner[tensors]
    is_view = buffers.trace.tensors["flags"][tensors] & VIEW != 0
    is_small = is_view & (buffers.tensor_bytes[tensors] * SMALL_SHARE <= buffers.nbytes[owners])
    whole_used, view_used = np.full((2, len(buffers.first)), -1)
    np.maximum.at(whole_used, owners[~is_small], buffers.used_at[tensors[~is_small]])
    np.maximum.at(view_used, owners[is_small], buffers.used_at[tensors[is_small]])

    cuts = _cut_from_the_whole(buffers, tensors[is_small])
    cut_of = np.zeros(len(buffers.first), np.int64)
    cut_of[buffers.owner[cuts]] = cuts
    counts = np.bincount(buffers.owner[cuts], minlength=len(buffers.first))[alive]
    abandoned = (whole_used[alive] < row) & (whole_used[alive] <= view_used[alive])
    suspects = alive[abandoned & (counts > 0) & (counts <= _MAX_CUTS)]

    found = []
    for members in groups(buffers.maker[suspects], suspects):
        members = members if len(members) >= _MIN_REPEATS else members[view_used[members] >= row]
        if len(members):
            last = int(members[-1])
            sizes = int(buffers.nbytes[members].sum()), int(buffers.tensor_bytes[cut_of[members]].sum())
            found.append(Pinned(buffers.describe(last), buffers.describe(last, cut_of[last]), len(members), *sizes))
    return sorted(found, key=lambda pinned: -pinned.nbytes)


def _cut_from_the_whole(buffers: Buffers, views: Column) -> Column:
    """Leaves out the views of views that were small already."""
    trace = buffers.trace
    views = views[trace.tensors["producer"][views] >= 0]
    views = views[trace.ops["inputs"][buffers.made_at[views]] > 0]
    sources = trace.tensor_rows(trace.tables["inputs"]["id"][trace.ops["first_input"][buffers.made_at[views]]])
    return views[buffers.tensor_bytes[sources] * SMALL_SHARE > buffers.nbytes[buffers.owner[views]]]  # type: ignore[no-any-return]
