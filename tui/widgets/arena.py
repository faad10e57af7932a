"""The plan of a computation's memory: instructions run left to right, and offsets in the arena go down."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from rich.text import Text

from eagerdbg.tui.widgets.lines import Lines

if TYPE_CHECKING:  # The engine is loaded only for a trace that needs it.
    from eagerdbg.engine.planner import Lifetime

Lifetimes = Mapping[int, "Lifetime"]  # By the position of the instruction that owns the buffer.

_COLOURS = ("blue", "cyan", "magenta", "green")


def _scaled(start: int, end: int, whole: int, cells: int) -> range:
    """The cells that a stretch covers: at least one."""
    first = min(max(start, 0) * cells // max(whole, 1), cells - 1)
    return range(first, max(min(end * cells // max(whole, 1), cells), first + 1))


def lifetime_bar(life: "Lifetime", instructions: int, width: int) -> Text:
    span = _scaled(life.start, life.end, instructions, width)
    return Text.assemble(" " * span.start, ("━" * len(span), "green"))


class Arena(Lines, can_focus=False):
    def __init__(self, **options: Any) -> None:
        super().__init__("arena", has_cursor=False, **options)
        self._plan: tuple[Lifetimes, int, int] = {}, 0, 0

    def draw(self, lifetimes: Lifetimes, instructions: int, selected: int) -> None:
        self._plan = lifetimes, instructions, selected
        self.resized()

    def resized(self) -> None:
        (lifetimes, instructions, selected), width, height = self._plan, self.room, max(self.area.height, 1)
        total = max((life.offset + life.size for life in lifetimes.values()), default=0)
        cells = [[(" ", "")] * width for _ in range(height)]
        for position in sorted(lifetimes, key=lambda position: position == selected):
            life = lifetimes[position]
            columns = _scaled(life.start, life.end, instructions, width)
            shade, colour = ("█", "yellow") if position == selected else ("░", _COLOURS[position % len(_COLOURS)])
            rows, name = _scaled(life.offset, life.offset + life.size, total, height), f"%{position}"
            for row in rows:
                cells[row][columns.start : columns.stop] = [(shade, colour)] * len(columns)
            if len(name) < len(columns):
                label = [(letter, f"reverse {colour}") for letter in name]
                cells[rows.start][columns.start : columns.start + len(name)] = label
        title = f"arena of {total:,} B" if lifetimes else "arena"
        if own := lifetimes.get(selected):
            title += f": %{selected} at {own.offset:,}, from %{own.start} to %{own.end - 1}"
        self.set_title(title)
        self.show(height * bool(lifetimes), lambda row: Text.assemble(*cells[row]), note="It has no planned buffers.")
