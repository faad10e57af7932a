"""Work on whole columns: 64-bit keys, so that finding equal things is a sort, and look-ups that may miss."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from xxhash import xxh3_64_intdigest

from eagerdbg.analysis.bulk import Lookup, blocks
from eagerdbg.trace.columns import Column, spans

_ODD = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)


@dataclass(frozen=True)
class Coded:
    """A long column of few distinct values, which is spelled out only for the rows that are asked for."""

    values: Column
    codes: Column

    def __getitem__(self, rows: Column | slice | int) -> Column:
        return self.values.take(self.codes[rows])


@dataclass(frozen=True)
class Computed:
    """A long column that takes no memory: `compute` gives its values for the rows that are asked for."""

    count: int
    dtype: DTypeLike
    compute: Callable[[Column], Column]

    def __getitem__(self, rows: Column | list[int] | slice | int) -> Any:
        if isinstance(rows, slice):
            start, stop, _ = rows.indices(self.count)
            return in_blocks(stop - start, self.dtype, lambda at: self.compute(np.arange(at.start, at.stop) + start))
        wanted = np.asarray(rows, np.int64)
        if not wanted.ndim:
            return self.compute(wanted[None])[0]
        return in_blocks(len(wanted), self.dtype, lambda block: self.compute(wanted[block]))


def in_blocks(count: int, dtype: DTypeLike, compute: Callable[[slice], Column]) -> Column:
    """A column that is computed one block at a time, so that no temporary is as long as the trace."""
    column = np.empty(count, dtype)
    for block in blocks(count):
        column[block] = compute(block)
    return column


def index_type(largest: int) -> DTypeLike:
    """Signed, and with room for the sum of two such numbers."""
    return np.int32 if largest < 1 << 30 else np.int64


def distinct(numbers: Column) -> Column:
    """In order. Quick if they are few."""
    ordered = (np.sort(numbers[block]) for block in blocks(len(numbers)))
    return np.unique(np.concatenate([numbers[:1], *(part[np.append(True, part[1:] != part[:-1])] for part in ordered)]))


def encode(ids: Column) -> Coded:
    values = distinct(ids)
    code_of = Lookup({value: code for code, value in enumerate(values.tolist())})
    return Coded(values, in_blocks(len(ids), np.min_scalar_type(len(values)), lambda block: code_of[ids[block]]))


def split_at(numbers: Column, cuts: Column) -> Iterator[Column]:
    """The positions of the numbers below the first cut, and of those from each cut up to the next."""
    if (numbers[1:] >= numbers[:-1]).all():
        return (np.arange(*ends) for ends in pairwise([0, *numbers.searchsorted(cuts), len(numbers)]))
    order = np.argsort(numbers, kind="stable")
    return iter(np.split(order, numbers[order].searchsorted(cuts)))


def mix(*columns: Column) -> Column:
    """One key for each row of these integer columns."""
    key = np.ones(len(columns[0]), np.uint64)
    for column in columns:
        key ^= column.astype(np.uint64, copy=False)
        key *= _ODD
        key ^= key >> _HALF
    return key


def key_of(value: Hashable) -> int:
    return xxh3_64_intdigest(ascii(value).encode())


def sum_by_group(keys: Column, counts: Column) -> Column:
    """One key for each run of `counts` keys, whatever the order within it."""
    totals = np.zeros(len(keys) + 1, np.uint64)
    np.cumsum(keys, dtype=np.uint64, out=totals[1:])
    return np.diff(totals[np.cumsum(counts)], prepend=totals[:1])  # type: ignore[no-any-return]


def look_up(ids: Column, find: Callable[[int], object], dtype: type) -> Column:
    """`find` for each of many ids, of which few are distinct."""
    coded = encode(ids)
    return np.array([find(each) for each in coded.values.tolist()], dtype).take(coded.codes)


def take_or(column: Column, positions: Column, missing: float) -> Column:
    """`column[positions]`, with `missing` where the position is -1."""
    taken = column[positions] if len(column) else np.empty(len(positions), column.dtype)
    taken[positions < 0] = missing
    return taken


def first_true(mask: Column) -> int | None:
    return int(mask.argmax()) if mask.any() else None


def last_of_each(keys: Column) -> Column:
    """The position at which each distinct key occurs last."""
    return len(keys) - 1 - np.unique(keys[::-1], return_index=True)[1]


def is_among(keys: Column, others: Column) -> Column:
    if not len(keys) or not len(others):
        return np.zeros(len(keys), bool)
    ordered, order = np.sort(others), np.argsort(keys)  # Searching for keys in order stays in the cache.
    found = np.empty(len(keys), bool)
    found[order] = ordered[np.minimum(ordered.searchsorted(keys[order]), len(ordered) - 1)] == keys[order]
    return found


def pair_up(ours: Column, theirs: Column, evenly: bool) -> tuple[Column, Column]:
    """Positions that pair each key's n-th occurrences. With `evenly`, only if it occurs equally often in both."""
    if not len(ours) or not len(theirs):
        return np.empty(0, np.int64), np.empty(0, np.int64)
    if np.array_equal(ours, theirs):
        return np.arange(len(ours)), np.arange(len(ours))
    our_order, their_order = np.argsort(ours, kind="stable"), np.argsort(theirs, kind="stable")
    ours, theirs = ours[our_order], theirs[their_order]
    starts = np.flatnonzero(np.concatenate([[True], ours[1:] != ours[:-1]]))
    counts = np.diff(starts, append=len(ours))
    their_starts = theirs.searchsorted(ours[starts])
    their_counts = theirs.searchsorted(ours[starts], side="right") - their_starts
    taken = np.where(counts == their_counts, counts, 0) if evenly else np.minimum(counts, their_counts)
    return our_order[spans(starts, taken)], their_order[spans(their_starts, taken)]
