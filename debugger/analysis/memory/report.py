"""The peak on each device, what is alive at it, and what an arena would need."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import numpy as np

from eagerdbg.analysis.bulk import blocks, groups
from eagerdbg.analysis.computations import has_compiled_regions
from eagerdbg.analysis.memory.buffers import Buffers
from eagerdbg.analysis.memory.chains import find_growing_graphs
from eagerdbg.analysis.memory.findings import Buffer, DeviceMemory, MemoryReport, Moment, Pile, Plan, Share
from eagerdbg.analysis.memory.lifetimes import Rows
from eagerdbg.analysis.memory.piles import find_piles
from eagerdbg.analysis.memory.unused import find_unused_graphs
from eagerdbg.analysis.memory.views import find_pinned
from eagerdbg.analysis.places import Place
from eagerdbg.analysis.wording import line_of
from eagerdbg.engine.arena import arena_size, plan_arena
from eagerdbg.errors import EagerdbgError
from eagerdbg.text import parse_steps, plural
from eagerdbg.trace.columns import Column
from eagerdbg.trace.processes import working_processes
from eagerdbg.trace.trace import Trace

TIMELINE_POINTS = 120
LARGEST = 20
MAX_PLANNED = 30_000  # Buffers. Of a step with more, those nearest the peak are planned.
_PLANNING_EFFORT = 0.02
_NOTABLE_SHARE = 100  # What is kept for too long is reported from one part in this many of the peak,
_NOTABLE_GROWTH = 1024  # or if it grows by this many bytes a round.
_UNUSED_SHARE = 10  # A graph that nothing uses does no harm but at the peak, and so is reported from one part in this.
_COLLECTION_SHARE = 4  # The same for what a step collects and then uses.
_NUMBER_BYTES = 16  # A list of detached losses is no leak, however small the rest of the program is.


def memory(trace: Trace, step: str | int | None = None, device: str | None = None, top: int = 0) -> MemoryReport:
    """`step` is one step or a range such as "10:20", in which to look for the peak.

    The LARGEST largest buffers are described, or the `top` largest if that is more.
    """
    if not len(trace) or not len(trace.tensors["id"]):
        raise EagerdbgError(f"{trace.folder} has no tensors to measure")
    rows, buffers = _rows_of_steps(trace, step), Buffers(trace)
    devices = [_device_memory(buffers, name, rows, max(top, LARGEST)) for name in _choose_devices(buffers, device)]
    devices.sort(key=_urgency)
    totals = {_line(pile.running_total) for each in devices for pile in each.piles if pile.running_total}
    graphs = [graph for graph in find_growing_graphs(trace) if _line(graph.place) not in totals]
    return MemoryReport(devices, graphs, buffers.inferred, _caveats(buffers), trace.rank)


def memory_run(
    traces: Sequence[Trace], step: str | int | None = None, device: str | None = None, top: int = 0
) -> MemoryReport:
    """Of the rank with the highest peak, which is the one that runs out. Without ranks, of the main process."""
    working = working_processes(traces)
    reports, refusals = [], []
    for trace in [each for each in working if each.rank is not None] or working[:1]:
        try:
            reports.append(memory(trace, step, device, top))
        except EagerdbgError as refusal:  # Another rank may have this device, or have reached this step.
            refusals.append(refusal)
    if not reports:
        raise refusals[0]
    highest = min(reports, key=lambda report: _urgency(report.main))
    if len(reports) == 1:
        return highest
    note = f"rank {highest.rank} has the highest peak of the {len(reports)} measured: --rank shows another"
    return replace(highest, caveats=[*highest.caveats, note])


def _urgency(memory: DeviceMemory) -> tuple[bool, int]:
    """Accelerators first, and then by their peaks."""
    return "cpu" in memory.device.lower() or not memory.device, -memory.peak_bytes


def _choose_devices(buffers: Buffers, wanted: str | None) -> list[str]:
    """The one of this name, or else all that have it as part of theirs."""
    names = [name for name in buffers.devices if name != "meta"]
    names = [name for name in names if any(buffers.bytes_on(name, block).any() for block in blocks(len(buffers)))]
    if not names:
        advice = ": have TensorFlow dump it with tensor_debug_mode SHAPE or FULL_HEALTH" if buffers.inferred else ""
        raise EagerdbgError(f"{buffers.trace.folder} has no tensor of a known size{advice}")
    if wanted is None:
        return names
    chosen = [name for name in names if wanted.lower() in name.lower()]
    if not chosen:
        raise EagerdbgError(f"no tensor is on a device {wanted!r}: the trace has {', '.join(names)}")
    return [name for name in chosen if name.lower() == wanted.lower()] or chosen


def _rows_of_steps(trace: Trace, step: str | int | None) -> Rows:
    if step is None:
        return slice(None)
    first, end = parse_steps(str(step))
    steps = trace.ops["step"]
    rows = np.flatnonzero((steps >= first) & (steps < end))
    if not len(rows):
        raise EagerdbgError(f"no step {step} was recorded: the trace has steps from {steps.min()} to {steps.max()}")
    return slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] < len(rows) else rows


def _device_memory(buffers: Buffers, device: str, rows: Rows, top: int) -> DeviceMemory:
    trace = buffers.trace
    needed = _live_bytes(buffers, device, lambda at: np.minimum(buffers.last_use[at] + 1, buffers.end[at]))[rows].max()
    timeline = _timeline(trace, rows, _live_bytes(buffers, device, lambda at: buffers.end[at])[rows])
    peak = max(timeline, key=lambda moment: moment.nbytes)
    row = int(trace.rows_of(np.array([peak.index_])).item())
    alive = buffers.alive_in(device, row, row + 1)
    # Lifetimes that end at the last read cannot show what is kept for too long.
    piles, pinned = ([], []) if buffers.inferred else (find_piles(buffers, device), find_pinned(buffers, alive, row))
    unused = [] if any(pile.attached for pile in piles) else find_unused_graphs(buffers, alive, row)
    parts = _alike(buffers, alive)
    largest = alive[np.argsort(-buffers.nbytes(alive), kind="stable")[:top]]
    notable, steps = peak.nbytes // _NOTABLE_SHARE, trace.ops["step"][rows]
    return DeviceMemory(
        device=device,
        peak_bytes=peak.nbytes,
        peak=Place.of(trace.execution_at(row)),
        alive=len(alive),
        by_kind=_shares(parts, lambda each: each.kind, lambda each: each.kind),
        by_line=_shares(parts, lambda each: _line(each.place), lambda each: line_of(each.place.site.stack)),
        by_module=_shares(parts, lambda each: each.module, lambda each: each.module),
        largest=[buffers.describe(each) for each in largest.tolist()],
        needed_bytes=int(needed),
        plan=_plan(buffers, device, row),
        timeline=timeline,
        steps=(int(steps[0]), int(steps[-1])),
        piles=[each for each in piles if _is_notable(each, peak.nbytes)],
        pinned=[each for each in pinned if each.nbytes >= notable],
        unused_graphs=[each for each in unused if each.nbytes * _UNUSED_SHARE >= peak.nbytes],
    )


def _is_notable(pile: Pile, peak: int) -> bool:
    if pile.is_read_later and pile.unit != "step" and not pile.attached:  # A rollout, or a list of weights.
        return pile.unit == "call" and pile.nbytes * _COLLECTION_SHARE >= peak
    is_large = pile.nbytes >= min(pile.rounds * _NOTABLE_GROWTH, peak // _NOTABLE_SHARE)
    return pile.attached or (is_large and pile.nbytes > max(pile.buffers, pile.rounds) * _NUMBER_BYTES)


def _live_bytes(buffers: Buffers, device: str, end_of: Callable[[slice], Column]) -> Column:
    """At each op, once it has made its results and while it still holds its operands."""
    changes = np.zeros(len(buffers.trace) + 2, np.int64)
    for block in blocks(len(buffers)):
        nbytes = buffers.bytes_on(device, block)
        np.add.at(changes, buffers.start[block], nbytes)
        np.subtract.at(changes, end_of(block), nbytes)
    return np.cumsum(changes, out=changes)[: len(buffers.trace)]


def _alike(buffers: Buffers, alive: Column) -> list[Share]:
    """Buffers with the same maker, role and name have the same line, kind and module, so one stands for all."""
    traits = np.stack([buffers.maker(alive), buffers.name[alive], buffers.role[alive]], axis=1)
    keys = np.unique(traits, axis=0, return_inverse=True)[1].ravel()
    return [
        Share("", int(buffers.nbytes(each).sum()), len(each), buffers.describe(int(each[-1])))
        for each in groups(keys, alive)
    ]


def _line(place: Place) -> tuple[str, int]:
    frame = place.site.stack.telling_frame
    return frame.file, frame.line


def _shares(parts: Sequence[Share], key: Callable[[Buffer], Hashable], label: Callable[[Buffer], str]) -> list[Share]:
    shares: dict[Hashable, Share] = {}
    for part in sorted(parts, key=lambda part: -part.nbytes):
        share = shares.get(key(part.example)) or Share(label(part.example), 0, 0, part.example)
        shares[key(part.example)] = share._replace(
            nbytes=share.nbytes + part.nbytes, buffers=share.buffers + part.buffers
        )
    return sorted(shares.values(), key=lambda share: -share.nbytes)


def _plan(buffers: Buffers, device: str, row: int) -> Plan:
    """For the step of the peak. What lives through all of it needs no planning, and lies at the bottom."""
    bounds = np.append(buffers.trace.step_starts, len(buffers.trace))
    position = np.searchsorted(bounds, row, side="right")
    first, end = bounds[position - 1 : position + 1].tolist()
    among = buffers.alive_in(device, first, end)
    while True:
        among = among[(buffers.start[among] < end) & (buffers.end[among] > first)]
        starts, ends = np.maximum(buffers.start[among], first), np.minimum(buffers.end[among], end)
        passing = ends - starts < end - first
        if np.count_nonzero(passing) <= MAX_PLANNED:
            break
        first, end = (first + row + 1) // 2, (row + 1 + end) // 2
    sizes = buffers.nbytes(among)
    triples = list(zip(starts[passing].tolist(), ends[passing].tolist(), sizes[passing].tolist(), strict=True))
    nbytes = int(sizes[~passing].sum()) + arena_size(triples, plan_arena(triples, effort=_PLANNING_EFFORT))
    return Plan(nbytes, len(among), *buffers.trace.ops["index"][[first, end - 1]].tolist())


def _timeline(trace: Trace, rows: Rows, live: Column) -> list[Moment]:
    indexes, steps = trace.ops["index"][rows], trace.ops["step"][rows]
    edges = np.unique(np.linspace(0, len(live), TIMELINE_POINTS + 1).astype(np.int64)).tolist()
    tops = [first + int(live[first:end].argmax()) for first, end in itertools.pairwise(edges)]
    return [Moment(int(indexes[at]), int(steps[at]), int(live[at])) for at in tops]


def _caveats(buffers: Buffers) -> list[str]:
    trace, caveats = buffers.trace, []
    if buffers.inferred:
        caveats.append(
            "lifetimes are inferred from last reads, since the trace has no frees: the program may have held tensors "
            "for longer, and views count as copies. `eagerdbg run` records when each is freed"
        )
        if unsized := int(np.count_nonzero(buffers.nbytes(slice(None)) == 0)):
            caveats.append(f"left out as empty or of unknown size: {plural(unsized, 'tensor')}")
    if trace.has_gaps:
        caveats.append(
            "some steps are not in the trace: the peak may lie in them, and what they allocated counts only if a "
            "recorded op uses it. Record without --steps, --every, --keep-steps and --watch, within --budget"
        )
    if has_compiled_regions(trace):
        caveats.append("the temporaries inside compiled code are not counted: `eagerdbg run --eager` runs it op by op")
    return [*caveats, *trace.losses]
