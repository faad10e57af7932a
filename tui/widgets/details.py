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
        self.op, self.source, self.stack = Page(jobs, "op", id="op"), Source(jobs, id="source"), Stack(id="stack")

    def compose(self) -> ComposeResult:
        yield from (self.op, self.source, self.stack)

    def show_op(self, trace: Trace, index: int | None) -> None:
        previous, self._shown = self._shown, (trace, index)
        if previous and previous[0].folder != trace.folder:
            self.source.clear()
        if previous != self._shown:
            moved = previous is None or (previous[0].folder, previous[1]) != (trace.folder, index)
            self._jobs.submit(
                f"details {id(self)}",
                lambda: None if index is None else inspect(trace, index),
                lambda facts: self._show_facts(facts, moved),
            )

    def _show_facts(self, facts: Json | None, moved: bool) -> None:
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
