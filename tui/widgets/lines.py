"""A scrolling list that asks for each line when it comes on screen, so its length costs nothing."""

import textwrap
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual import events
from textual.geometry import Region, Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip

from eagerdbg.text import printable
from eagerdbg.tui import keys

_CACHED_LINES = 512
_MARGIN = 2  # Lines kept in sight beyond the cursor.
_HEADING = -1  # Its position.


class _Look(NamedTuple):
    base: Style
    cursor: Style
    width: int


class Lines(ScrollView, can_focus=True, inherit_bindings=False):
    BINDINGS = keys.bindings(keys.MOVING)
    COMPONENT_CLASSES: ClassVar[set[str]] = {"lines--cursor"}
    ALLOW_SELECT = False

    class Event(Message):
        def __init__(self, lines: "Lines") -> None:
            super().__init__()
            self.lines = lines

        @property
        def control(self) -> "Lines":
            return self.lines

    class Moved(Event):
        """The user moved the cursor."""

    class Chosen(Event):
        """The user pressed enter, or clicked a line twice."""

    def __init__(self, title: str = "", has_cursor: bool = True, **options: Any) -> None:
        super().__init__(**options)
        self.count = 0
        self.cursor = 0
        self.has_cursor = has_cursor
        self._line: Callable[[int], Text] = lambda _: Text()
        self._heading: Callable[[], Text] | None = None
        self._note = ""
        self._strips: dict[tuple[int, bool], Strip] = {}
        self._seen_size = Size()
        self._look = _Look(Style(), Style(), 0)
        self._title_text = self._drawn_title = Text()
        self.set_title(title)

    @property
    def area(self) -> Size:
        """A hidden pane has no size, and is not told of a resize when it comes back as it was."""
        return self.size or self._seen_size

    @property
    def room(self) -> int:
        """The width that a line may take, beside the cursor's mark and the scrollbar."""
        return max(self.area.width - 1 - self.has_cursor, 1)

    @property
    def page(self) -> int:
        return max(self.area.height - bool(self._heading), 1)

    def set_title(self, *parts: str | Text) -> None:
        """Textual would read a bare string as markup."""
        self._title_text = Text.assemble(*parts)
        edge, _ = self.styles.border_left
        gap = " " if self._title_text and not edge else ""  # A pane without corners leaves none of its own.
        title = Text.assemble(gap, self._title_text, gap)
        if title != self._drawn_title:  # A new title repaints the whole pane.
            self.border_title = self._drawn_title = title

    def show(
        self, count: int, line: Callable[[int], Text], heading: Callable[[], Text] | None = None, note: str = ""
    ) -> None:
        """The note stands in for the lines when there are none."""
        self.count, self._line, self._heading, self._note = count, line, heading, note
        self.cursor = max(min(self.cursor, count - 1), 0)
        self._size_scrollbar()
        self.redraw()

    def _size_scrollbar(self) -> None:
        """A new size lays out the whole screen again, so all lengths that need no scrolling count as one."""
        self.virtual_size = Size(0, self.count + bool(self._heading) if self.count > self.page else 0)
        self.scroll_line_to_top(self.scroll_offset.y)

    def redraw(self) -> None:
        self._strips.clear()
        self.refresh()

    def place(self, position: int, centre: bool = False) -> None:
        """Put the cursor on a line, and that line on screen."""
        previous, self.cursor = self.cursor, max(min(position, self.count - 1), 0)
        top, margin = self.scroll_offset.y, min(_MARGIN, (self.page - 1) // 2)
        wanted = min(max(top, self.cursor + margin + 1 - self.page), self.cursor - margin)
        self.scroll_line_to_top(self.cursor - self.page // 2 if centre and wanted != top else wanted)
        for line in (previous, self.cursor):
            self.refresh_line(line + bool(self._heading))

    def scroll_line_to_top(self, position: int) -> None:
        self.scroll_target_y = self.scroll_y = max(min(position, self.count - self.page), 0)

    def on_resize(self) -> None:
        if self.area != self._seen_size:  # Textual also sends this when only the number of lines changes.
            self._seen_size = self.area
            self.set_title(self._title_text)
            self._size_scrollbar()
            self.redraw()
            self.resized()

    def resized(self) -> None:
        if self.has_cursor:
            self.place(self.cursor, centre=True)

    def watch_show_vertical_scrollbar(self) -> None:
        """Textual does not tell a scrollbar of moves made while it was hidden."""
        self.vertical_scrollbar.position = self.scroll_y

    def render_lines(self, crop: Region) -> list[Strip]:
        """Styles are slow to look up, so it is done here and not for each line."""
        if self.app.no_color:
            cursor = Style(reverse=self.has_focus)
        else:
            cursor = Style(bgcolor=self.get_component_rich_style("lines--cursor").bgcolor)
        if (look := _Look(self.rich_style, cursor, self.area.width)) != self._look:
            self._look = look
            self._strips.clear()
        return super().render_lines(crop)

    def render_line(self, y: int) -> Strip:
        position = _HEADING if self._heading and y == 0 else round(self.scroll_y) + y - bool(self._heading)
        key = position, self.has_cursor and position == self.cursor < self.count
        if key not in self._strips:
            if len(self._strips) > _CACHED_LINES:
                self._strips.clear()
            self._strips[key] = self._strip(*key)
        return self._strips[key]

    def _strip(self, position: int, under_cursor: bool) -> Strip:
        mark = ("▶", "blue") if under_cursor else " " * self.has_cursor
        base, cursor, width = self._look
        style = base + cursor if under_cursor else base
        segments = Text.assemble(mark, self._text(position)).render(self.app.console)
        return Strip(Segment.adjust_line_length(list(Segment.apply_style(segments, style)), width, style), width)

    def _text(self, position: int) -> Text:
        if self._heading and position == _HEADING:
            return self._heading()
        if self.count:
            return self._line(position) if position < self.count else Text()
        note = [part for line in self._note.splitlines() for part in textwrap.wrap(printable(line), self.room)]
        return Text(note[position] if position < len(note) else "", "dim")

    def action_move(self, lines: int) -> None:
        if not self.has_cursor:
            self.scroll_line_to_top(self.scroll_offset.y + lines)
        elif self.count:
            self.place(self.cursor + lines)
            self.post_message(self.Moved(self))

    def action_page(self, pages: int) -> None:
        if self.has_cursor:
            self.scroll_line_to_top(self.scroll_offset.y + pages * self.page)
        self.action_move(pages * self.page)

    def action_edge(self, direction: int) -> None:
        self.action_move(direction * self.count)

    def action_choose(self) -> None:
        if self.has_cursor and self.count:
            self.post_message(self.Chosen(self))

    def on_click(self, event: events.Click) -> None:
        offset = event.get_content_offset(self)
        if offset is not None and offset.y >= bool(self._heading):
            position = self.scroll_offset.y + offset.y - bool(self._heading)
            if position < self.count:
                self.clicked(position, offset.x - self.has_cursor, event.chain > 1)

    def clicked(self, position: int, column: int, twice: bool) -> None:
        if self.has_cursor:
            self.action_move(position - self.cursor)
            if twice:
                self.action_choose()
