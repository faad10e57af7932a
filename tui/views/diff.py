"""Two runs side by side, at the op where they part."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rich.text import Text
from textual import on
from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical

from eagerdbg.analysis.diff import Difference, Match, Rows, diff_runs, side_by_side
from eagerdbg.render.console import plain
from eagerdbg.render.diff import render_diff
from eagerdbg.text import user_path
from eagerdbg.trace.columns import Column
from eagerdbg.trace.processes import open_processes
from eagerdbg.trace.trace import Trace
from eagerdbg.tui import keys
from eagerdbg.tui.cells import Widths, measure
from eagerdbg.tui.dialogs import Sheet
from eagerdbg.tui.loading import Reading
from eagerdbg.tui.messages import GoTo, OpenTensor
from eagerdbg.tui.selection import next_where
from eagerdbg.tui.views.base import Shared, View
from eagerdbg.tui.widgets.details import Details
from eagerdbg.tui.widgets.lines import Lines
from eagerdbg.tui.widgets.page import Page
from eagerdbg.tui.widgets.table import OpsTable
from eagerdbg.tui.widgets.verdict import brief_difference

_MATCHES = {
    Match.SAME: ("=", "dim", "the same bits"),
    Match.ALIKE: ("≈", "dim", "equal as far as the summaries show"),
    Match.UNSEEN: ("?", "dim", "nothing to compare"),
    Match.DIFFERENT: ("≠", "bold red", "differs"),
    Match.ONLY_A: ("<", "bold yellow", "only in A"),
    Match.ONLY_B: (">", "bold yellow", "only in B"),
}
_LEFT_OUT = ("phase", "health", "device", "graph")


@dataclass(frozen=True)
class Comparison:
    other: Path | None = None
    rtol: float = 0.0
    atol: float = 0.0


class _Side(NamedTuple):
    trace: Trace
    widths: Widths
    rows: Column  # For each line, its row of `trace.ops`, or -1.


class _Compared(NamedTuple):
    difference: Difference
    rows: Rows | None
    sides: list[_Side]


class DiffView(View):
    NAME = "Diff"
    KEYS = keys.DIFF

    def __init__(self, shared: Shared, comparison: Comparison) -> None:
        super().__init__(shared)
        self.comparison = comparison
        self.report = Page(shared.jobs, fits=True, id="report")
        self.tables = OpsTable("A", classes="first"), OpsTable("B")
        self.details = Details(shared.jobs), Details(shared.jobs)
        self.compared: _Compared | None = None
        self.difference: Difference | None = None
        self._asked: tuple[object, ...] = ()

    def compose(self) -> ComposeResult:
        yield self.report
        yield Horizontal(*(Vertical(*side) for side in zip(self.tables, self.details, strict=True)))

    def on_mount(self) -> None:
        a, b = self.tables
        self.watch(a, "scroll_y", lambda y: b.scroll_line_to_top(round(y)), init=False)
        self.watch(b, "scroll_y", lambda y: a.scroll_line_to_top(round(y)), init=False)

    def present(self, reading: Reading) -> None:
        comparison = self.comparison
        if comparison.other is None:
            self._note("Press o to name a trace to compare this one with, or start with `eagerdbg tui A B`.")
        elif reading.indexing:
            self._note("The comparison starts when the trace is indexed.")
        elif self._asked != (reading.trace.folder, comparison):
            self._asked = reading.trace.folder, comparison
            self._note("Comparing…")
            self.work(lambda: _compare(reading, comparison), self._show, self._refused)

    def _refused(self, message: str) -> None:
        self._note(f"{message}. Press o to name another.")

    def _note(self, note: str) -> None:
        self.compared = self.difference = None
        self.report.put(plain(note, "dim"))
        self.add_class("-empty")
        self.take_focus()

    def _show(self, compared: _Compared) -> None:
        self.difference = compared.difference
        self.report.put((render_diff if compared.rows is None else brief_difference)(compared.difference))
        if (rows := compared.rows) is None:
            return

        def mark(position: int) -> Text:
            sign, style, _ = _MATCHES[Match(rows.match[position])]
            return Text.assemble(("● ", "bold red") if position == rows.divergence else (f"{sign} ", style))

        self.compared = compared
        self.remove_class("-empty")
        for table, side in zip(self.tables, compared.sides, strict=True):
            table.list_ops(side.trace, side.widths, len(rows), side.rows.item, mark)
        self.take_focus()
        self._place(rows.divergence or 0)

    def _place(self, position: int | None) -> None:
        if position is None or self.compared is None or not (rows := self.compared.rows):
            self.shared.say("there is no such difference")
            return
        error, (_, style, meaning) = rows.error[position], _MATCHES[Match(rows.match[position])]
        match = Text(meaning + f" by {error:.1e}" * bool(math.isfinite(error) and error), style)
        for name, table, details, side in zip("AB", self.tables, self.details, self.compared.sides, strict=True):
            trace, row = side.trace, side.rows[position]
            table.place(position, centre=True)
            table.set_title(plain(f"{name} {trace.folder.absolute().name}", "bold"), " · ", match)
            details.show_op(trace, int(trace.ops["index"][row]) if row >= 0 else None)

    @on(Lines.Moved, "OpsTable")
    def _moved(self, event: Lines.Moved) -> None:
        self._place(event.lines.cursor)

    @on(Lines.Chosen, "OpsTable")
    def _chosen(self, event: Lines.Chosen) -> None:
        if self.compared and self.compared.rows:
            a, _ = self.compared.sides
            if (row := a.rows[event.lines.cursor]) >= 0:
                self.post_message(GoTo(int(a.trace.ops["index"][row]), a.trace.folder))
            else:
                self.shared.say("run A has no such op")

    def on_go_to(self, message: GoTo) -> None:
        """A click on an index here could mean either run, so it goes nowhere."""
        if message.process is None:
            message.stop()

    def on_open_tensor(self, message: OpenTensor) -> None:
        message.stop()

    def action_divergence(self) -> None:
        self._place(self.compared.rows.divergence if self.compared and self.compared.rows else None)

    def action_differing(self, direction: int) -> None:
        if self.compared and (rows := self.compared.rows):
            here, unequal = self.tables[0].cursor, [Match.DIFFERENT, Match.ONLY_A, Match.ONLY_B]
            self.shared.jobs.submit(
                "differing", lambda: next_where(np.isin(rows.match, unequal), here, direction), self._place
            )

    def action_report(self) -> None:
        if self.difference:
            self.app.push_screen(Sheet(self.shared.jobs, "Diff", render_diff(self.difference)))

    def action_swap(self) -> None:
        for details in self.details:
            details.swap()

    def action_other(self) -> None:
        self.shared.prompt.ask("compare with", "a trace's folder, or a rank of this run such as 1", self._compare_with)

    def _compare_with(self, text: str) -> None:
        if (reading := self.shared.reading) and (text := text.strip()):
            folders = {str(trace.rank): trace.folder for trace in reading.traces}
            other = folders.get(text.lower().removeprefix("rank").strip()) or user_path(text.strip("'\""))
            self.comparison, self._asked = replace(self.comparison, other=other), ()
            self.present(reading)


def _compare(reading: Reading, comparison: Comparison) -> _Compared:
    assert comparison.other
    others = open_processes(comparison.other)
    if len(others) > 1 and len(reading.traces) == 1 and reading.trace.rank is not None:
        others = open_processes(comparison.other, reading.trace.rank)
    ours = reading.traces if len(others) > 1 else [reading.trace]
    difference = diff_runs(ours, others, rtol=comparison.rtol, atol=comparison.atol)
    if difference.comparison is None:
        return _Compared(difference, None, [])
    rows = side_by_side(difference)
    a, b = (flow.trace for flow in difference.comparison.flows)
    return _Compared(difference, rows, [_Side(a, _widths(a), rows.a), _Side(b, _widths(b), rows.b)])


def _widths(trace: Trace) -> Widths:
    return {name: width for name, width in measure(trace).items() if name not in _LEFT_OUT}
