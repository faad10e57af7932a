"""A series over steps on a log scale, drawn in Braille dots."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from rich.text import Text
from textual.containers import Container
from textual.message import Message

from eagerdbg.render.console import plain
from eagerdbg.trace.columns import Column
from eagerdbg.tui.cells import short_number
from eagerdbg.tui.series import Trend
from eagerdbg.tui.widgets.lines import Lines

NOT_FINITE = "\N{MULTIPLICATION SIGN}"
_LABEL = 8  # The width of the vertical axis and its numbers.
_BRAILLE = 0x2800  # The cell with no dots.
_DOTS = np.array([[0x01, 0x08], [0x02, 0x10], [0x04, 0x20], [0x40, 0x80]])  # The bit for each dot of a cell.


def _reading_of(value: float) -> Text:
    if math.isinf(value):
        return Text("not finite", "bold red")
    return Text("none" if math.isnan(value) else short_number(value))


def dot_columns(steps: Column, width: int) -> Column:
    """Where each step falls, of `2 * width` columns of dots."""
    offsets = steps.astype(np.int64) - int(steps[0])
    return offsets * (2 * width - 1) // max(int(offsets[-1]), 1)


def plot(columns: Column, values: Column, width: int, height: int, colour: str) -> list[Text]:
    """Where several steps share a column it spans them all, so no spike is lost."""
    drawn = np.isfinite(values) & (values != 0)
    logs = np.minimum(np.log10(np.abs(values[drawn])), 308)
    low, high = (float(logs.min()), float(logs.max())) if len(logs) else (0.0, 0.0)
    if high - low < 0.01:
        low, high = low - 0.05, high + 0.05
    heights = (high - logs) / (high - low) * (4 * height - 1)
    top, bottom = _envelope(columns, drawn, heights, np.cumsum(~drawn & ~np.isnan(values)), 2 * width)
    rows = np.arange(4 * height)[:, None]
    dots = ((rows >= top.round()) & (rows <= bottom.round())).reshape(height, 4, width, 2)
    patterns = np.einsum("ywxh,wh->yx", dots, _DOTS).tolist()
    cells = [[chr(_BRAILLE + bits) if bits else " " for bits in row] for row in patterns]
    for row, mark, marked in ((-1, "0", values == 0), (0, NOT_FINITE, np.isinf(values))):
        for column in np.unique(columns[marked] // 2):
            cells[row][column] = mark
    lines = []
    for number, row_cells in enumerate(cells):
        labelled = len(logs) and (number in (0, height - 1) or (height > 4 and number == height // 2))
        label = short_number(10 ** (high - (high - low) * number / max(height - 1, 1))) if labelled else ""
        line = Text.assemble((f"{label[-_LABEL + 1 :]:>{_LABEL - 1}}{'┤' if label else '│'}", "dim"))
        for bad, run in itertools.groupby(row_cells, NOT_FINITE.__eq__):
            line.append("".join(run), "bold red" if bad else colour)
        lines.append(line)
    return lines


def _envelope(columns: Column, drawn: Column, heights: Column, breaks: Column, count: int) -> tuple[Column, Column]:
    """The first and last dot of each column. Points are joined unless a marked step lies between them."""
    top, bottom = np.full(count, np.inf), np.full(count, -np.inf)
    xs, breaks = columns[drawn], breaks[drawn]
    np.minimum.at(top, xs, heights)
    np.maximum.at(bottom, xs, heights)
    for at in np.flatnonzero((np.diff(xs) > 0) & (np.diff(breaks) == 0)):
        span = slice(xs[at], xs[at + 1] + 1)
        edges = np.interp(np.arange(xs[at], xs[at + 1] + 2) - 0.5, xs[at : at + 2], heights[at : at + 2])
        top[span] = np.minimum(top[span], np.minimum(edges[:-1], edges[1:]))
        bottom[span] = np.maximum(bottom[span], np.maximum(edges[:-1], edges[1:]))
    return top, bottom


def _axis(steps: Column, width: int) -> Text:
    first, last = int(steps[0]), int(steps[-1])
    spacing = (len(str(last)) + 5) * (last - first) / width
    tick = next(unit * 10**power for power in itertools.count() for unit in (1, 2, 5) if unit * 10**power >= spacing)
    line = ""
    for step in range(first + -first % tick, last + 1, tick):
        at = min((step - first) * (2 * width - 1) // max(last - first, 1) // 2, width - len(str(step)))
        line = line.ljust(at) + str(step) if at > len(line) or not line else line
    return Text("step ".rjust(_LABEL) + line, "dim")


class Chart(Lines, can_focus=False):
    @dataclass
    class Picked(Message):
        position: int  # In the steps.
        step: int
        twice: bool

    def __init__(self, name: str, colour: str, lacking: str, **options: Any) -> None:
        super().__init__(name, has_cursor=False, **options)
        self._label, self._colour, self._lacking = name, colour, lacking
        self.steps = self._values = self._columns = np.empty(0)
        self._plotted: list[Text] = []
        self._at: int | None = None
        self._detail = ""
        self._was_drawn = False

    def draw(self, steps: Column, values: Column, detail: str = "") -> None:
        self.steps, self._values, self._was_drawn = steps, values, True
        self._detail = f" · {detail}" * bool(detail) + " · drawn without its sign" * bool((values < 0).any())
        self.resized()

    def resized(self) -> None:
        width, height = self.room - _LABEL, self.area.height - 1
        self._plotted = []
        if width > 4 and height > 0 and not np.isnan(self._values).all():
            self._columns = dot_columns(self.steps, width)
            self._plotted = [*plot(self._columns, self._values, width, height, self._colour), _axis(self.steps, width)]
        self._present()

    def point_at(self, position: int | None) -> None:
        if position != self._at:
            self._at = position
            self._present()

    def _present(self) -> None:
        position = self._at
        title: list[str | Text] = [Text(self._label, f"bold {self._colour}")]
        if self._plotted and position is not None and position < len(self.steps):
            title += [f" in step {self.steps[position]}: ", _reading_of(self._values[position])]
        self.set_title(*title, plain(self._detail))
        self.show(len(self._plotted), self._with_pointer, note=self._lacking * self._was_drawn)

    def _with_pointer(self, number: int) -> Text:
        line = self._plotted[number]
        if self._at is None or self._at >= len(self.steps) or number == len(self._plotted) - 1:
            return line
        at = _LABEL + int(self._columns[self._at]) // 2
        pointer = Text("│", "dim") if line.plain[at] == " " else line[at : at + 1]
        pointer.stylize({" ": "", NOT_FINITE: "reverse"}.get(line.plain[at], "bold white"))
        return Text.assemble(line[:at], pointer, line[at + 1 :])

    def clicked(self, position: int, column: int, twice: bool) -> None:
        nearest = int(np.abs(self._columns - 2 * (column - _LABEL) - 0.5).argmin())
        self.post_message(self.Picked(nearest, int(self.steps[nearest]), twice))


def loss_chart() -> Chart:
    return Chart("loss", "blue", "No loss was recorded.")


def gradient_chart() -> Chart:
    return Chart("gradient norm", "magenta", "No gradients were recorded here.")


class Trends(Container):
    """The loss and the gradient norm of the whole run."""

    def __init__(self) -> None:
        self.charts = loss_chart(), gradient_chart()
        super().__init__(*self.charts)

    def draw(self, trend: Trend) -> None:
        for chart, values in zip(self.charts, (trend.loss, trend.gradient), strict=True):
            chart.draw(trend.steps, values)
        self.set_class(bool(np.isnan([trend.loss, trend.gradient]).all()), "-empty")

    def point_at_step(self, step: int) -> None:
        for chart in self.charts:
            position = int(chart.steps.searchsorted(step))
            chart.point_at(position if step in chart.steps[position : position + 1] else None)
