"""Shows one of the command line's renderings, laid out away from the drawing thread."""

import io
import re
from collections.abc import Callable
from typing import Any

from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.text import Text

from eagerdbg.render.console import plain
from eagerdbg.tui.jobs import Jobs
from eagerdbg.tui.messages import GoTo, OpenTensor
from eagerdbg.tui.widgets.lines import Lines

_LINK = re.compile(r"(?<![\w.#])(#|t)(\d{1,18})\b(?!\.\w)")


class Page(Lines):
    """Wherever the text names an execution (#17) or a tensor (t42), a click opens it."""

    def __init__(self, jobs: Jobs, title: str = "", fits: bool = False, **options: Any) -> None:
        super().__init__(title, has_cursor=False, **options)
        self._jobs = jobs
        self._fits = fits  # Its height follows its text.
        self._make: Callable[[], RenderableType] = Text
        self._texts: list[Text] = []
        self._laid_out_for = 0

    def put(self, content: RenderableType, rewind: bool = True) -> None:
        self.make(lambda: content, rewind)

    def make(self, make: Callable[[], RenderableType], rewind: bool = True) -> None:
        self._make, self._laid_out_for = make, self.area.width
        if self.area.width:
            width = self.room
            self._jobs.submit(
                f"page {id(self)}",
                lambda: lay_out(make(), width),
                lambda texts: self._show_texts(texts, rewind),
                lambda message: self.put(plain(message, "yellow")),
            )

    def resized(self) -> None:
        if self.area.width != self._laid_out_for:
            self.make(self._make, rewind=False)

    def _show_texts(self, texts: list[Text], rewind: bool) -> None:
        self._texts = texts
        if self._fits:
            self.styles.height = max(len(texts), 1) + self.styles.gutter.height
        self.show(len(texts), texts.__getitem__)
        if rewind:
            self.scroll_line_to_top(0)

    def clicked(self, position: int, column: int, twice: bool) -> None:
        line = self._texts[position].plain
        for link in _LINK.finditer(line):
            if cell_len(line[: link.start()]) <= column < cell_len(line[: link.end()]):
                self.post_message(GoTo(int(link[2])) if link[1] == "#" else OpenTensor(int(link[2])))


def lay_out(content: RenderableType, width: int) -> list[Text]:
    console = Console(file=io.StringIO(), width=width, markup=False, highlight=False, emoji=False)
    lines = console.render_lines(content, pad=False)
    return [Text.assemble(*((segment.text, segment.style or "") for segment in line)) for line in lines]
