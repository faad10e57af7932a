"""Work on the columns of a long trace."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from eagerdbg.trace.columns import Column, find_rows
from eagerdbg.trace.trace import Trace

# A temporary of this many rows stays in the processor's cache, where one of a whole run's rows would fill the memory.
BLOCK_ROWS = 1 << 15
_MAX_TABLE = 1 << 20  # Ids that go further are searched for.


def blocks(end: int, first: int = 0) -> Iterator[slice]:
    return (slice(start, min(start + BLOCK_ROWS, end)) for start in range(first, end, BLOCK_ROWS))


def rows_where(count: int, test: Callable[[slice], Column]) -> Column:
    """Those of `count` rows that pass a test, which is asked about one block at a time."""
    found = (block.start + np.flatnonzero(test(block)) for block in blocks(count))
    return np.concatenate([np.empty(0, np.int64), *found])


def differentiated(trace: Trace) -> Column:
    """A mask over `trace.ops`: those that a backward op differentiates."""
    mask = np.zeros(len(trace), bool)
    for block in blocks(len(trace)):
        forward = trace.ops["forward"][block]
        rows = find_rows(trace.ops["index"], forward[forward >= 0])
        mask[rows[rows >= 0]] = True
    return mask


class Lookup:
    """Maps a column of ids, such as those of sites or specs, to numbers. An id that `values` lacks gives `default`."""

    def __init__(self, values: Mapping[int, int], default: int = 0) -> None:
        self._ids = np.array(sorted(values), np.int64)
        self._values = np.array([*(values[each] for each in self._ids.tolist()), default])
        self._table = None
        if (largest := self._ids.max(initial=0)) < _MAX_TABLE:
            self._table = np.full(largest + 2, default, self._values.dtype)
            self._table[self._ids] = self._values[:-1]

    def __getitem__(self, ids: Column) -> Column:
        if self._table is not None:
            return self._table.take(ids, mode="clip")
        return self._values[np.where(np.isin(ids, self._ids), self._ids.searchsorted(ids), -1)]


def groups(keys: Column, members: Column) -> list[Column]:
    """The members, split by their keys. Each group keeps its order."""
    order = np.argsort(keys, kind="stable")
    return np.split(members[order], np.flatnonzero(np.diff(keys[order])) + 1) if len(members) else []
