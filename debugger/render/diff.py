"""A comparison of two runs, for people."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from eagerdbg.analysis.diff import Difference, Growth
from eagerdbg.analysis.wording import op_phrase
from eagerdbg.render.console import plain
from eagerdbg.render.explanation import Row, render_site, render_verdict, under_one_label

_MODULES = 10
_NO_ONE_OP = ("length", "rounding", "unsynchronised")  # Kinds whose place only shows where to look.


def render_diff(difference: Difference) -> RenderableType:
    return render_verdict(difference.verdict, _headline(difference), list(_rows(difference)))


def _headline(difference: Difference) -> str:
    a, b = difference.a, difference.b
    if a is None or b is None:
        return f"{difference.verdict}: {difference.reason}"
    step = f"step {a.step}" if a.step == b.step else f"step {a.step} of A and step {b.step} of B"
    at_one_op = difference.kind not in _NO_ONE_OP and a.site.name == b.site.name
    return f"different from {step}, in {op_phrase(b.site)}" if at_one_op else f"different from {step}"


def _rows(difference: Difference) -> Iterator[Row]:
    ranks = zip("AB", difference.ranks, strict=True)
    if told := ", ".join(f"{label} is rank {rank}" for label, rank in ranks if rank is not None):
        yield "ranks", plain(told)
    settings = (f"{name}: {ours} in A, {theirs} in B" for name, ours, theirs in difference.settings)
    yield from under_one_label("settings", (plain(setting, "yellow") for setting in settings))
    for label, place in (("A", difference.a), ("B", difference.b)):
        if place is not None:
            op = plain(f"  {place.site.op_type or 'first used by execution'} #{place.index}", "dim")
            yield label, Text("\n").join([render_site(place.site), op])
    if difference.a is not None:
        yield "why", plain(difference.reason)
    if difference.fix:
        yield "fix" if difference.verdict == "different" else "try", plain(difference.fix, "green")
    yield from under_one_label("also", (plain(note, "dim") for note in difference.notes))
    yield from under_one_label("growth", _growth(difference))


def _growth(difference: Difference) -> Iterator[RenderableType]:
    if modules := [growth for growth in difference.by_module if growth.largest_error or growth.differing]:
        yield _table("module", modules[:_MODULES])
    if len(modules) > _MODULES:
        yield plain(f"{_MODULES} of {len(modules):,} modules that differ; --json lists them all", "dim")
    if difference.by_step:
        yield _table("step", difference.by_step)


def _table(unit: str, rows: list[Growth]) -> Table:
    has_losses = any(growth.loss_a is not None for growth in rows)
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column(unit)
    for title in ["ops that differ", "median error", "largest error", *(["loss A", "loss B"] if has_losses else [])]:
        table.add_column(title, justify="right")
    for growth in rows:
        errors = [_number(error, ".1e") for error in (growth.median_error, growth.largest_error)]
        losses = [_number(loss, ".7g") for loss in (growth.loss_a, growth.loss_b) if has_losses]
        table.add_row(*map(plain, [growth.where, f"{growth.differing:,} of {growth.ops:,}", *errors, *losses]))
    return table


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
