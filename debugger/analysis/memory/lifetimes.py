"""When each storage of a trace began and ended, as columns. Times are rows of `trace.ops`, the end excluded.

A run has about as many buffers as ops, so the columns are few and narrow, and are filled a block at a time.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from eagerdbg.analysis.bulk import Lookup, blocks
from eagerdbg.trace.columns import Column
from eagerdbg.trace.trace import Trace

Rows = Column | slice
_SPARSE = 4  # Storage ids that go beyond this many for each tensor are renumbered.


class Lifetimes(NamedTuple):
    """A storage that is resized counts as a new buffer from then on. All but `owner` are by buffer."""

    owner: Column  # By row of `trace.tensors`: the buffer that it lies in.
    first: Column  # The row of its first tensor.
    start: Column
    last_use: Column
    end: Column
    resized: Column  # The buffers that took the place of another.


def find_lifetimes(trace: Trace, sizes: Lookup) -> Lifetimes:
    """`sizes` has the bytes of a tensor's buffer, by its spec."""
    count = len(trace.tensors["id"])
    row_type = np.int32 if max(count, len(trace)) < 2**31 - 2 else np.int64
    if trace.translated:  # It has neither storages nor frees: each tensor is a buffer, which ends with its last use.
        rows = np.arange(count, dtype=row_type)
        start, last_use = _first_and_last_uses(trace, rows, rows)
        return Lifetimes(rows, rows, start, last_use, last_use + 1, rows[:0])

    storages, freed = _numbered_storages(trace)
    latest = np.full(storages.max() + 2, -1, row_type)  # The row of each storage's last tensor. One more is for none.
    owner, first, (replaced, resized) = _find_owners(trace, storages, sizes, latest)
    start, last_use = _first_and_last_uses(trace, owner, first)
    end = np.full_like(start, -1)
    for block in blocks(len(freed)):
        tensors = latest.take(freed[block], mode="clip")
        end[owner[tensors[tensors >= 0]]] = rows_at(trace, trace.tables["frees"]["index"][block][tensors >= 0])
    end[replaced] = start[resized]
    unfreed = np.flatnonzero(end < 0)
    end[unfreed] = _next_drop(trace, last_use[unfreed])
    return Lifetimes(owner, first, start, last_use, np.maximum(end, start, out=end), resized)


def rows_at(trace: Trace, indexes: Column) -> Column:
    """The row of each execution, or of the next one that the trace has."""
    return trace.rows_of(indexes).clip(0, len(trace))


def sightings(trace: Trace, tensors: Column, column: str) -> Column:
    """A column of `seen`, for these rows of tensors that no op made."""
    seen = trace.tables["seen"]
    return seen[column].take(seen["id"].searchsorted(trace.tensors["id"][tensors]), mode="clip")


def made_at(trace: Trace, tensors: Column) -> Column:
    """For these rows of `tensors`, the op that made each, or before which it was first seen."""
    indexes = trace.tensors["producer"].take(tensors)
    if len(outside := np.flatnonzero(indexes < 0)):
        indexes[outside] = sightings(trace, tensors[outside], "index")
    return rows_at(trace, indexes)


def reads(trace: Trace, first: int, end: int) -> Iterator[tuple[Column, Column]]:
    """In blocks: rows of `tensors`, and the ops that read them. It has all the reads of the ops `first` to `end`."""
    ops, marks = trace.ops, trace.tables["marks"]

    def known(ids: Column, readers: Column) -> tuple[Column, Column]:
        tensors = trace.tensor_rows(ids)
        return (tensors, readers) if tensors.min(initial=0) >= 0 else (tensors[tensors >= 0], readers[tensors >= 0])

    for block in blocks(min(end, len(trace)), first):
        readers = np.repeat(np.arange(block.start, block.stop), ops["inputs"][block])
        yield known(trace.tables["inputs"]["id"][ops["first_input"][block.start] :][: len(readers)], readers)
    for block in blocks(len(marks["id"])):  # Printing a tensor, for one, runs no op.
        yield known(marks["id"][block], rows_at(trace, marks["index"][block]) - 1)


def _numbered_storages(trace: Trace) -> tuple[Column, Column]:
    """The storage of each tensor and of each free, as numbers that can index a table."""
    storages, freed = trace.tensors["storage"].view(np.int64), trace.tables["frees"]["storage"]
    if storages.view(np.uint64).max() < _SPARSE * len(storages):
        return storages, freed
    ids, numbers = np.unique(storages, return_inverse=True)
    return numbers, np.where(np.isin(freed, ids), ids.searchsorted(freed), len(ids))


def _find_owners(trace: Trace, storages: Column, sizes: Lookup, latest: Column) -> tuple[Column, Column, Column]:
    """Each tensor's buffer, each buffer's first tensor, and the pairs of buffers in a resize. Fills in `latest`."""
    specs, resizes, count = trace.tensors["spec"], [], 0
    owner, first = np.empty((2, len(storages)), latest.dtype)
    for block in blocks(len(storages)):
        rows = block.start + np.argsort(storages[block], kind="stable")
        storage = storages[rows]
        leads = np.append(True, storage[1:] != storage[:-1])
        before = np.where(leads, latest[storage], np.roll(rows, 1))  # The tensor before it in its storage, or -1.
        latest[storage] = rows

        is_new = before < 0
        old = np.flatnonzero(~is_new)
        changed = old[sizes[specs[rows[old]]] != sizes[specs[before[old]]]]
        is_new[changed] = True
        new = rows[is_new]
        first[count : count + len(new)], owner[new] = new, np.arange(count, count + len(new))
        count += len(new)

        # The others take the buffer of the last tensor before them that is new, or else lay in an earlier block.
        heads = np.flatnonzero(is_new | leads)
        sources = np.where(is_new, rows, before)[heads[heads.searchsorted(old, "right") - 1]]
        owner[rows[old]] = owner[sources]
        resizes.append(owner[np.stack([before[changed], rows[changed]])])
    return owner, first[:count], np.concatenate(resizes, axis=1)


def _first_and_last_uses(trace: Trace, owner: Column, first: Column) -> tuple[Column, Column]:
    start, last_use = np.empty_like(first), np.zeros(len(first), first.dtype)
    for block in blocks(len(owner)):
        rows = np.arange(block.start, block.stop)
        made, buffers = made_at(trace, rows).astype(first.dtype), owner[block].astype(np.intp)
        np.maximum.at(last_use, buffers, made)
        is_first = first[buffers] == rows
        start[buffers[is_first]] = made[is_first]
    for tensors, readers in reads(trace, 0, len(trace)):
        np.maximum.at(last_use, owner[tensors], readers.astype(first.dtype))
    return start, last_use


def _next_drop(trace: Trace, rows: Column) -> Column:
    """A free may have gone with a dropped segment, so only a later use shows that a buffer outlived one."""
    drops = np.array(sorted(gap.index for gap in trace.notes.gaps if gap.reason == "dropped"), np.uint64)
    holes = np.append(rows_at(trace, drops.view(np.int64)), len(trace))
    return holes.take(holes.searchsorted(rows, "right"), mode="clip")
