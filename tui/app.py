"""The application: its themes and its one screen."""

import os
from pathlib import Path
from typing import ClassVar

from textual import events
from textual.app import App
from textual.binding import BindingType

from eagerdbg.tui import theme
from eagerdbg.tui.browser import Browser
from eagerdbg.tui.views.diff import Comparison


class BrowserApp(App[str], inherit_bindings=False):
    """Its result is the reason why the trace could not be opened, or None."""

    TITLE = "eagerdbg"
    CSS_PATH = "browser.tcss"
    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = []

    def __init__(
        self, path: Path, rank: int | None = None, comparison: Comparison | None = None, light: bool = False
    ) -> None:
        super().__init__(ansi_color="NO_COLOR" in os.environ)  # Or else Textual only turns the colours to greys.
        self._opening = path, rank, comparison or Comparison()
        self.ansi_theme_dark, self.ansi_theme_light = theme.DARK_COLOURS, theme.LIGHT_COLOURS
        self.register_theme(theme.DARK)
        self.register_theme(theme.LIGHT)
        self.theme = (theme.LIGHT if light else theme.DARK).name
        self.animation_level = "none"

    def get_default_screen(self) -> Browser:
        self.browser = Browser(*self._opening)
        return self.browser

    async def on_event(self, event: events.Event) -> None:
        if isinstance(event, (events.Key, events.MouseDown, events.MouseScrollDown)) and not event.is_forwarded:
            self.browser.untouched = False
            self.browser.shared.say("")
        await super().on_event(event)
