"""The stack of an execution and the source of one of its frames, both from the trace itself."""

import textwrap
from functools import lru_cache
from typing import Any

from rich.syntax import Syntax
from rich.text import Text

from eagerdbg.render.console import file_line, plain
from eagerdbg.render.inspection import fold_frames
from eagerdbg.text import plural, printable
from eagerdbg.trace.model import Json
from eagerdbg.trace.trace import Trace
from eagerdbg.tui.jobs import Jobs
from eagerdbg.tui.widgets.lines import Lines

_HIGHLIGHTED_CHARACTERS = 400_000
_LONGEST_LINE = 1_000


@lru_cache(maxsize=16)
def _highlighted(code: str) -> list[Text]:
    plain_only = len(code) > _HIGHLIGHTED_CHARACTERS
    text = Text(code) if plain_only else Syntax("", "python", theme="ansi_dark", tab_size=4).highlight(code)
    return list(text.split("\n", allow_blank=True))


def _source_of(trace: Trace, frame: Json) -> tuple[list[Text], int]:
    """The lines, and the number of the first. Of a framework's file the trace has only the line that ran."""
    lines = trace.catalog.source(frame["file"])
    if not 0 < frame["line"] <= len(lines):
        return (_highlighted(printable(frame["code"]))[:1] if frame["code"] else []), frame["line"]
    code = "\n".join(printable(line[:_LONGEST_LINE].rstrip()).expandtabs(4) for line in lines)
    return _highlighted(code + "\n")[: len(lines)], 1


def _wrapped(line: Text, width: int) -> list[Text]:
    """The lines after the first are indented further."""
    hanging = min(len(line.plain) - len(line.plain.lstrip()) + 4, width // 2)
    cuts = range(width, len(line), width - hanging)
    return [Text.assemble(" " * hanging * bool(number), part) for number, part in enumerate(line.divide(cuts))]


class Source(Lines):
    """The cursor stays on the line that ran, which wraps so that all of it shows."""

    def __init__(self, jobs: Jobs, **options: Any) -> None:
        super().__init__("source", **options)
        self._jobs = jobs
        self._lines: list[Text] = []
        self._frame: Json | None = None
        self._first = self._ran = 1

    def show_frame(self, trace: Trace, frame: Json) -> None:
        def done(source: tuple[list[Text], int]) -> None:
            (self._lines, self._first), self._ran = source, frame["line"]
            self.set_title(plain(f"{file_line(frame['file'], frame['line'])} in {frame['function']}"))
            self.resized()

        if frame != self._frame:
            self._frame = frame
            self._jobs.submit(f"source {id(self)}", lambda: _source_of(trace, frame), done)

    def clear(self) -> None:
        self._jobs.cancel(f"source {id(self)}")
        self._lines, self._frame = [], None
        self.set_title("source")
        self.show(0, self._lines.__getitem__)

    def resized(self) -> None:
        lines, at = self._lines, self._ran - self._first
        if not lines or not self.area.width:
            self.show(0, lines.__getitem__, note="The trace does not hold this source." * bool(self._frame))
            return
        gutter = len(str(self._first + len(lines)))
        nearby = [line.plain for line in lines[max(at - self.page // 2, 0) : at + self.page // 2 + 1] if line.plain]
        indent = len(nearby[0]) - len(textwrap.dedent("\n".join(nearby)).partition("\n")[0]) if nearby else 0
        wrapped = _wrapped(lines[at][indent:], max(self.room - gutter - 1, 16))

        def line(position: int) -> Text:
            if at <= position < at + len(wrapped):
                number = str(self._ran) if position == at else ""
                return Text.assemble((f"{number:>{gutter}} ", "bold blue"), wrapped[position - at], style="bold")
            position -= (len(wrapped) - 1) * (position > at)
            code = lines[position][indent:] if not lines[position].plain[:indent].strip() else lines[position].copy()
            code.truncate(self.room - gutter - 1, overflow="ellipsis")
            return Text.assemble((f"{self._first + position:>{gutter}} ", "dim"), code)

        self.show(len(lines) + len(wrapped) - 1, line)
        self.scroll_line_to_top(at - (self.page - len(wrapped)) // 2)
        self.cursor = at

    def action_move(self, lines: int) -> None:
        self.scroll_line_to_top(self.scroll_offset.y + lines)

    def action_page(self, pages: int) -> None:
        self.action_move(pages * self.page)

    def clicked(self, position: int, column: int, twice: bool) -> None:
        """There is nothing to choose."""


class Stack(Lines):
    def __init__(self, **options: Any) -> None:
        super().__init__("stack", **options)
        self.all_frames = False
        self._facts: Json | None = None
        self._entries: list[Json | int] = []

    @property
    def frame(self) -> Json | None:
        entry = self._entries[self.cursor] if self._entries else 0
        return None if isinstance(entry, int) else entry

    def show_stack(self, facts: Json | None) -> None:
        """The cursor goes to the model's line, which is the one in the table."""
        self._facts = facts
        self._entries = list(fold_frames(facts["stack"], self.all_frames)) if facts else []
        self.set_title("stack of the forward op" if facts and facts["forward"] else "stack")
        self.show(len(self._entries), self._entry)
        frames = [(at, entry) for at, entry in enumerate(self._entries) if not isinstance(entry, int)]
        if facts and frames:
            wanted = facts["model_frame"] or facts
            here = [at for at, frame in frames if (frame["file"], frame["line"]) == (wanted["file"], wanted["line"])]
            self.place(here[-1] if here else frames[-1][0])

    def toggle_folding(self) -> None:
        self.all_frames = not self.all_frames
        self.show_stack(self._facts)
        self.post_message(self.Moved(self))

    def action_choose(self) -> None:
        if self.frame is None:
            self.toggle_folding()

    def _entry(self, position: int) -> Text:
        entry = self._entries[position]
        if isinstance(entry, int):
            return Text(f"… {plural(entry, 'library frame')}", "dim")
        own = entry["owner"] == "user"
        place = plain(file_line(entry["file"], entry["line"]), "bold cyan" if own else "cyan")
        text = Text.assemble(place, plain(f" {entry['function']}  "), plain(entry["code"].expandtabs(1), "dim"))
        text.truncate(self.room, overflow="ellipsis")
        return text
