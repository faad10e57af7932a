"""Loss, gradients and activations over the steps, beside the tree of modules."""

import math
from functools import lru_cache

import numpy as np
from rich.text import Text
from textual import on
from textual.app import ComposeResult
from textual.containers import Vertical

from eagerdbg.errors import EagerdbgError
from eagerdbg.render.console import plain
from eagerdbg.trace.columns import Column
from eagerdbg.trace.query import Filters, select
from eagerdbg.trace.trace import Trace
from eagerdbg.tui import keys
from eagerdbg.tui.cells import short_number
from eagerdbg.tui.loading import Reading
from eagerdbg.tui.messages import GoTo
from eagerdbg.tui.selection import next_where, parse_address
from eagerdbg.tui.series import History, depth_of, history_of
from eagerdbg.tui.views.base import Shared, View
from eagerdbg.tui.widgets.chart import NOT_FINITE, Chart, gradient_chart, loss_chart
from eagerdbg.tui.widgets.lines import Lines

_NUMBER_WIDTH = 9
_LEAPS = 20  # From one end of the run to the other.


class StepsView(View):
    NAME = "Steps"
    KEYS = keys.STEPS

    def __init__(self, shared: Shared) -> None:
        super().__init__(shared)
        self.tree_list = Lines("modules", id="modules", classes="first")
        activations = Chart("activation RMS", "cyan", "No magnitudes were recorded here.")
        self.charts = loss_chart(), gradient_chart(), activations
        self.history: History | None = None
        self.step = 0  # A position in the history's steps.
        self._listed: list[int] = []  # The modules that no fold hides.
        self._folded: set[str] = set()
        self._numbers: tuple[list[float], list[float]] | None = None
        self._series: list[Column] = []
        self._history_of = lru_cache(maxsize=1)(history_of)
        self._opened_at: int | None = -1  # The execution that was selected when the step was last taken from it.

    def compose(self) -> ComposeResult:
        yield self.tree_list
        yield Vertical(*self.charts)

    def present(self, reading: Reading) -> None:
        self.shared.jobs.submit("history", lambda: self._history_of(reading.trace), self._show, patient=True)
        if self.history is None:
            self.tree_list.show(0, lambda _: Text(), note="Reading the steps…")

    def _show(self, history: History) -> None:
        previous, self.history = self.history, history
        if previous is None or previous.modules != history.modules:
            self._numbers = None
        if len(history.steps) and self._opened_at != self.shared.index and (execution := self.shared.execution):
            self._opened_at, self.step = execution.index, int(history.steps.searchsorted(execution.step))
        self._list_modules()
        self._plot()
        self._move_to(self.step)

    @property
    def module(self) -> int:
        return self._listed[self.tree_list.cursor]

    def _list_modules(self) -> None:
        history = self.history
        assert history
        self._listed, position = [], 0
        while position < len(history.modules):
            self._listed.append(position)
            position = history.ends[position] if history.modules[position] in self._folded else position + 1
        self.tree_list.show(
            len(self._listed), self._module_line, lambda: self._row(Text(), "gradient", "RMS", "bold dim")
        )

    def _row(self, name: Text, gradient: str, activation: str, style: str = "") -> Text:
        name.truncate(max(self.tree_list.room - 2 * _NUMBER_WIDTH, 1), overflow="ellipsis", pad=True)
        cells = [
            (cell.rjust(_NUMBER_WIDTH), "bold red" if cell == NOT_FINITE else style) for cell in (gradient, activation)
        ]
        return Text.assemble(name, *cells)

    def _module_line(self, position: int) -> Text:
        assert self.history
        module = self._listed[position]
        name = self.history.modules[module]
        fold = "  " if self.history.ends[module] == module + 1 else "▸ " if name in self._folded else "▾ "
        label = Text.assemble((" " * depth_of(name) + fold, "dim"), plain(name.rpartition(".")[2] or "whole run"))
        values = [column[module] for column in self._numbers] if self._numbers else [math.nan] * 2
        return self._row(label, *map(_cell, values))

    @on(Lines.Moved)
    def _plot(self) -> None:
        history, module = self.history, self.module
        assert history

        def done(series: list[Column]) -> None:
            self._series, name = series, history.modules[module]
            for chart, values, detail in zip(self.charts, series, ("", name, name), strict=True):
                chart.draw(history.steps, values, detail)

        self.work(lambda: [history.loss, history.gradient(module), history.activation(module)], done)

    def _move_to(self, position: int) -> None:
        history = self.history
        if history is None or not len(history.steps):
            return
        self.step = step = max(min(position, len(history.steps) - 1), 0)
        for chart in self.charts:
            chart.point_at(step)

        def done(numbers: tuple[list[float], list[float]]) -> None:
            if history is self.history:
                self._numbers = numbers
                self.tree_list.set_title(f"modules in step {history.steps[step]}")
                self.tree_list.redraw()

        self.shared.jobs.submit("modules at a step", lambda: history.at_step(step), done)

    def on_chart_picked(self, message: Chart.Picked) -> None:
        message.stop()
        self._move_to(message.position)
        if message.twice:
            self._go_to_ops()

    @on(Lines.Chosen)
    def _go_to_ops(self) -> None:
        if self.history and len(self.history.steps) and self.shared.reading:
            trace, step = self.shared.reading.trace, int(self.history.steps[self.step])
            module = self.history.modules[self.module]
            self.shared.jobs.submit("first op", lambda: GoTo(_first_op(trace, step, module)), self.post_message)

    def action_shift(self, steps: int) -> None:
        self._move_to(self.step + steps)

    def action_leap(self, direction: int) -> None:
        self.action_shift(direction * max(len(self.history.steps) // _LEAPS, 1) if self.history else 0)

    def action_nonfinite(self, direction: int) -> None:
        found = next_where(np.isinf(self._series).sum(axis=0) > 0, self.step, direction) if self._series else None
        if found is not None:
            self._move_to(found)
        else:
            self.shared.say(f"no {'later' if direction > 0 else 'earlier'} step has a NaN or an infinity here")

    def action_fold(self) -> None:
        if self.history:
            self._folded ^= {self.history.modules[self.module]}
            self._list_modules()

    def action_go(self) -> None:
        def go(text: str) -> None:
            if self.history and (address := parse_address(text)):
                self._move_to(int(self.history.steps.astype(np.int64).searchsorted(address.number)))
            elif text.strip():
                self.shared.say(f"{text!r} is not a step")

        self.shared.prompt.ask("step", "such as 12", go)


def _cell(value: float) -> str:
    return NOT_FINITE if math.isinf(value) else "" if math.isnan(value) else short_number(value)


def _first_op(trace: Trace, step: int, module: str) -> int:
    """The index of the module's first execution in the step, or else of the step's."""
    for filters in (Filters(step=step, module=module or None), Filters(step=step)):
        if len(rows := select(trace, filters)):
            return int(trace.ops["index"][rows[0]])
    raise EagerdbgError(f"step {step} has no ops")
