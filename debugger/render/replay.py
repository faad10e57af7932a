"""A replay, for people."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from eagerdbg.analysis.explain.wording import line_of, number, plural
from eagerdbg.analysis.replay import OpError, Replay, Trial
from eagerdbg.analysis.replay.findings import Finiteness
from eagerdbg.render.console import labelled, plain
from eagerdbg.render.explanation import render_site
from eagerdbg.render.lint import KINDS

_STYLES = {"precision": "bold red", "formula": "bold red", "unknown": "bold yellow"}
_LAST_OPS = 6


def render_replay(result: Replay) -> RenderableType:
    verdict = "unknown: " if result.verdict == "unknown" else ""
    headline = plain(verdict + result.summary, _STYLES.get(result.verdict, "bold green"))
    rows = list(_rows(result))
    return Group(headline, labelled(rows)) if rows else headline


def _rows(result: Replay) -> Iterator[tuple[str, RenderableType]]:
    if result.execution is not None:
        yield "line", render_site(result.execution.site)
    if result.ops:
        yield "ops", _table(result)
    if result.rewrite is not None:
        yield from _trial(result.rewrite)
    for position, note in enumerate(result.notes):
        yield "" if position else "also", plain(note, "dim")
    if result.advice:
        yield "try", plain(result.advice)


def _table(result: Replay) -> RenderableType:
    first, element = result.first_beyond_tolerance, f" at {list(result.position)}" if result.position else ""
    table = Table(box=None, padding=(0, 2, 0, 0), pad_edge=False, header_style="dim")
    for title in ("index", "op", "line", f"recorded{element}", "in float64", "error", ""):
        table.add_column(plain(title), overflow="fold")
    shown = [op for op in result.ops[:-_LAST_OPS] if op is first] + result.ops[-_LAST_OPS:]
    for op in shown:
        site, values = (
            op.execution.site,
            ("" if each is None else number(each) for each in (op.recorded, op.in_float64)),
        )
        name = site.name + " (backward)" * bool(site.derivative) + " (by its framework)" * op.by_framework
        cells = [op.execution.index, name, line_of(site.stack), *values, f"{op.error:.1e}", _remark(op, op is first)]
        table.add_row(*map(plain, cells), style="yellow" if op is first else "")
    more = [plain(f"{len(shown)} of {len(result.ops)} replayed ops; --json lists all", "dim")]
    return Group(table, *more * (len(shown) < len(result.ops)))


def _remark(op: OpError, is_first: bool) -> str:
    remarks = [f"{plural(op.lost, 'element')} lost"] * bool(op.lost) + ["<- first beyond tolerance"] * is_first
    return " ".join(remarks)


def _trial(trial: Trial) -> Iterator[tuple[str, RenderableType]]:
    yield "now", Text.assemble(plain(trial.pattern), plain(_outcome(trial.before), "red"))
    outcome = plain(_outcome(trial.after), "green" if trial.after and all(trial.after) else "red")
    yield "fix", Text.assemble(plain(trial.fix, "bold"), outcome, plain(f"  ({KINDS[trial.kind]})", "dim"))
    if trial.after is None:
        yield "", plain("not tested: the formula's operands were not kept; --mode full-tensor keeps them", "dim")


def _outcome(finite: Finiteness | None) -> str:
    if finite is None:
        return ""
    if finite.value == finite.gradient:
        return f"  value and gradient {'' if finite.value else 'not '}finite"
    return "  value finite, gradient not finite" if finite.value else "  value not finite, gradient finite"
