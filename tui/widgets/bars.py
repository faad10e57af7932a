"""The line of tabs at the top, and the line of keys at the bottom."""

from collections.abc import Sequence

from rich.style import Style
from rich.text import Text
from textual import events
from textual.widget import Widget

from eagerdbg.tui import keys
from eagerdbg.tui.keys import Key

_CRAMPED = 78  # Up to this width, the tabs fit only with one space between them.


class Bar(Widget):
    """A line of text in which some stretches press a key when they are clicked."""

    ALLOW_SELECT = False

    def on_click(self, event: events.Click) -> None:
        if key := event.style.meta.get("key"):
            self.app.simulate_key(key)


def _button(key: str, *parts: tuple[str, str], style: str = "") -> Text:
    button = Text.assemble(*parts)
    button.stylize_before(Style.parse(style or "none") + Style(meta={"key": key}))
    return button


class Tabs(Bar):
    def __init__(self, names: Sequence[str]) -> None:
        super().__init__()
        self._names = names
        self.current = 0

    def render(self) -> Text:
        return Text(no_wrap=True).join(self._tab(number, name) for number, name in enumerate(self._names, 1))

    def _tab(self, number: int, name: str) -> Text:
        if number == self.current + 1:
            return _button(str(number), (f" {number} {name} ", ""), style="bold blue reverse")
        space = " " if self.size.width > _CRAMPED else ""
        return _button(str(number), (f" {number}", "blue"), (f" {name}{space}", ""))


class Status(Bar):
    """Facts about the run. The first is its name, which is cut short when they do not all fit."""

    def __init__(self) -> None:
        super().__init__()
        self._parts = [Text("opening…", "dim")]

    def show(self, parts: list[Text]) -> None:
        if parts != self._parts:
            self._parts = parts
            self.refresh()

    def render(self) -> Text:
        name = self._parts[0].copy()
        facts = Text().join(Text.assemble((" · ", "dim"), part) for part in self._parts[1:])
        name.truncate(max(self.size.width - facts.cell_len, 1), overflow="ellipsis")
        return Text.assemble(name, facts, no_wrap=True)


class Footer(Bar):
    def __init__(self) -> None:
        super().__init__()
        self._keys: Sequence[Key] = ()
        self._message = Text()

    def offer(self, offered: Sequence[Key]) -> None:
        if offered != self._keys:
            self._keys = offered
            self.refresh()

    def say(self, message: Text) -> None:
        """It takes the place of the keys until it is taken back with an empty one."""
        if message != self._message:
            self._message = message
            self.refresh()

    def render(self) -> Text:
        if self._message:
            return Text.assemble(" ", self._message, no_wrap=True, overflow="ellipsis")
        line, right = Text(no_wrap=True), _hint(keys.HELP) + _hint(keys.QUIT)
        room = self.size.width - right.cell_len
        for hint in (_hint(key) for key in self._keys if key.hint):
            if line.cell_len + hint.cell_len <= room:
                line += hint
        line.pad_right(room - line.cell_len)
        return line + right


def _hint(key: Key) -> Text:
    pressed = list(key.actions)[-1].partition(",")[0] if key.actions else key.label
    return _button(pressed, (f" {key.label}", "bold blue"), (f" {key.hint} ", ""))
