"""A tensor's numbers, a map of them and their histogram."""

from dataclasses import dataclass
from typing import Any

from rich.text import Text
from textual.message import Message

from eagerdbg.render.console import plain
from eagerdbg.tui.jobs import Jobs
from eagerdbg.tui.widgets.lines import Lines
from eagerdbg.tui.window import Window, draw_histogram, draw_map, element, map_edges

_CELL_WIDTHS = {"c": 22, "b": 7, "f": 11}  # By the kind of dtype. Integers take what they need.


class Grid(Lines):
    window: Window | None = None
    column = 0
    _left = 0  # The first column on screen.
    _title = ""
    _label_width = _cell_width = 0

    def show_window(self, window: Window | None, title: str, note: str = "") -> None:
        self.window, self._title, self._left = window, title, 0
        self.set_title(plain(title))
        if window is None:
            self.show(0, self._row, note=note)
            return
        grid = window.grid
        self._label_width = len(self._label(len(grid) - 1))
        widest = _CELL_WIDTHS.get(grid.dtype.kind) or max(len(str(grid.min())), len(str(grid.max()))) + 2
        self._cell_width = max(widest, len(str(window.axes[-1].stop if window.axes else 0)) + 1)
        self.show(len(grid), self._row, None if window.column_axis is None else self._columns)

    def point_at(self, row: int, column: int) -> None:
        if self.window:
            self.column = max(min(column, self.window.grid.shape[1] - 1), 0)
            self.place(row, centre=True)
            value, position = self.window.grid[self.cursor, self.column], self.window.position(self.cursor, self.column)
            self.set_title(plain(self._title), f"  at {list(position)}: ", Text(str(value), "bold"))
            self.redraw()

    def _shown_columns(self) -> range:
        assert self.window
        fit = max((self.room - self._label_width) // self._cell_width, 1)
        if not self._left - 1 <= self.column <= self._left + fit:
            self._left = max(min(self.column - fit // 2, self.window.grid.shape[1] - fit), 0)
        self._left = max(min(self._left, self.column), self.column - fit + 1)
        return range(self._left, min(self._left + fit, self.window.grid.shape[1]))

    def _label(self, row: int) -> str:
        assert self.window
        position = self.window.position(row, 0)
        return f"[{', '.join(':' if axis == self.window.column_axis else str(at) for axis, at in enumerate(position))}]"

    def _columns(self) -> Text:
        assert self.window and self.window.column_axis is not None
        axis = self.window.axes[self.window.column_axis]
        numbers = "".join(str(axis[column]).rjust(self._cell_width) for column in self._shown_columns())
        return Text(" " * self._label_width + numbers, "dim")

    def _row(self, row: int) -> Text:
        assert self.window
        line = Text.assemble((self._label(row).rjust(self._label_width), "dim"))
        for column in self._shown_columns():
            cell = element(self.window.grid[row, column].item())
            if (row, column) == (self.cursor, self.column):
                cell.stylize("reverse underline")
            line += Text(" " * max(self._cell_width - len(cell), 1)) + cell
        return line

    def clicked(self, position: int, column: int, twice: bool) -> None:
        self.point_at(position, self._left + (column - self._label_width) // self._cell_width)
        self.post_message(self.Moved(self))


class Picture(Lines, can_focus=False):
    """It is painted away from the drawing thread, since a tensor may be large."""

    def __init__(self, jobs: Jobs, title: str | Text, **options: Any) -> None:
        super().__init__(has_cursor=False, **options)
        self.set_title(title)
        self.window: Window | None = None
        self.painted: list[Text] = []
        self._jobs = jobs

    def paint(self, window: Window, width: int, height: int) -> list[Text]:
        raise NotImplementedError

    def line(self, position: int) -> Text:
        return self.painted[position]

    def draw(self, window: Window) -> None:
        self.window = window
        self.resized()

    def resized(self) -> None:
        def done(painted: list[Text]) -> None:
            self.painted = painted
            self.show(len(painted), self.line)

        window, width, height = self.window, self.room, self.area.height
        if window and height:
            self._jobs.submit(f"picture {id(self)}", lambda: self.paint(window, width, height), done)


class Histogram(Picture):
    def __init__(self, jobs: Jobs, **options: Any) -> None:
        super().__init__(jobs, "histogram", **options)

    def paint(self, window: Window, width: int, height: int) -> list[Text]:
        return draw_histogram(window, width, height)


class Map(Picture):
    @dataclass
    class Picked(Message):
        row: int
        column: int

    _cell = 0, 0

    def __init__(self, jobs: Jobs, **options: Any) -> None:
        legend = Text.assemble(
            "map  ", ("N", "bold red"), " NaN  ", ("+ -", "bold yellow"), " inf  ", ("·░▒▓", "blue"), " 0 to max"
        )
        super().__init__(jobs, legend, **options)

    def paint(self, window: Window, width: int, height: int) -> list[Text]:
        return draw_map(window, width, height)

    def point_at(self, row: int, column: int) -> None:
        self._cell = row, column
        self.redraw()

    def line(self, position: int) -> Text:
        assert self.window
        line, (rows, columns) = self.painted[position], self.window.grid.shape
        if position != map_edges(rows, len(self.painted)).searchsorted(self._cell[0], side="right") - 1:
            return line
        edges = map_edges(columns, len(line))
        at = int(edges.searchsorted(self._cell[1]) + edges.searchsorted(self._cell[1], side="right") - 1) // 2
        return Text.assemble(line[:at], ("◆", "bold"), line[at + 1 :])

    def clicked(self, position: int, column: int, twice: bool) -> None:
        if self.window and 0 <= column < len(self.painted[0]):
            rows, columns = self.window.grid.shape
            height, width = len(self.painted), len(self.painted[0])
            self.post_message(self.Picked(position * rows // height, column * columns // width))
