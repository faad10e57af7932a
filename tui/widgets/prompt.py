"""A line that asks for text, and is out of sight otherwise."""

from collections.abc import Callable
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal
from textual.widget import Widget
from textual.widgets import Input, Static

Listener = Callable[[str], object]


class Prompt(Horizontal):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "cancel"), Binding("ctrl+c", "app.quit", priority=True)]

    def __init__(self) -> None:
        super().__init__()
        self._label = Static()
        self._input = Input(compact=True, select_on_focus=False, max_length=2000, disabled=True)
        self._input.cursor_blink = False
        self._asker: Widget | None = None
        self._entered: Listener = str
        self._typed: Listener | None = None
        self._before = ""

    def compose(self) -> ComposeResult:
        yield self._label
        yield self._input

    def ask(self, label: str, example: str, entered: Listener, typed: Listener | None = None, value: str = "") -> None:
        """`typed` hears of every change, and of the old value again if the user cancels."""
        self._asker, self._entered, self._typed, self._before = self.screen.focused, entered, typed, value
        self._label.update(Text(f" {label} ", "bold blue"))
        with self._input.prevent(Input.Changed):
            self._input.placeholder, self._input.value, self._input.cursor_position = example, value, len(value)
        self._input.disabled = False
        self.add_class("-open")
        self.screen.set_focus(self._input)

    def on_input_changed(self, event: Input.Changed) -> None:
        if self._typed and self.has_class("-open"):
            self._typed(event.value)

    def on_input_submitted(self, event: Input.Submitted) -> None:
        self._close()
        self._entered(event.value)

    def on_input_blurred(self) -> None:
        if self.has_class("-open") and self.app.app_focus and self.screen.focused is not self._input:
            self._asker = self.screen.focused
            self._close()

    def action_cancel(self) -> None:
        self._close()
        if self._typed:
            self._typed(self._before)

    def _close(self) -> None:
        self.remove_class("-open")
        self.screen.set_focus(self._asker)
        self._input.disabled = True
