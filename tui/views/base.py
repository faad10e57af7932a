"""What every tab has in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

from rich.text import Text
from textual.containers import Container
from textual.widget import Widget

from eagerdbg.render.console import plain
from eagerdbg.trace.model import Execution
from eagerdbg.tui import keys
from eagerdbg.tui.jobs import Jobs
from eagerdbg.tui.loading import Reading
from eagerdbg.tui.widgets.bars import Footer
from eagerdbg.tui.widgets.lines import Lines
from eagerdbg.tui.widgets.prompt import Prompt

T = TypeVar("T")


@dataclass
class Shared:
    """The state that the tabs share."""

    jobs: Jobs
    prompt: Prompt = field(default_factory=Prompt)
    footer: Footer = field(default_factory=Footer)
    reading: Reading | None = None
    index: int | None = None  # Of the selected execution.

    @property
    def execution(self) -> Execution | None:
        row = None if self.reading is None or self.index is None else self.reading.trace.row_of(self.index)
        return None if self.reading is None or row is None else self.reading.trace.execution_at(row)

    def say(self, message: str) -> None:
        """It shows in the footer until the next key."""
        self.footer.say(plain(message, "yellow") if message else Text())


class View(Container):
    NAME: ClassVar[str]
    KEYS: ClassVar[Sequence[keys.Key]] = ()

    def __init_subclass__(cls, **options: Any) -> None:
        cls.BINDINGS = keys.bindings(cls.KEYS)
        super().__init_subclass__(**options)

    def __init__(self, shared: Shared) -> None:
        super().__init__()
        self.shared = shared

    def present(self, reading: Reading) -> None:
        """Called when the tab comes on screen, and for each new reading while it is there."""
        raise NotImplementedError

    def useful_keys(self) -> Sequence[keys.Key]:
        """Those for the footer."""
        return self.KEYS

    def work(
        self, work: Callable[[], T], done: Callable[[T], object], failed: Callable[[str], object] | None = None
    ) -> None:
        """Run a job in this tab's own lane."""
        self.shared.jobs.submit(self.NAME, work, done, failed)

    def take_focus(self) -> None:
        """It goes to the pane marked `first`, or else to any that is on screen."""
        panes = [pane for pane in self.query(Lines) if pane.can_focus]
        shown = [pane for pane in panes if all(each.display for each in pane.ancestors_with_self)]
        if shown:
            self.screen.set_focus(max(shown, key=lambda pane: pane.has_class("first")))

    def select(self, index: int | None) -> None:
        """Show another execution in this tab, if a search found one."""
        if index is None:
            self.shared.say("there are no more in that direction")
        elif self.shared.reading:
            self.shared.index = index
            self.present(self.shared.reading)

    def zoom(self, pane: Widget | None) -> None:
        """Hide everything in the tab but this pane, or else bring everything back."""
        if self.query(".-zoomed") or pane is None or self not in pane.ancestors:
            self.query("*").remove_class("-zoomed", "-hidden")
            return
        for widget in pane.ancestors_with_self[: pane.ancestors_with_self.index(self)]:
            widget.add_class("-zoomed")
            for sibling in widget.siblings if isinstance(widget, Widget) else ():
                sibling.add_class("-hidden")
