"""The tabs that show an analysis as its command prints it, with a list of the ops that it names."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

from rich.console import RenderableType
from rich.text import Text
from textual import on
from textual.app import ComposeResult

from eagerdbg.render.console import plain
from eagerdbg.trace.model import Json
from eagerdbg.trace.trace import Trace
from eagerdbg.tui import keys
from eagerdbg.tui.loading import Reading
from eagerdbg.tui.messages import GoTo
from eagerdbg.tui.views.base import Shared, View
from eagerdbg.tui.widgets.lines import Lines
from eagerdbg.tui.widgets.page import Page
from eagerdbg.tui.widgets.table import OpsTable


class ReportView(View):
    KEYS = keys.REPORT
    WAITING: ClassVar[str]

    def __init__(self, shared: Shared) -> None:
        super().__init__(shared)
        self.page = Page(shared.jobs, self.NAME.lower(), classes="first")
        self.table = OpsTable("the ops that it names")
        self._targets: list[tuple[int, Path]] = []
        self._asked: object = None

    def compose(self) -> ComposeResult:
        yield from (self.page, self.table)

    def analyse(self, reading: Reading) -> tuple[Json, RenderableType]:
        """It runs in a job, and imports its analysis there, which keeps that out of the time to start."""
        raise NotImplementedError

    def subject(self, reading: Reading) -> Trace:
        """The process that the analysis is of."""
        return reading.trace

    def present(self, reading: Reading) -> None:
        if reading.explanation is None:
            self._show(reading, {}, Text("This starts when the trace is indexed.", "dim"))
        elif self._asked != reading.trace.folder:
            self._asked = reading.trace.folder
            self._show(reading, {}, Text(self.WAITING, "dim"))
            self.work(
                lambda: self.analyse(reading),
                lambda result: self._show(reading, *result),
                lambda message: self._show(reading, {}, plain(message, "yellow")),
            )

    def _show(self, reading: Reading, data: Json, rendering: RenderableType) -> None:
        trace = self.subject(reading)
        rows = {index: trace.row_of(index) for index in _sites_in(data)}
        self._targets = [(index, trace.folder) for index, row in rows.items() if row is not None]
        listed = [row for row in rows.values() if row is not None]
        self.page.put(rendering)
        self.table.display = bool(listed)
        self.table.styles.height = len(listed) + 1 + self.table.styles.gutter.height
        self.table.list_ops(trace, reading.widths, len(listed), listed.__getitem__, lambda _: Text("  "))

    @on(Lines.Chosen)
    def _chosen(self) -> None:
        self.post_message(GoTo(*self._targets[self.table.cursor]))

    def action_again(self) -> None:
        if self.shared.reading:
            self._asked = None
            self.present(self.shared.reading)


def _sites_in(data: Any) -> Iterator[int]:
    """The index of every site in a command's JSON, in order."""
    if isinstance(data, dict) and data.get("op_type") and isinstance(data.get("index"), int):
        yield data["index"]
    for item in data.values() if isinstance(data, dict) else data if isinstance(data, list) else ():
        yield from _sites_in(item)


class LintView(ReportView):
    NAME = "Lint"
    WAITING = "Looking for unstable formulas…"

    def analyse(self, reading: Reading) -> tuple[Json, RenderableType]:
        from eagerdbg.analysis.lint import lint
        from eagerdbg.render.lint import render_lint

        report = lint(reading.trace)
        return report.as_json(), render_lint(report)


class ReplayView(ReportView):
    NAME = "Replay"
    KEYS = keys.REPLAY
    WAITING = "Running the computation again…"
    _index: int | None = None  # None for the fault.

    def analyse(self, reading: Reading) -> tuple[Json, RenderableType]:
        from eagerdbg.analysis.replay import replay, replay_run
        from eagerdbg.render.replay import render_replay

        result = replay_run(reading.traces) if self._index is None else replay(reading.trace, self._index)
        return result.as_json(), render_replay(result)

    def subject(self, reading: Reading) -> Trace:
        culprits = [trace for trace in reading.traces if trace.folder == reading.culprit]
        return culprits[0] if culprits and self._index is None else reading.trace

    def action_replay(self, selected: bool) -> None:
        self._index = self.shared.index if selected else None
        self.action_again()


class MemoryView(ReportView):
    NAME = "Memory"
    WAITING = "Finding the peak…"

    def analyse(self, reading: Reading) -> tuple[Json, RenderableType]:
        from eagerdbg.analysis.memory import memory
        from eagerdbg.render.memory import render_memory

        report = memory(reading.trace)
        data = report.as_json()
        leading = ("peak", "piles", "pinned", "unused_graphs", "growing_graphs")  # The list of ops follows the page.
        return {key: data[key] for key in leading} | data, render_memory(report)
