"""A memory report, for people."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from eagerdbg.analysis.memory import Buffer, DeviceMemory, GrowingGraph, MemoryReport, Pile, Pinned, Share, UnusedGraph
from eagerdbg.analysis.wording import line_of, op_at_line, op_phrase
from eagerdbg.log.layout import Owner
from eagerdbg.render.console import file_line, labelled, plain
from eagerdbg.render.explanation import render_site
from eagerdbg.text import plural, short_device
from eagerdbg.trace.model import Site, Stack

DEFAULT_TOP = 5
_BARS = "▁▂▃▄▅▆▇█"
_POINTS_PER_BAR = 2
_ROUNDS = {"step": "steps from step", "call": "calls of the model in step", "turn": "turns of a loop in step"}

_Row = tuple[str, RenderableType]


class _Entry(NamedTuple):
    """A line of one of the lists."""

    nbytes: int
    words: list[str]
    buffers: int | None = None


def size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{nbytes:,.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1024
    return f"{nbytes:,.1f} TiB"


def render_memory(report: MemoryReport, top: int = DEFAULT_TOP) -> RenderableType:
    """`top` is the length of each list."""
    blocks: list[RenderableType] = []
    for device in report.devices:
        blocks += [_headline(device, report), labelled(_rows(device, report, top))]
    if report.caveats:
        blocks.append(labelled(("note", plain(caveat, "yellow")) for caveat in report.caveats))
    return Group(*blocks)


def _headline(device: DeviceMemory, report: MemoryReport) -> Text:
    peak = f"{'inferred peak' if report.inferred else 'peak'} {size(device.peak_bytes)}"
    on = f" on {short_device(device.device)}" if device.device else ""
    rank = "" if report.rank is None else f" of rank {report.rank}"
    place = device.peak
    return plain(f"{peak}{on}{rank} in step {place.step}, at {op_phrase(place.site)} (#{place.index})", "bold")


def _rows(device: DeviceMemory, report: MemoryReport, top: int) -> Iterator[_Row]:
    yield "line", render_site(device.peak.site)
    yield "timeline", _timeline(device)
    if not report.inferred:
        yield from _kept_too_long(device, top)
    if device is report.main:
        yield from (("no detach", _growing_graph(graph)) for graph in report.growing_graphs[:top])
    yield from _alive_at_peak(device, top)
    plan = device.plan
    ratio = f", {plan.nbytes / device.peak_bytes:.2f} times the peak" if device.peak_bytes else ""
    planned = f"for the {plural(plan.buffers, 'buffer')} of #{plan.first} to #{plan.last}"
    yield "arena", plain(f"{size(plan.nbytes)}{ratio}, {planned}")
    if not report.inferred:
        yield "needed", plain(f"{size(device.needed_bytes)} if each buffer were freed right after its last use")


def _kept_too_long(device: DeviceMemory, top: int) -> Iterator[_Row]:
    if not device.piles and not device.pinned:
        yield "piles up", plain("no tensors", "green")
    pinned_sites = {pinned.base.place.site for pinned in device.pinned}  # Their pile is the lesser half of the story.
    piles = [pile for pile in device.piles if pile.oldest.place.site not in pinned_sites]
    yield from (("piles up", _pile(pile)) for pile in piles[:top])
    yield from _rest(piles[top:])
    yield from (("pinned", _pinned(pinned)) for pinned in device.pinned[:top])
    yield from _rest(device.pinned[top:])
    yield from (("no backward", _unused_graph(graph)) for graph in device.unused_graphs[:top])


def _alive_at_peak(device: DeviceMemory, top: int) -> Iterator[_Row]:
    def entry(share: Share, *words: str) -> _Entry:
        return _Entry(share.nbytes, [*words], share.buffers)

    peak = device.peak_bytes
    kinds = [entry(each, "modules' buffers" if each.label == "buffers" else each.label) for each in device.by_kind]
    yield "by kind", _table(kinds, peak, len(kinds), "kind")
    lines = [entry(each, each.label, each.example.place.site.stack.telling_frame.code) for each in device.by_line[:top]]
    yield "by line", _table(lines, peak, len(device.by_line), "line")
    if any(each.label for each in device.by_module):
        modules = [entry(each, _module(each.label)) for each in device.by_module[:top]]
        yield "by module", _table(modules, peak, len(device.by_module), "module")
    largest = [_Entry(each.nbytes, [str(each.spec), _origin(each)]) for each in device.largest[:top]]
    yield "largest", _table(largest, peak, device.alive, "buffer")


def _table(entries: Sequence[_Entry], peak: int, total: int, noun: str) -> RenderableType:
    table = Table.grid(padding=(0, 2))
    for entry in entries:
        count = [] if entry.buffers is None else [plural(entry.buffers, "buffer")]
        numbers = [size(entry.nbytes), f"{entry.nbytes / peak:.0%}", *count]
        while len(table.columns) < len(numbers):
            table.add_column(justify="right", no_wrap=True)
        table.add_row(*map(plain, [*numbers, *entry.words]))
    return table if len(entries) == total else Group(table, plain(f"{len(entries)} of {plural(total, noun)}", "dim"))


def _module(path: str) -> str:
    """The layers of a `Sequential` are called 0, 1 and so on, which alone would read as a count."""
    return f"module {path}" if path.isdecimal() else path or "(none)"


def _origin(buffer: Buffer) -> str:
    site = buffer.place.site
    made = op_at_line(site) if site.op_type else f"first seen at {line_of(site.stack)}"
    return buffer.name or made + (f" ({_module(buffer.module)})" if buffer.module else "")


def _timeline(device: DeviceMemory) -> Text:
    sizes = [moment.nbytes for moment in device.timeline]
    tops = [max(sizes[at : at + _POINTS_PER_BAR]) for at in range(0, len(sizes), _POINTS_PER_BAR)]
    bars = "".join(_BARS[each * (len(_BARS) - 1) // max(device.peak_bytes, 1)] for each in tops)
    first, last = device.steps
    return Text.assemble((bars, "cyan"), (f"  step {first}" if first == last else f"  steps {first} to {last}", "dim"))


def _pile(pile: Pile) -> Text:
    oldest = pile.oldest
    growth = f"{size(pile.nbytes / pile.rounds)} more with each {pile.unit}"
    what = f"{growth}, {size(pile.nbytes)} over {pile.rounds:,} {_ROUNDS[pile.unit]} {oldest.place.step}"
    kept = f"the {oldest.spec if oldest.spec.shape else 'number'} from {_origin(oldest)} {_how_kept(pile)}"
    return _leak(what, kept, (pile.holder_place or oldest.place).site, pile.fix)


def _how_kept(pile: Pile) -> str:
    saved = f"the results of {plural(pile.upstream, 'earlier op')}"
    match pile.holder:
        case "running total":
            return f"is kept{f', with {saved},' if pile.upstream else ''} by the autograd graph that grows here"
        case "graph":
            beside = f"with {saved}" if pile.upstream else "whose nodes are not counted"
            return f"is kept, and seems to hold its autograd graph, {beside}"
        case "retained graph":
            return "is kept in an autograd graph that each backward pass follows through all the earlier steps"
        case "gradient graph":
            return "is kept in the autograd graph that a backward pass made of itself"
        case "concat":
            return "is copied into a longer one each time"
    return "is kept, and was detached here" if pile.holder_place else "is kept"


def _unused_graph(graph: UnusedGraph) -> Text:
    largest, call = graph.largest, graph.largest.place.site.stack.calling_frame
    what = f"{size(graph.nbytes)} of the peak is saved for a backward pass that never comes"
    kept = f"the {largest.spec} from {_origin(largest)}"
    kept += f", and {plural(graph.buffers - 1, 'other buffer')}" if graph.buffers > 1 else ""
    return _leak(what, kept, replace(largest.place.site, stack=Stack((call,))), graph.fix)


def _growing_graph(graph: GrowingGraph) -> Text:
    what = f"the autograd graph grows in {plural(graph.steps, 'step')} from step {graph.place.step}"
    kept = "this value is carried from step to step with its graph, whose nodes are not counted"
    return _leak(what, kept, graph.place.site, graph.fix)


def _pinned(pinned: Pinned) -> Text:
    what = f"{size(pinned.nbytes)} in {plural(pinned.buffers, 'buffer')}, for {size(pinned.view_bytes)} of views"
    kept = f"the {pinned.base.spec} from {_origin(pinned.base)} lives on, with only this view in use"
    return _leak(what, kept, pinned.view.place.site, pinned.fix)


def _leak(what: str, kept: str, site: Site, fix: str) -> Text:
    lines = [plain(what, "bold yellow"), plain(kept), render_site(site)]
    own_frames = [frame for frame in site.stack.frames if frame.owner is Owner.USER]
    if len(own_frames) > 1:  # A function that returns a tensor is seldom the one that keeps it.
        caller = own_frames[-2]
        lines.append(plain(f"called from {file_line(caller.file, caller.line)}  {caller.code}", "dim"))
    return Text("\n").join([*lines, plain(f"fix: {fix}", "green")])


def _rest(hidden: Sequence[Pile | Pinned]) -> Iterator[_Row]:
    if hidden:
        yield "", plain(f"and {len(hidden):,} more, with {size(sum(each.nbytes for each in hidden))}", "dim")
