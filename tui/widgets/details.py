"""One execution in full: its tensors, its source and its stack."""

from rich.text import Text
from textual import on
from textual.app import ComposeResult
from textual.containers import Horizontal

from eagerdbg.render.inspection import render_inspection
from eagerdbg.trace.inspection import inspect
from eagerdbg.trace.model import Json
from eagerdbg.trace.trace import Trace
from eagerdbg.tui.jobs import Jobs
from eagerdbg.tui.widgets.code import Source, Stack
from eagerdbg.tui.widgets.lines import Lines
from eagerdbg.tui.widgets.page import Page
from eagerdbg.tui.widgets.verdict import split_headline

_TURNS = ("-op", "-source", "-stack")


class Details(Horizontal):
    """The style sheet decides how many of the three panes a screen has room for."""

    def __init__(self, jobs: Jobs) -> None:
        super().__init__(classes=_TURNS[0])
        self._jobs = jobs
        self._shown: tuple[Trace, int | None] | None = None
        self._index: int | None = -1
        self.op, self.source, self.stack = Page(jobs, "op", id="op"), Source(jobs, id="source"), Stack(id="stack")

    def compose(self) -> ComposeResult:
        yield from (self.op, self.source, self.stack)

    def show_op(self, trace: Trace, index: int | None) -> None:
        previous, self._shown = self._shown, (trace, index)
        if previous and previous[0].folder != trace.folder:
            self._index = -1
            self.source.clear()
        if previous != self._shown:
            self.call_after_refresh(self._inspect)  # So that the cursor is drawn first, with the interpreter to itself.

    def _inspect(self) -> None:
        assert self._shown
        trace, index = self._shown
        self._jobs.submit(
            f"details {id(self)}", lambda: None if index is None else inspect(trace, index), self._show_facts
        )

    def _show_facts(self, facts: Json | None) -> None:
        """The same op of a run that has grown leaves the panes where the user scrolled them."""
        index = facts["index"] if facts else None
        moved, self._index = index != self._index, index
        if facts is None:
            self.op.set_title("op")
            self.op.put(Text())
        else:
            title, body = split_headline(render_inspection({**facts, "stack": [], "source": []}))
            self.op.set_title(title)
            self.op.put(body, rewind=moved)
        if moved:
            self.stack.show_stack(facts)
            self._show_source()

    @on(Lines.Moved, "#stack")
    def _show_source(self) -> None:
        if self._shown and (frame := self.stack.frame):
            self.source.show_frame(self._shown[0], frame)
        elif not self.stack.count:
            self.source.clear()

    def swap(self) -> None:
        turn = next(at for at, name in enumerate(_TURNS) if self.has_class(name))
        self.set_classes(_TURNS[(turn + 1) % len(_TURNS)])
