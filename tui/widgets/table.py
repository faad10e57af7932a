"""The table of executions."""

from collections.abc import Callable

from rich.text import Text

from eagerdbg.trace.trace import Trace
from eagerdbg.tui import cells
from eagerdbg.tui.widgets.lines import Lines


class OpsTable(Lines):
    _wanted: cells.Widths
    _fitted: tuple[int, cells.Widths] | None = None  # For the room that there was when it was last asked.

    def list_ops(
        self,
        trace: Trace,
        wanted: cells.Widths,
        count: int,
        row_at: Callable[[int], int],
        mark: Callable[[int], Text],
        note: str = "",
    ) -> None:
        """`mark` gives the two characters that begin a line. A negative row leaves the rest of the line empty."""

        def line(position: int) -> Text:
            row = row_at(position)
            rest = cells.line(cells.cells(trace, row), self._widths()) if row >= 0 else ""
            return Text.assemble(mark(position), rest)

        self._wanted, self._fitted = wanted, None
        self.show(count, line, (lambda: Text("  ") + cells.heading(self._widths())) if count else None, note)

    def _widths(self) -> cells.Widths:
        if self._fitted is None or self._fitted[0] != self.room:
            self._fitted = self.room, cells.fit(self._wanted, self.room - 2)
        return self._fitted[1]
