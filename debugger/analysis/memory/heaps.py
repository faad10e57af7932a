"""Finds the ops whose results gather: from step to step, or from one call of the model to the next within a step."""

from typing import NamedTuple

import numpy as np

from eagerdbg.analysis.bulk import groups
from eagerdbg.analysis.memory.buffers import Buffers
from eagerdbg.analysis.memory.lifetimes import rows_at
from eagerdbg.log.layout import Role
from eagerdbg.trace.columns import Column
from eagerdbg.trace.trace import Trace

MIN_STEPS = 3  # A variable holds the last step's tensor while this step's is made, so two are no pile.
MIN_CALLS = 5


class Heap(NamedTuple):
    """What one site has made and is alive together, at the highest."""

    members: Column  # The oldest first.
    rounds: int
    unit: str

    @property
    def oldest(self) -> int:
        return int(self.members[0])


class Rounds(NamedTuple):
    """The stretches of a run that are shorter than its steps."""

    starts: Column  # Rows.
    unit: str

    @classmethod
    def of(cls, buffers: Buffers) -> "Rounds":
        """One begins with each step, call of the model and backward pass. Without any, each op may be in a loop."""
        trace = buffers.trace
        marks, _ = buffers.marked(Role.INPUT, Role.LOSS)
        if not len(marks) and len(trace.step_starts) == 1 and not len(buffers.marked(Role.PARAMETER)[0]):
            return cls(np.arange(len(trace)), "turn")
        return cls(np.union1d(trace.step_starts, rows_at(trace, trace.tables["marks"]["index"][marks])), "call")

    def trend(self, trace: Trace, rows: Column) -> tuple[int, str] | None:
        """How many steps, or else rounds, these rising rows lie in, if that is enough to call it a trend."""
        for starts, least, unit in ((trace.step_starts, MIN_STEPS, "step"), (self.starts, MIN_CALLS, self.unit)):
            if (count := int(np.count_nonzero(np.diff(starts.searchsorted(rows, "right"), prepend=-1)))) >= least:
                return count, unit
        return None


def find_heaps(buffers: Buffers, device: str, rounds: Rounds) -> dict[int, Heap]:
    """By their maker."""
    suspects, heaps = _suspects(buffers, device, rounds.starts), {}
    for made in groups(buffers.maker(suspects), suspects):
        if len(made) < MIN_STEPS:
            continue
        made = made[np.argsort(buffers.born(made), kind="stable")]
        members = _highest(buffers, made)
        if trend := rounds.trend(buffers.trace, buffers.born(members)):
            heap = Heap(members, *trend)
            is_needed = _levels_off(buffers, made, members) if heap.unit == "step" else _awaits_backward(buffers, heap)
            if not is_needed and not _is_queue(buffers, made, members):
                heaps[buffers.maker(made[:1]).item()] = heap
    return heaps


def _suspects(buffers: Buffers, device: str, rounds: Column) -> Column:
    """All the buffers of each maker that has one alive through a whole round."""
    round_of = np.repeat(np.arange(len(rounds), dtype=np.int32), np.diff(rounds, append=len(buffers.trace) + 1))

    def lasts(block: slice) -> Column:
        return round_of.take(buffers.end[block] - 1, mode="clip") - round_of[buffers.born(block)] >= 2

    makers = np.unique(buffers.maker(buffers.select(device, lasts)))
    return buffers.select(device, lambda block: np.isin(buffers.maker(block), makers)) if len(makers) else makers


def _highest(buffers: Buffers, made: Column) -> Column:
    """Those that are alive when most are."""
    born, ends = buffers.born(made), buffers.end[made]
    highest = int((np.arange(len(made)) - np.searchsorted(np.sort(ends), born, "right")).argmax())
    return made[np.flatnonzero(ends[: highest + 1] > born[highest])]


def _is_queue(buffers: Buffers, made: Column, members: Column) -> bool:
    """The oldest makes room for a new one."""
    born, births, ends = buffers.born(made), buffers.born(members), buffers.end[members]
    younger = ends[births > births[0]]
    return len(younger) > 0 and bool(((ends[0] <= born) & (born < younger[0])).any())


def _levels_off(buffers: Buffers, made: Column, members: Column) -> bool:
    """A pool or a cache that has filled: for as many steps as it grew, it is refilled or read, and grows no more."""
    starts, births = buffers.trace.step_starts, buffers.born(members)
    first, last = starts.searchsorted(births[[0, -1]], "right") - 1
    as_long_again = last + (last - first)
    if as_long_again >= len(starts):
        return False
    later, born = starts[as_long_again], buffers.born(made)
    watched = np.append(born[(births[-1] < born) & (born < later)], later)
    alive = born.searchsorted(watched, "right") - np.sort(buffers.end[made]).searchsorted(watched, "right")
    stays_full = 2 * alive.min() > len(members)
    return bool(stays_full and (born[-1] >= later or buffers.last_use[members].max() >= later))


def _awaits_backward(buffers: Buffers, heap: Heap) -> bool:
    """A recurrent model keeps what each call made until the backward pass that follows the last, and has to."""
    births = buffers.born(heap.members)
    earlier = heap.members[: len(heap.members) // 2]
    return bool((buffers.backward_uses(earlier) > births[-1]).any())
