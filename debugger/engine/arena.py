"""Packs buffers with known lifetimes into one arena.

Both packers build a skyline: they keep placing the buffer that can sit lowest. One makes a single O(n log n) pass.
The other searches over tie-breaking priorities for a fixed amount of work, so the result never depends on the clock.
"""

import heapq
import math
import operator
import random
from bisect import bisect_left
from collections.abc import Iterable, Sequence

import numpy as np

from eagerdbg.engine.errors import PlanError
from eagerdbg.engine.shapes import Array

Buffer = tuple[int, int, int]  # start, end (excluded), size

_POPULATION = 32  # Priorities tried at once, to spread NumPy's cost per call.
_SEARCH_WORK = 6_000_000_000  # Array elements that a search of effort 1 may visit.
_CALL_WORK = 12_000  # What the calls of one placement cost, in the same unit.
_SEARCH_LIMIT = 2_000  # A searching pass is quadratic, so more buffers than this get the single pass alone.


def plan_arena(buffers: Iterable[Sequence[int]], *, alignment: int = 1, effort: float = 1.0) -> list[int]:
    """Offsets for `(start, end, size)` triples, such that buffers alive together never overlap.

    `effort` scales the search: 1 takes a few seconds at most, and 0 makes a single pass.
    """
    if alignment < 1:
        raise PlanError(f"the alignment must be at least 1, not {alignment}")
    checked = [_checked(index, buffer) for index, buffer in enumerate(buffers)]
    real = [index for index, (start, end, size) in enumerate(checked) if start < end and size]
    offsets = [0] * len(checked)
    if real:
        sizes = [-(-checked[index][2] // alignment) * alignment for index in real]
        unit = math.gcd(*sizes)
        problem = [(*checked[index][:2], size // unit) for index, size in zip(real, sizes, strict=True)]
        for index, offset in zip(real, _pack(_with_dense_times(problem), effort), strict=True):
            offsets[index] = offset * unit
    return offsets


def max_live(buffers: Iterable[Buffer]) -> int:
    """The most bytes alive at once: no arena can be smaller."""
    changes = sorted(change for start, end, size in buffers for change in ((start, size), (end, -size)))
    live = peak = 0
    for _, size in changes:
        live += size
        peak = max(peak, live)
    return peak


def arena_size(buffers: Iterable[Buffer], offsets: Iterable[int]) -> int:
    return max((offset + buffer[2] for buffer, offset in zip(buffers, offsets, strict=True)), default=0)


def _checked(index: int, buffer: Sequence[int]) -> Buffer:
    try:
        start, end, size = map(operator.index, buffer)
    except (TypeError, ValueError):
        raise PlanError(f"buffer {index} is {buffer!r}, not three integers (start, end, size)") from None
    if end < start or size < 0:
        raise PlanError(f"buffer {index} is {buffer!r}: " + ("its size is negative" if size < 0 else "it ends first"))
    return start, end, size


def _with_dense_times(buffers: list[Buffer]) -> list[Buffer]:
    """Renumbers time by the distinct starts, which keeps exactly the same pairs alive together."""
    starts = sorted({start for start, _, _ in buffers})
    return [(bisect_left(starts, start), bisect_left(starts, end), size) for start, end, size in buffers]


def _pack(buffers: list[Buffer], effort: float) -> list[int]:
    count, bound = len(buffers), max_live(buffers)
    offsets = _single_pass(buffers)
    rounds = int(effort * _SEARCH_WORK / (count * (_POPULATION * count + _CALL_WORK)))
    fits_int64 = sum(size for _, _, size in buffers) * count < 2**62
    if arena_size(buffers, offsets) > bound and rounds and count <= _SEARCH_LIMIT and fits_int64:
        searched = _search(buffers, bound, min(rounds, count * count))
        return min(offsets, searched, key=lambda plan: arena_size(buffers, plan))
    return offsets


class _Waiting:
    """The unplaced buffers in order of start, under a tree of their earliest ends."""

    def __init__(self, buffers: list[Buffer]) -> None:
        self.order = sorted(range(len(buffers)), key=lambda i: (buffers[i][0], -buffers[i][1], -buffers[i][2]))
        self.starts = [buffers[index][0] for index in self.order]
        self.leaves = 1 << len(buffers).bit_length()
        self.ends: list[float] = [math.inf] * (2 * self.leaves)
        self.ends[self.leaves : self.leaves + len(buffers)] = [buffers[index][1] for index in self.order]
        for node in range(self.leaves - 1, 0, -1):
            self.ends[node] = min(self.ends[2 * node], self.ends[2 * node + 1])

    def take_first_within(self, start: int, end: int) -> int | None:
        ends, node = self.ends, self.leaves + bisect_left(self.starts, start)
        while ends[node] > end:
            node += 1
            node //= node & -node  # The largest subtree that begins just right of the last one.
            if node == 1:
                return None
        while node < self.leaves:
            node = 2 * node + (ends[2 * node] > end)
        found = self.order[node - self.leaves]
        earliest = math.inf
        while node and ends[node] != earliest:
            ends[node] = earliest
            earliest = min(earliest, ends[node ^ 1])
            node //= 2
        return found


def _single_pass(buffers: list[Buffer]) -> list[int]:
    """Fills the lowest level stretch of the skyline from the left, and raises what nothing fits into."""
    waiting = _Waiting(buffers)
    offsets = [0] * len(buffers)
    stretches: dict[int, tuple[int, int]] = {}  # start -> (end, height)
    start_of: dict[int, int] = {}  # end -> start
    lowest: list[tuple[int, int, int]] = []

    def add(start: int, end: int, height: int) -> None:
        if start in start_of and stretches[start_of[start]][1] == height:
            start = start_of.pop(start)
        if end in stretches and stretches[end][1] == height:
            end = stretches.pop(end)[0]
        stretches[start], start_of[end] = (end, height), start
        heapq.heappush(lowest, (height, start, end))

    add(0, max(end for _, end, _ in buffers), 0)
    while lowest:
        height, left, right = heapq.heappop(lowest)
        if stretches.get(left) != (right, height):
            continue
        del stretches[left], start_of[right]
        while left < right and (index := waiting.take_first_within(left, right)) is not None:
            start, end, size = buffers[index]
            offsets[index] = height
            add(start, end, height + size)
            if left < start:
                add(left, start, height)
            left = end
        beside = [stretches[key][1] for key in (start_of.get(left), right) if key in stretches]
        if left < right and beside:
            add(left, right, min(beside))
    return offsets


def _search(buffers: list[Buffer], bound: int, rounds: int) -> list[int]:
    """Perturbs the priorities around buffers that stick out, and keeps the change unless they stick out more."""
    starts, ends, sizes = np.array(buffers, np.int64).T
    together = (starts[:, None] < ends) & (starts < ends[:, None])
    neighbours = [np.flatnonzero(row).tolist() for row in together]
    chance = random.Random(0)
    trials = np.tile(np.log(ends - starts), (_POPULATION, 1))
    best: list[int] = []
    best_height = current_cost = math.inf
    for _ in range(rounds):
        tops = _skylines(trials, together, sizes)
        heights = tops.max(axis=1)
        if heights.min() < best_height:
            best_height, best = heights.min(), (tops[heights.argmin()] - sizes).tolist()
            if best_height == bound:
                break
        costs = np.square(np.maximum(tops - bound, 0.0)).sum(axis=1)
        if costs.min() <= current_cost:
            winner = costs.argmin()
            current_cost, priorities = costs[winner], trials[winner].copy()
            sticking_out = np.flatnonzero(tops[winner] > bound).tolist()
        trials[:] = priorities
        for trial in trials:
            for index in chance.choices(neighbours[chance.choice(sticking_out)], k=3):
                trial[index] += chance.gauss(0, 1.5)
    return best


def _skylines(priorities: Array, together: Array, sizes: Array) -> Array:
    """The top of every buffer, for each row of priorities. A key is the lowest possible offset, then the rank."""
    rows, count = priorities.shape
    dtype = np.int32 if int(sizes.sum() + 1) * count < 2**31 else np.int64
    ranks = np.argsort(np.argsort(-priorities, kind="stable")).astype(dtype)
    overlaps, steps, placed = together.astype(dtype), (sizes * count).astype(dtype), np.iinfo(dtype).max
    keys, tops = ranks.copy(), np.empty_like(ranks)
    flat_keys, flat_ranks, flat_tops = keys.ravel(), ranks.ravel(), tops.ravel()
    row_starts = np.arange(rows) * count
    for _ in range(count):
        chosen = keys.argmin(axis=1)
        cells = chosen + row_starts
        flat_tops[cells] = top = flat_keys[cells] - flat_ranks[cells] + steps[chosen]
        flat_keys[cells] = placed
        raised = overlaps.take(chosen, axis=0)
        raised *= top[:, None]
        raised += ranks
        np.maximum(keys, raised, out=keys)
    return np.asarray(tops // count, np.int64)
