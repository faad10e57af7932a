"""A replay, for people."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.table import Table
from rich.text import Text

from eagerdbg.analysis.lifting.calls import is_written_by_hand
from eagerdbg.analysis.replay import OpError, Replay, Trial
from eagerdbg.analysis.replay.findings import Finiteness
from eagerdbg.analysis.wording import line_of, number
from eagerdbg.render.console import labelled, plain
from eagerdbg.render.explanation import render_site
from eagerdbg.render.lint import KINDS
from eagerdbg.text import plural

_STYLES = {"precision": "bold red", "formula": "bold red", "unknown": "bold yellow"}
_LAST_OPS = 6
_UNLIMITED = 10_000


def render_replay(result: Replay) -> RenderableType:
    verdict = "unknown: " if result.verdict == "unknown" else ""
    rank = "" if result.rank is None else f", on rank {result.rank}"
    headline = plain(verdict + result.summary + rank, _STYLES.get(result.verdict, "bold green"))
    rows = list(_rows(result))
    return Group(headline, labelled(rows)) if rows else headline


def _rows(result: Replay) -> Iterator[tuple[str, RenderableType]]:
    if result.execution is not None:
        yield "line", render_site(result.execution.site)
    if result.ops:
        yield "ops", _ops(result)
    if result.first_beyond_tolerance and result.verdict in ("precision", "finite"):
        yield "lost", plain(_loss(result.first_beyond_tolerance))
    if result.rewrite is not None:
        yield from _trial(result.rewrite)
    for position, note in enumerate(result.notes):
        yield "" if position else "also", plain(note, "dim")
    if result.advice:
        yield "try", plain(result.advice)


def _ops(result: Replay) -> RenderableType:
    first = result.first_beyond_tolerance
    last = [op for op in result.ops if not op.only_scales][-_LAST_OPS:]
    shown = [op for op in result.ops if op is first or op in last]
    return Group(_OpsTable(shown, first), plain("; ".join(_legend(result, shown)), "dim"))


class _OpsTable(NamedTuple):
    """Where the width does not allow a column for the lines, each heads the ops that ran on it."""

    ops: list[OpError]
    marked: OpError | None

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        wide = self._table(lines_in_column=True)
        fits = console.measure(wide, options=options.update_width(_UNLIMITED)).maximum <= options.max_width
        yield wide if fits else self._table(lines_in_column=False)

    def _table(self, lines_in_column: bool) -> Table:
        table = Table(box=None, padding=(0, 2, 0, 0), pad_edge=False, header_style="dim")
        for title in ("op", "line") if lines_in_column else ("op",):
            table.add_column(title, overflow="fold")
        for title in ("recorded", "in float64", "error"):
            table.add_column(title, no_wrap=True)
        for line, ops in itertools.groupby(self.ops, _line):
            if not lines_in_column:
                table.add_row(plain(line, "cyan"))
            for op in ops:
                name = f"#{op.execution.index} {op.execution.site.name}"
                cells = [*([name, line] if lines_in_column else [f" {name}"]), *_values(op), f"{op.error:.1e}"]
                table.add_row(*map(plain, cells), style="yellow" if op is self.marked else "")
        return table


def _line(op: OpError) -> str:
    site = op.execution.site
    return line_of(site.own_stack if is_written_by_hand(site) else site.stack)


def _values(op: OpError) -> tuple[str, str]:
    """A result that rounded to exactly 1 is often the fault, so the float64 one shows how far from 1 it is."""
    if op.recorded is None or op.in_float64 is None:
        return "", ""
    gap = op.in_float64 - op.recorded
    if abs(op.recorded) == 1 and gap and number(op.in_float64) == number(op.recorded):
        return number(op.recorded), f"{number(op.recorded)}{gap:+.1e}"
    return number(op.recorded), number(op.in_float64)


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
