"""The screen: the tabs, and what passes between them."""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Container
from textual.screen import Screen

from eagerdbg.analysis.explain import Explanation
from eagerdbg.render.console import plain
from eagerdbg.render.overview import process_name
from eagerdbg.text import plural
from eagerdbg.tui import keys, theme
from eagerdbg.tui.dialogs import Chooser, Sheet, render_keys
from eagerdbg.tui.jobs import Jobs
from eagerdbg.tui.loading import POLL_SECONDS, Loader, Reading
from eagerdbg.tui.messages import GoTo, OpenTensor, OpenView
from eagerdbg.tui.views.base import Shared, View
from eagerdbg.tui.views.diff import Comparison, DiffView
from eagerdbg.tui.views.graph import GraphView
from eagerdbg.tui.views.ops import OpsView
from eagerdbg.tui.views.reports import LintView, MemoryView, ReplayView
from eagerdbg.tui.views.run import RunView
from eagerdbg.tui.views.steps import StepsView
from eagerdbg.tui.views.tensor import TensorView
from eagerdbg.tui.widgets.bars import Status, Tabs
from eagerdbg.tui.widgets.chart import Chart

_BAR_CELLS = 12


def _progress(task: str, fraction: float) -> Text:
    return Text(f"{task} {'█' * round(fraction * _BAR_CELLS):░<{_BAR_CELLS}} {fraction:.0%}", "yellow")


class Browser(Screen[None]):
    BINDINGS: ClassVar[list[BindingType]] = keys.bindings(keys.EVERYWHERE)
    HORIZONTAL_BREAKPOINTS = theme.WIDTHS
    VERTICAL_BREAKPOINTS = theme.HEIGHTS
    AUTO_FOCUS = ""

    def __init__(self, path: Path, rank: int | None, comparison: Comparison) -> None:
        super().__init__()
        self.shared = shared = Shared(Jobs(self.call_later, lambda message: self.shared.say(message)))
        self.loader = Loader(path, rank, shared.jobs, self._read, self._failed)
        self.overview, self.ops, self.tensor = RunView(shared), OpsView(shared), TensorView(shared)
        self.diff = DiffView(shared, comparison)
        self.views: Sequence[View] = [
            *(self.overview, self.ops, StepsView(shared), self.tensor, GraphView(shared)),
            *(LintView(shared), ReplayView(shared), MemoryView(shared), self.diff),
        ]
        self.view: View = self.diff if comparison.other else self.ops
        self.untouched = not comparison.other  # Until the user does something, the screen goes to the answer.
        self._tabs, self._status, self._body = Tabs([view.NAME for view in self.views]), Status(), Container(id="body")
        self._answer: tuple[str, int | None] | None = None  # The verdict and the cause that the user was last shown.

    def compose(self) -> ComposeResult:
        with Container(id="top"):
            yield from (self._tabs, self._status)
        yield from (self._body, self.shared.prompt, self.shared.footer)

    async def on_mount(self) -> None:
        self.loader.start()
        self.set_interval(POLL_SECONDS, self._tick)
        await self.open(self.view)

    def _tick(self) -> None:
        self.loader.poll()
        self._show_bars()

    async def open(self, view: View) -> None:
        """A tab is mounted when it is first needed."""
        self.view.display, self.view = False, view
        view.display = True
        if not view.is_attached:
            await self._body.mount(view)
        if view is not self.view:  # Another was opened in the meantime.
            return
        view.take_focus()
        self._tabs.current = self.views.index(view)
        self._tabs.refresh()
        self._show_bars()
        if self.shared.reading:
            view.present(self.shared.reading)

    def watch_focused(self) -> None:
        self.call_later(self._keep_focus_in_view)

    def _keep_focus_in_view(self) -> None:
        """A tab's keys work only while the focus is inside it. A click on a picture or a late prompt may move it."""
        around = self.focused.ancestors if self.focused else []
        if self.view.is_mounted and self.view not in around and self.shared.prompt not in around:
            self.view.take_focus()

    def _read(self, reading: Reading) -> None:
        self.shared.reading = reading
        self._show_bars()
        self.view.present(reading)
        if reading.explanation:
            self._lead_to_answer(reading, reading.explanation)

    def _lead_to_answer(self, reading: Reading, explanation: Explanation) -> None:
        """When the verdict is new. Once the user has done something, it is only announced."""
        answer = explanation.verdict, explanation.cause.place.index if explanation.cause else None
        if answer == self._answer:
            return
        is_first, self._answer = self._answer is None, answer
        if not self.untouched:
            if explanation.cause and self.view is not self.diff:
                self.shared.say(f"{explanation.summary}: press c to go to the cause")
        elif explanation.cause:
            self.shared.index = None
            self.call_next(self.action_cause)
        elif is_first and reading.recent:
            self.ops.action_follow()
        elif not self.ops.following:
            self.call_next(self.open, self.overview)

    def _failed(self, message: str) -> None:
        if self.shared.reading is None:
            self.app.exit(message)
        else:
            self.shared.say(message)

    def _show_bars(self) -> None:
        self.shared.footer.offer(self.view.useful_keys())
        name = plain(self.loader.path.absolute().name, "bold")
        if (reading := self.shared.reading) is None:
            self._status.show([name, _progress("opening", self.loader.progress)])
            return
        parts = [name, Text(plural(len(reading.trace), "op"))]
        if len(reading.traces) > 1:
            parts.insert(1, plain(f"{process_name(reading.trace.labels)} (p for others)", "cyan"))
        if reading.indexing:
            parts.append(_progress("indexing", self.loader.progress))
        elif reading.recent and self.loader.has_grown:
            parts.append(Text("● live", "bold green"))
        elif reading.facts:
            parts.append(Text(plural(reading.facts["steps"], "step")))
            parts += [] if reading.facts["complete"] else [Text("incomplete", "bold yellow")]
        self._status.show(parts)

    async def on_go_to(self, message: GoTo) -> None:
        if self.view is not self.ops:
            await self.open(self.ops)
        if message.process and self.shared.reading and message.process != self.shared.reading.trace.folder:
            self.shared.index = message.index
            self.loader.choose(message.process)
        else:
            self.ops.go_to(message.index)

    async def on_chart_picked(self, message: Chart.Picked) -> None:
        await self.open(self.ops)
        self.ops.go_to_step(message.step)

    async def on_open_view(self, message: OpenView) -> None:
        await self.open(next(view for view in self.views if message.name == view.NAME))

    async def on_open_tensor(self, message: OpenTensor) -> None:
        self.tensor.wanted = message.tensor
        await self.open(self.tensor)

    async def action_view(self, position: int) -> None:
        await self.open(self.views[position])

    async def action_cause(self) -> None:
        reading = self.shared.reading
        if reading is None or reading.explanation is None:
            self.shared.say("still looking for a fault")
        elif reading.cause is None:
            self.shared.say(f"{reading.explanation.verdict}: {reading.explanation.summary}")
        else:
            await self.on_go_to(GoTo(reading.cause.place.index, reading.culprit))

    def action_choose_process(self) -> None:
        reading = self.shared.reading
        if reading is None or len(reading.traces) < 2:
            self.shared.say("this run has one process")
            return
        traces = reading.traces
        names = [process_name(trace.labels) for trace in traces]
        options = [
            Text.assemble(plain(name.ljust(max(map(len, names))), "bold"), f"  {plural(len(trace), 'op')}")
            for name, trace in zip(names, traces, strict=True)
        ]
        chooser = Chooser("Browse the process", options, traces.index(reading.trace))
        self.app.push_screen(chooser, lambda at: None if at is None else self.loader.choose(traces[at].folder))

    def action_zoom(self) -> None:
        self.view.zoom(self.focused)

    def action_switch_theme(self) -> None:
        self.app.theme = (theme.LIGHT if self.app.current_theme.dark else theme.DARK).name

    def action_help(self) -> None:
        sections = {self.view.NAME: self.view.KEYS, "Everywhere": keys.EVERYWHERE, "In a list": keys.MOVING}
        self.app.push_screen(Sheet(self.shared.jobs, "Keys", render_keys(sections)))
