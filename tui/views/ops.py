"""The table of executions, the selected one in full, and the keys that walk from it."""

from collections.abc import Callable, Iterator

from rich.text import Text
from textual import on
from textual.app import ComposeResult
from textual.containers import Horizontal

from eagerdbg.render.console import plain
from eagerdbg.text import plural
from eagerdbg.trace.model import Execution
from eagerdbg.trace.trace import Trace
from eagerdbg.tui import flow, keys
from eagerdbg.tui.dialogs import Chooser
from eagerdbg.tui.loading import Reading
from eagerdbg.tui.messages import OpenView
from eagerdbg.tui.selection import Selection, apply_filter, parse_address
from eagerdbg.tui.theme import WIDE
from eagerdbg.tui.views.base import Shared, View
from eagerdbg.tui.widgets.chart import Trends
from eagerdbg.tui.widgets.details import Details
from eagerdbg.tui.widgets.lines import Lines
from eagerdbg.tui.widgets.page import Page
from eagerdbg.tui.widgets.table import OpsTable
from eagerdbg.tui.widgets.verdict import brief_explanation


class OpsView(View):
    NAME = "Ops"
    KEYS = keys.OPS

    def __init__(self, shared: Shared) -> None:
        super().__init__(shared)
        self.table = OpsTable(id="table", classes="first")
        self.verdict = Page(shared.jobs, fits=True, id="verdict")
        self.verdict.can_focus = False
        self.trends = Trends()
        self.details = Details(shared.jobs)
        self.selection: Selection | None = None
        self.following = False
        self._filter = ""
        self._history: list[tuple[int, str]] = []  # Indexes, each with the filter that was on.
        self._cause: int | None = None
        self._at_cause = True  # The user went there and has not left. Passing it by does not count.
        self._chain: list[int] = []

    def compose(self) -> ComposeResult:
        with Horizontal(id="banner"):
            yield from (self.verdict, self.trends)
        yield self.table
        yield self.details

    def present(self, reading: Reading) -> None:
        cause, here = reading.cause, reading.trace.folder
        self._cause = cause.place.index if cause and reading.culprit == here else None
        self._chain = reading.chains.get(here, [])
        if self.selection is not None and self.selection.trace.folder != here:
            self._history, self._at_cause = [], True
        self.trends.draw(reading.trend)
        self._show_verdict()
        self._apply(self._filter, patient=True)

    def useful_keys(self) -> list[keys.Key]:
        idle = {"s": self.screen.size.width >= WIDE, "F": not (self.shared.reading and self.shared.reading.unfinished)}
        return [key for key in self.KEYS if not idle.get(key.label)]

    def on_resize(self) -> None:
        self._show_verdict()

    def _show_verdict(self) -> None:
        reading = self.shared.reading
        if reading and reading.explanation:
            self.verdict.put(brief_explanation(reading.explanation, self.screen.size.height, self._at_cause))
        else:
            self.verdict.put(Text("Looking for a fault…", "dim"))

    def _apply(self, text: str, patient: bool = False) -> None:
        """Filter the table. The cursor keeps to the selected execution, or the nearest to it."""
        if self.shared.reading is None:
            return
        trace, text = self.shared.reading.trace, text.strip()
        self._filter = text
        if text:
            self.shared.jobs.submit("filter", lambda: apply_filter(trace, text), self._list, self._refused, patient)
        else:
            self.shared.jobs.cancel("filter")
            self._list(Selection(trace))

    def _refused(self, message: str) -> None:
        self.table.set_title(plain(message, "yellow"))

    def _list(self, selection: Selection) -> None:
        assert self.shared.reading
        grown = self.selection is not None and self.selection.trace is not selection.trace
        self.selection, chain = selection, set(self._chain)

        def mark(position: int) -> Text:
            index = selection.index(position)
            return Text("● " if index == self._cause else "│ " if index in chain else "  ", "bold red")

        note = (selection.advice or "no op matches") if selection.text else "The trace holds no executions."
        widths = self.shared.reading.widths
        self.table.list_ops(selection.trace, widths, len(selection), selection.row, mark, note)
        position = len(selection) - 1 if self.following else selection.nearest(self.shared.index or 0)
        if position != self.table.cursor or not grown:  # A run that grows leaves the mouse's scrolling alone.
            self.table.place(position, centre=True)
        self._select()

    def _select(self) -> None:
        selection = self.selection
        assert selection is not None
        if len(selection):
            self.shared.index = selection.index(self.table.cursor)
            self.trends.point_at_step(int(selection.trace.ops["step"][selection.row(self.table.cursor)]))
        if self._at_cause and self._cause not in (None, self.shared.index):
            self._at_cause = False
            self._show_verdict()
        self.details.show_op(selection.trace, self.shared.index if len(selection) else None)
        self.table.set_title(Text(" · ").join(self._whereabouts(selection)))

    def _whereabouts(self, selection: Selection) -> Iterator[Text]:
        if selection.text:
            yield plain(selection.text, "yellow")
        yield Text(f"{len(selection):,} of " * bool(selection.text) + plural(len(selection.trace), "op"))
        if len(selection) and self.shared.index in self._chain:
            link = f"link {self._chain.index(self.shared.index) + 1} of {len(self._chain)}"
            yield Text("the cause, " * (self.shared.index == self._cause) + link, "red")
        if self.following:
            yield Text("following", "green")

    @on(Lines.Moved, "#table")
    def _moved(self) -> None:
        self.following = False
        self._select()

    @on(Lines.Chosen, "#table")
    def _chosen(self) -> None:
        execution = self.shared.execution
        self.post_message(OpenView("Graph" if execution and execution.site.graph_id else "Tensor"))

    def go_to(self, index: int) -> None:
        """If the filter hides the execution, the filter goes."""
        trace = self.shared.reading.trace if self.shared.reading else None
        if trace is None or trace.row_of(index) is None:
            held = f": the trace has {trace.ops['index'][0]} to {trace.ops['index'][-1]}" if trace else ""
            self.shared.say(f"no execution {index}{held}")
            return
        if self.shared.index not in (None, index):
            self._history.append((self.shared.index or 0, self._filter))
        self.following, self.shared.index = False, index
        if index == self._cause:
            self._at_cause = True
            self._show_verdict()
        if self.selection and self.selection.trace is trace and self.selection.holds(index):
            self.table.place(self.selection.nearest(index), centre=True)
            self._select()
        else:
            self._apply("")

    def go_to_step(self, step: int) -> None:
        self._search(lambda selection, _: selection.start_of_step(step), f"no ops in step {step} or later")

    def _search(self, find: Callable[[Selection, int], int | None], otherwise: str) -> None:
        selection, position = self.selection, self.table.cursor
        if selection:
            self.work(
                lambda: find(selection, position),
                lambda found: self.shared.say(otherwise) if found is None else self.go_to(selection.index(found)),
            )

    def _walk(self, find: Callable[[Trace, Execution], flow.Ways]) -> None:
        if self.selection:
            trace, row = self.selection.trace, self.selection.row(self.table.cursor)
            self.work(lambda: find(trace, trace.execution_at(row)), self._offer)

    def _offer(self, ways: flow.Ways) -> None:
        if len(ways.indexes) == 1:
            self.go_to(ways.indexes[0])
        else:
            chooser = Chooser(ways.title, ways.labels, ways.likeliest)
            self.app.push_screen(chooser, lambda at: None if at is None else self.go_to(ways.indexes[at]))

    def action_producer(self) -> None:
        self._walk(flow.producers)

    def action_consumer(self) -> None:
        self._walk(flow.consumers)

    def action_counterpart(self) -> None:
        self._walk(flow.counterparts)

    def action_nonfinite(self, direction: int) -> None:
        otherwise = f"no {'later' if direction > 0 else 'earlier'} op has a NaN or an infinity"
        if self.selection and not self.selection.trace.mode.checks_health:
            otherwise = "this trace does not say which values are finite"
        self._search(lambda selection, position: selection.next_nonfinite(position, direction), otherwise)

    def action_step(self, direction: int) -> None:
        otherwise = f"this is the {'last' if direction > 0 else 'first'} step"
        self._search(lambda selection, position: selection.neighbouring_step(position, direction), otherwise)

    def action_chain(self, direction: int) -> None:
        here = self.shared.index or 0
        chain = self._chain[::direction]
        if ahead := [index for index in chain if (index - here) * direction > 0]:
            self.go_to(ahead[0])
        elif chain:
            self.shared.say(f"the chain {'ends' if direction > 0 else 'begins'} at #{chain[-1]}")
        else:
            self.shared.say("there is no chain from a cause to damage here")

    def action_back(self) -> None:
        if not self._history:
            self.shared.say("this is where you began")
            return
        self.following = False
        self.shared.index, text = self._history.pop()
        self._apply(text)

    def action_go(self) -> None:
        self.shared.prompt.ask("go to", "an index such as 1775, or a step such as s12", self._go)

    def _go(self, text: str) -> None:
        if address := parse_address(text):
            (self.go_to_step if address.is_step else self.go_to)(address.number)
        elif text.strip():
            self.shared.say(f"{text!r} is neither an index, such as 1775, nor a step, such as s12")

    def action_filter(self) -> None:
        start = self.shared.index

        def typed(text: str) -> None:
            self.shared.index = start  # A half-typed filter must not drag the cursor away.
            self._apply(text)

        example = "attn  op:log  module:h.3  file:model.py  step:10:20  phase:bwd  nonfinite  where SQL"
        self.shared.prompt.ask("filter", example, str, typed, self._filter)

    def action_clear(self) -> None:
        self._apply("")

    def action_follow(self) -> None:
        self.following = not self.following
        if self.selection is not None:
            self._list(self.selection)

    def action_swap(self) -> None:
        self.details.swap()

    def action_all_frames(self) -> None:
        self.details.stack.toggle_folding()
