"""A replay, for people."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from eagerdbg.analysis.lint.matches import is_written_by_hand
from eagerdbg.analysis.replay import OpError, Replay, Trial
from eagerdbg.analysis.replay.findings import Finiteness, is_upstream_gradient
from eagerdbg.analysis.wording import line_of, number, plural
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
    if result.first_beyond_tolerance and result.verdict in ("precision", "finite"):
        yield "lost", plain(_loss(result.first_beyond_tolerance))
    if result.rewrite is not None:
        yield from _trial(result.rewrite)
    for position, note in enumerate(result.notes):
        yield "" if position else "also", plain(note, "dim")
    if result.advice:
        yield "try", plain(result.advice)


def _table(result: Replay) -> RenderableType:
    first = result.first_beyond_tolerance
    table = Table(box=None, padding=(0, 2, 0, 0), pad_edge=False, header_style="dim")
    for title in ("op", "line", "recorded", "in float64", "error"):
        table.add_column(plain(title), overflow="fold", no_wrap=title not in ("op", "line"))
    telling = [op for op in result.ops if not is_upstream_gradient(op.execution, result.ops[-1].execution)][-_LAST_OPS:]
    shown = [op for op in result.ops if op is first or op in telling]
    for op in shown:
        site = op.execution.site
        values = ("" if each is None else number(each) for each in (op.recorded, op.in_float64))
        cells = [
            f"#{op.execution.index} {site.name}",
            line_of(site.own_stack if is_written_by_hand(site) else site.stack),
            *values,
            f"{op.error:.1e}",
        ]
        table.add_row(*map(plain, cells), style="yellow" if op is first else "")
    return Group(table, plain("; ".join(_legend(result, shown)), "dim"))


def _legend(result: Replay, shown: list[OpError]) -> Iterator[str]:
    yield f"{len(shown)} of {plural(len(result.ops), 'replayed op')}"
    if result.position:
        yield f"the values lead to element {list(result.position)}"
    if foreign := dict.fromkeys(op.execution.site.name for op in result.ops if op.by_framework):
        yield f"{', '.join(foreign)} ran in the framework"


def _loss(op: OpError) -> str:
    what = f"its error is {op.error:.1e}"
    if op.lost:
        what = f"{plural(op.lost, 'element')} of its result became 0, infinite or NaN"
    return f"in {op.execution.site.name} (#{op.execution.index}), the first op beyond tolerance: {what} in {op.dtype}"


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
