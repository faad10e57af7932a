"""Work on whole columns: 64-bit keys, so that finding equal things is a sort, and look-ups that may miss."""

from collections.abc import Callable, Hashable

import numpy as np
from xxhash import xxh3_64_intdigest

from eagerdbg.trace.columns import Column, spans

_ODD = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)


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


def sum_by_group(keys: Column, starts: Column, counts: Column) -> Column:
    """One key for each run of `keys`, whatever the order within it."""
    totals = np.concatenate([np.zeros(1, keys.dtype), np.cumsum(keys, dtype=keys.dtype)])
    return totals[starts + counts] - totals[starts]  # type: ignore[no-any-return]


def look_up(numbers: Column, find: Callable[[int], object], dtype: type) -> Column:
    """`find` for each of many numbers, of which few are distinct."""
    distinct = np.unique(numbers)
    return np.array([find(number) for number in distinct.tolist()], dtype)[distinct.searchsorted(numbers)]


def take_or(column: Column, positions: Column, missing: float) -> Column:
    """`column[positions]`, with `missing` where the position is -1."""
    return np.append(column, missing)[positions]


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
