"""A memory report, for people."""

from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from eagerdbg.analysis.memory import Buffer, DeviceMemory, MemoryReport, Pile, Pinned, Share
from eagerdbg.analysis.wording import line_of, op_phrase, plural
from eagerdbg.render.console import labelled, plain
from eagerdbg.render.explanation import render_site

DEFAULT_TOP = 5
_BARS = "▁▂▃▄▅▆▇█"
_POINTS_PER_BAR = 2

Row = tuple[str, RenderableType]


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
        blocks += [_headline(device, report), labelled(_rows(device, report.inferred, top))]
    if report.caveats:
        blocks.append(labelled(("note", plain(caveat, "yellow")) for caveat in report.caveats))
    return Group(*blocks)


def _headline(device: DeviceMemory, report: MemoryReport) -> Text:
    peak = f"{'inferred peak' if report.inferred else 'peak'} {size(device.peak_bytes)}"
    where = (f" on {device.device}" if device.device else "") + (
        "" if report.rank is None else f" of rank {report.rank}"
    )
    place = device.peak
    return plain(f"{peak}{where} in step {place.step}, at {op_phrase(place.site)} (#{place.index})", "bold")


def _rows(device: DeviceMemory, inferred: bool, top: int) -> Iterator[Row]:
    yield "line", render_site(device.peak.site)
    yield "timeline", _timeline(device)
    piles = [
        pile for pile in device.piles if all(pile.oldest.place.site is not x.base.place.site for x in device.pinned)
    ]
    for pile in piles[:top]:
        yield "piles up", _pile(pile)
    yield from _rest(piles[top:])
    for pinned in device.pinned[:top]:
        yield "pinned", _pinned(pinned)
    yield from _rest(device.pinned[top:])

    def shares(found: Sequence[Share], cells: list[list[str]], noun: str) -> RenderableType:
        rows = [(each.nbytes, plural(each.buffers, "buffer"), *rest) for each, rest in zip(found, cells, strict=False)]
        return _table(rows, device.peak_bytes, len(found), noun)

    yield "by kind", shares(device.by_kind, [[each.label] for each in device.by_kind], "kinds")
    yield "by line", shares(device.by_line, [[x.label, _code(x.example)] for x in device.by_line[:top]], "lines")
    if any(each.label for each in device.by_module):
        yield "by module", shares(device.by_module, [[x.label or "(none)"] for x in device.by_module[:top]], "modules")
    largest = [(each.nbytes, "", str(each.spec), _origin(each)) for each in device.largest[:top]]
    yield "largest", _table(largest, device.peak_bytes, device.alive, "buffers")
    plan = device.plan
    ratio = f", {plan.nbytes / device.peak_bytes:.2f} times the peak" if device.peak_bytes else ""
    yield (
        "arena",
        plain(f"{size(plan.nbytes)}{ratio}, for the {plural(plan.buffers, 'buffer')} of #{plan.first} to #{plan.last}"),
    )
    if not inferred:
        yield "needed", plain(f"{size(device.needed_bytes)} if each buffer were freed right after its last use")


def _table(rows: Sequence[Sequence[Any]], peak: int, total: int, noun: str) -> RenderableType:
    """Each row is a size, a count and some words."""
    table = Table.grid(padding=(0, 2))
    has_counts = any(row[1] for row in rows)
    for _ in range(2 + has_counts):
        table.add_column(justify="right", no_wrap=True)
    for nbytes, count, *words in rows:
        numbers = [size(nbytes), f"{nbytes / peak:.0%}", *[count] * has_counts]
        table.add_row(*map(plain, [*numbers, *words]))
    return table if len(rows) == total else Group(table, plain(f"{len(rows)} of {total:,} {noun}", "dim"))


def _code(buffer: Buffer) -> str:
    stack = buffer.place.site.stack
    return (stack.model_frame or stack.user_frame).code


def _origin(buffer: Buffer) -> str:
    site = buffer.place.site
    made = f"{op_phrase(site) if site.op_type else 'first seen'} at {line_of(site.stack)}"
    return buffer.name or made + (f" ({buffer.module})" if buffer.module else "")


def _timeline(device: DeviceMemory) -> Text:
    sizes = [moment.nbytes for moment in device.timeline]
    tops = [max(sizes[at : at + _POINTS_PER_BAR]) for at in range(0, len(sizes), _POINTS_PER_BAR)]
    bars = "".join(_BARS[each * (len(_BARS) - 1) // max(device.peak_bytes, 1)] for each in tops)
    first, last = device.steps
    return Text.assemble((bars, "cyan"), (f"  step {first}" if first == last else f"  steps {first} to {last}", "dim"))


def _pile(pile: Pile) -> Text:
    rounds = f"{pile.rounds:,} steps from step {pile.oldest.place.step}"
    if pile.unit == "call":
        rounds = f"{pile.rounds:,} calls of the model in step {pile.oldest.place.step}"
    what = f"{size(pile.nbytes / pile.rounds)} more with each {pile.unit}, {size(pile.nbytes)} over {rounds}"
    kept = f"the {pile.oldest.spec} from {_origin(pile.oldest)} is kept"
    if pile.attached:
        saved = f"with the results of {plural(pile.upstream, 'earlier op')}"
        kept += f", and seems to hold its autograd graph, {saved if pile.upstream else 'whose nodes are not counted'}"
    return Text("\n").join(
        [plain(what, "bold yellow"), plain(kept), render_site(pile.oldest.place.site), _fix(pile.fix)]
    )


def _pinned(pinned: Pinned) -> Text:
    what = f"{size(pinned.nbytes)} in {plural(pinned.buffers, 'buffer')}, for {size(pinned.view_bytes)} of views"
    kept = f"the {pinned.base.spec} from {_origin(pinned.base)} lives on, with only this view in use"
    lines = [plain(what, "bold yellow"), plain(kept), render_site(pinned.view.place.site), _fix(pinned.fix)]
    return Text("\n").join(lines)


def _fix(text: str) -> Text:
    return plain(f"fix: {text}", "green")


def _rest(hidden: Sequence[Pile | Pinned]) -> Iterator[Row]:
    if hidden:
        yield "", plain(f"and {len(hidden):,} more, with {size(sum(each.nbytes for each in hidden))}", "dim")
