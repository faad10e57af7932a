"""Steps repeat, so ops with the same history are matched once. All of this works on a block of rows at a time.

An op's class is a hash of its site and of the sites that its operands come from, some generations back. Its variant is
such a hash that also takes in their arguments and masks.
"""

from typing import NamedTuple

import numpy as np

from eagerdbg.analysis.bulk import Lookup, blocks, rows_where
from eagerdbg.analysis.lifting.calls import is_written_by_hand
from eagerdbg.log.layout import NEG_INF
from eagerdbg.trace.columns import Column
from eagerdbg.trace.trace import Trace

_HISTORY = 6  # Generations of operands that tell two ops apart.
_GENERATIONS = 8  # Of operands that are lifted with an op: the deepest pattern, with views in between.
_VARIANTS = 8  # Lifted for one class. An argument such as Adam's step size is new at every step.
_RECENT_BITS = 17  # Of the table that remembers variants, so that most need no sorting.
_ODD = np.uint64(0x9E3779B97F4A7C15)


class _Operands(NamedTuple):
    """Those of some ops, in order."""

    users: Column  # Positions among the ops.
    places: Column  # Positions among the user's operands.
    makers: Column  # Rows of `ops`, or -1.


class Sample:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        catalog = trace.catalog
        self._by_hand = Lookup({each: is_written_by_hand(catalog.site(each)) for each in catalog.site_messages}, True)
        self._is_half = Lookup({each: spec.dtype == "float16" for each, spec in catalog.specs.items()}, False)
        self._positions = np.zeros(len(trace) + 1, np.int32)  # For `_family`: each row's position in it, from 1.

    def firsts(self) -> Column:
        """The rows to match: of each class, the first few variants."""
        rows, variants, classes = np.empty(0, np.int64), np.empty(0, np.uint64), np.empty(0, np.uint64)
        recent = np.zeros(1 << _RECENT_BITS, np.uint64)
        for block in blocks(len(self._trace)):
            candidates = block.start + np.flatnonzero(self._is_matched(block))
            hashes = self._histories(candidates, with_arguments=True)
            slots = (hashes >> np.uint64(64 - _RECENT_BITS)).view(np.int64)
            unseen = np.flatnonzero(recent[slots] != hashes)
            recent[slots[unseen]] = hashes[unseen]
            unseen = unseen[_first_of_each(hashes[unseen])]
            unseen = unseen[~np.isin(hashes[unseen], variants)]
            if len(unseen):
                rows, variants = np.append(rows, candidates[unseen]), np.append(variants, hashes[unseen])
                classes = np.append(classes, self._histories(candidates[unseen], with_arguments=False))
                kept = _first_of_each(classes, _VARIANTS)
                rows, variants, classes = rows[kept], variants[kept], classes[kept]
        return rows

    def with_ancestors(self, rows: Column) -> Column:
        found = rows
        for _ in range(_GENERATIONS):
            makers = self._operands(rows).makers
            rows = np.setdiff1d(makers[makers >= 0], found)
            found = np.union1d(found, rows)
        return found

    def alike(self, rows: Column) -> Column:
        """All the rows in the classes of these."""
        sites, classes = self._trace.ops["site"], self._histories(np.unique(rows), with_arguments=False)
        is_theirs = Lookup(dict.fromkeys(sites[rows].tolist(), True), False)
        nearby = rows_where(len(sites), lambda block: is_theirs[sites[block]])
        nearby = nearby[self._is_matched(nearby)]
        same = rows_where(len(nearby), lambda at: np.isin(self._histories(nearby[at], with_arguments=False), classes))
        return nearby[same]

    def _is_matched(self, rows: Column | slice) -> Column:
        ops = self._trace.ops
        return self._by_hand[ops["site"][rows]] & (ops["outputs"][rows] > 0)

    def _operands(self, rows: Column) -> _Operands:
        trace = self._trace
        counts = trace.ops["inputs"][rows].astype(np.int64)
        users = np.repeat(np.arange(len(rows)), counts)
        places = np.arange(len(users)) - (np.cumsum(counts) - counts)[users]
        tensors = trace.tensor_rows(trace.tables["inputs"]["id"][trace.ops["first_input"][rows][users] + places])
        producers = trace.tensors["producer"][tensors]
        return _Operands(users, places, np.where((tensors >= 0) & (producers >= 0), trace.rows_of(producers), -1))

    def _operands_in_step(self, rows: Column) -> _Operands:
        """What an earlier step made counts as given, or a weight would have a new history in each of the first."""
        users, places, makers = self._operands(rows)
        steps = self._trace.ops["step"]
        return _Operands(users, places, np.where(steps[makers] == steps[rows][users], makers, -1))

    def _histories(self, rows: Column, with_arguments: bool) -> Column:
        """The variants or the classes of these distinct rows."""
        if not len(rows):
            return np.empty(0, np.uint64)
        family, (users, places, makers) = self._family(rows)
        own, weights = self._traits(family, with_arguments), _mixed(places.view(np.uint64) + _ODD) | np.uint64(1)
        history = np.append(own, _ODD)  # The last stands for whatever is given.
        for _ in range(_HISTORY):
            totals = own.copy()
            np.add.at(totals, users, history[makers] * weights)
            history[:-1] = _mixed(totals)
        return history[: len(rows)]

    def _family(self, rows: Column) -> tuple[Column, _Operands]:
        """The rows and then their ancestors; and their operands, with `users` and `makers` as positions in that."""
        position, generations, operands, count = self._positions, [rows], [], 0
        position[rows] = np.arange(1, len(rows) + 1)
        for _ in range(_HISTORY):
            found = self._operands_in_step(rows)
            operands.append(found._replace(users=found.users + count))
            count += len(rows)
            rows = found.makers[(position[found.makers] == 0) & (found.makers >= 0)]
            rows = np.unique(rows[self._is_matched(rows)])
            position[rows] = np.arange(count + 1, count + len(rows) + 1)
            generations.append(rows)
            if not len(rows):
                break
        users, places, makers = map(np.concatenate, zip(*operands, strict=True))
        family, makers = np.concatenate(generations), position[makers].astype(np.int64) - 1
        position[family] = 0
        return family, _Operands(users, places, makers)

    def _traits(self, rows: Column, with_arguments: bool) -> Column:
        """A hash of what each op is by itself."""
        trace, ops = self._trace, self._trace.ops
        is_half = self._is_half[trace.tensors["spec"][trace.tensor_rows(ops["first_output"][rows])]]
        traits = _mixed((ops["site"][rows].astype(np.uint64) << np.uint64(1) | is_half) + _ODD)
        if with_arguments:
            traits += ops["arguments"][rows].astype(np.uint64) << np.uint64(1) | (ops["flags"][rows] == NEG_INF)
        return _mixed(traits)


def _first_of_each(keys: Column, count: int = 1) -> Column:
    """The positions, in order, of the first `count` of each key."""
    order = np.argsort(keys, kind="stable")
    ranks = np.arange(len(keys)) - keys[order].searchsorted(keys[order])
    return np.sort(order[ranks < count])


def _mixed(numbers: Column) -> Column:
    numbers = numbers * _ODD
    numbers ^= numbers >> np.uint64(29)
    return numbers
