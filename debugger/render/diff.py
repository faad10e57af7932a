"""A comparison of two runs, for people."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from eagerdbg.analysis.diff import Difference, Growth
from eagerdbg.analysis.wording import op_phrase
from eagerdbg.render.console import VERDICT_STYLES, labelled, plain
from eagerdbg.render.explanation import render_site

_MODULES = 10


def render_diff(difference: Difference) -> RenderableType:
    headline = plain(_headline(difference), VERDICT_STYLES.get(difference.verdict, "bold green"))
    rows = list(_rows(difference))
    return Group(headline, labelled(rows)) if rows else headline


def _headline(difference: Difference) -> str:
    a, b = difference.a, difference.b
    if a is None or b is None:
        return f"{difference.verdict}: {difference.reason}"
    step = f"step {a.step}" if a.step == b.step else f"step {a.step} of A and step {b.step} of B"
    return f"different from {step}" + (
        "" if difference.kind == "length" else f", at {op_phrase(b.site)}" * (a.site.name == b.site.name)
    )


def _rows(difference: Difference) -> Iterator[tuple[str, RenderableType]]:
    if difference.ranks != (None, None):
        ranks = [
            f"{label} is rank {rank}" for label, rank in zip("AB", difference.ranks, strict=True) if rank is not None
        ]
        yield "ranks", plain(", ".join(ranks))
    for position, setting in enumerate(difference.settings):
        yield "" if position else "settings", plain(f"{setting.name}: {setting.a} in A, {setting.b} in B", "yellow")
    for label, place in (("A", difference.a), ("B", difference.b)):
        if place is not None:
            op = plain(f"  {place.site.op_type or 'first used by execution'} #{place.index}", "dim")
            yield label, Text("\n").join([render_site(place.site), op])
    if difference.a is not None:
        yield "why", plain(difference.reason)
    if difference.fix:
        yield "fix" if difference.verdict == "different" else "try", plain(difference.fix, "green")
    for position, note in enumerate(difference.notes):
        yield "" if position else "also", plain(note, "dim")
    if modules := [growth for growth in difference.by_module if growth.largest_error or growth.differing]:
        yield "growth", _table("module", modules[:_MODULES])
        if len(modules) > _MODULES:
            yield "", plain(f"{_MODULES} of {len(modules):,} modules that differ; --json lists them all", "dim")
    if difference.by_step:
        yield "" if modules else "growth", _table("step", difference.by_step)


def _table(unit: str, rows: list[Growth]) -> Table:
    losses = any(growth.loss_a is not None for growth in rows)
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column(unit)
    for title in ("ops that differ", "median error", "largest error", *(("loss A", "loss B") * losses)):
        table.add_column(title, justify="right")
    for growth in rows:
        errors = [_number(error, ".1e") for error in (growth.median_error, growth.largest_error)]
        loss = [_number(loss, ".7g") for loss in (growth.loss_a, growth.loss_b)] * losses
        table.add_row(*map(plain, [growth.where, f"{growth.differing:,} of {growth.ops:,}", *errors, *loss]))
    return table


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
