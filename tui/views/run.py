"""The run at a glance: the verdict in full, what `info` says, and how training went."""

from rich.console import Group, RenderableType
from rich.text import Text
from textual.app import ComposeResult

from eagerdbg.render.explanation import render_explanation
from eagerdbg.render.overview import render_overview
from eagerdbg.tui import keys
from eagerdbg.tui.loading import Reading
from eagerdbg.tui.views.base import Shared, View
from eagerdbg.tui.widgets.chart import Trends
from eagerdbg.tui.widgets.page import Page


class RunView(View):
    NAME = "Run"
    KEYS = keys.RUN

    def __init__(self, shared: Shared) -> None:
        super().__init__(shared)
        self.page, self.trends = Page(shared.jobs, "run", classes="first"), Trends()

    def compose(self) -> ComposeResult:
        yield from (self.page, self.trends)

    def useful_keys(self) -> list[keys.Key]:
        has_cause = self.shared.reading and self.shared.reading.cause
        return [key for key in self.KEYS if key.label != "c" or has_cause]

    def present(self, reading: Reading) -> None:
        self.page.make(lambda: _summary(reading), rewind=False)
        self.trends.draw(reading.trend)


def _summary(reading: Reading) -> RenderableType:
    verdict = render_explanation(reading.explanation) if reading.explanation else Text("Looking for a fault…", "dim")
    return Group(verdict, Text(), render_overview(reading.facts)) if reading.facts else verdict
