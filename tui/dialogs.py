"""What opens over the screen: a list to choose from, and a sheet to read."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from rich.console import Group, RenderableType
from rich.text import Text
from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import ModalScreen

from eagerdbg.render.console import labelled
from eagerdbg.tui.jobs import Jobs
from eagerdbg.tui.keys import Key
from eagerdbg.tui.widgets.lines import Lines
from eagerdbg.tui.widgets.page import Page


class Dialog(ModalScreen[int]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape,q,question_mark", "dismiss"),
        Binding("ctrl+c", "app.quit"),
    ]

    def on_click(self, event: events.Click) -> None:
        if event.widget is self:
            self.dismiss()


class Chooser(Dialog):
    """Gives the position of the chosen line. The arrow that opened it chooses too, so a walk needs one key."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("left,right,h,l", "choose")]

    def __init__(self, title: str, options: Sequence[Text], cursor: int = 0) -> None:
        super().__init__()
        self._list = Lines(title)
        self._list.border_subtitle = "enter to go, esc to stay"
        self._list.show(len(options), options.__getitem__)
        self._list.cursor = cursor
        self._list.styles.height = len(options) + 2
        self._list.styles.width = max(len(title) + 2, 26, *(option.cell_len for option in options)) + 5

    def compose(self) -> ComposeResult:
        yield self._list

    def on_lines_chosen(self) -> None:
        self.action_choose()

    def action_choose(self) -> None:
        self.dismiss(self._list.cursor)


class Sheet(Dialog):
    def __init__(self, jobs: Jobs, title: str, content: RenderableType) -> None:
        super().__init__()
        self._page = Page(jobs, title, fits=True)
        self._page.border_subtitle = "↑ ↓ to scroll, esc to close"
        self._page.put(content)

    def compose(self) -> ComposeResult:
        yield self._page


def render_keys(sections: Mapping[str, Sequence[Key]]) -> RenderableType:
    parts: list[RenderableType] = []
    for name, listed in sections.items():
        rows = labelled((key.label.ljust(9), Text(key.meaning)) for key in listed)
        parts += [Text(), Text(name, "bold blue"), rows]
    return Group(*parts[1:])
