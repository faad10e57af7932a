"""The engine's computation behind an execution: its instructions, those it embeds, and its buffers' lifetimes."""

from typing import TYPE_CHECKING, NamedTuple

from rich.text import Text
from textual import on
from textual.app import ComposeResult
from textual.containers import Container

from eagerdbg.errors import EagerdbgError
from eagerdbg.render.console import file_line, plain
from eagerdbg.text import plural
from eagerdbg.trace.query import rows_at_sites
from eagerdbg.trace.trace import Trace
from eagerdbg.tui import keys
from eagerdbg.tui.loading import Reading
from eagerdbg.tui.selection import next_where
from eagerdbg.tui.views.base import Shared, View
from eagerdbg.tui.widgets.arena import Arena, Lifetimes, lifetime_bar
from eagerdbg.tui.widgets.lines import Lines

if TYPE_CHECKING:  # The engine is loaded only for a trace that needs it.
    from eagerdbg.analysis.computations import RecordedComputation
    from eagerdbg.engine.graph import Computation

_BUFFER_WIDTH = 12


class Listing(NamedTuple):
    computation: "Computation"
    texts: list[str]
    lifetimes: Lifetimes


class GraphView(View):
    NAME = "Graph"
    KEYS = keys.GRAPH

    def __init__(self, shared: Shared) -> None:
        super().__init__(shared)
        self.instructions = Lines("instructions", id="instructions", classes="first")
        self.computations, self.arena = Lines("computations", id="computations"), Arena(id="arena")
        self.listings: list[Listing] = []
        self._callers: list[tuple[int, int]] = []  # A computation, and the instruction in it.
        self._shown: tuple[object, ...] = ()
        self._origin = ""

    def compose(self) -> ComposeResult:
        yield from (self.instructions, Container(self.computations, self.arena))

    def present(self, reading: Reading) -> None:
        index = self.shared.index or 0
        if self._shown != (reading.trace.folder, index) or not self.listings:
            self._shown = reading.trace.folder, index
            self.work(lambda: _listings_near(reading.trace, index), self._show, self._note)

    def _note(self, note: str) -> None:
        self.listings = []
        self.add_class("-empty")
        self.instructions.set_title("computation")
        self.instructions.show(0, self._instruction, note=note)

    def _show(self, found: tuple[str, list[Listing]]) -> None:
        def line(position: int) -> Text:
            computation = self.listings[position].computation
            name = plain(("  " if position else "") + computation.name, "bold")
            return Text.assemble(name, (f"  {plural(computation.version, 'instruction')}", "dim"))

        self._origin, self.listings = found
        self._callers = []
        self.remove_class("-empty")
        self.computations.show(len(self.listings), line)
        self._enter(0, 0)

    @property
    def _listing(self) -> Listing:
        return self.listings[self.computations.cursor]

    def _enter(self, computation: int, instruction: int) -> None:
        self.computations.place(computation)
        listing = self._listing
        role = f"embedded in {self.listings[0].computation.name}" if self.computations.cursor else self._origin
        self.instructions.set_title(plain(f"{listing.computation.name}, {role}"))
        self.instructions.show(len(listing.texts), self._instruction, self._heading)
        self.instructions.place(instruction)
        self._point()

    def _columns(self, text: Text, line: Text, buffer: str, lifetime: Text) -> Text:
        line.truncate(self._column_width, overflow="ellipsis", pad=True)
        right = Text.assemble(" ", line)
        if self._listing.lifetimes:
            lifetime.truncate(self._column_width, pad=True)
            right += Text.assemble(f"{buffer:>{_BUFFER_WIDTH}} ", lifetime)
        text.truncate(self.instructions.room - right.cell_len, overflow="ellipsis", pad=True)
        return text + right

    @property
    def _column_width(self) -> int:
        """Of the source line, and of the lifetime."""
        return self.instructions.room // 6

    def _heading(self) -> Text:
        heading = self._columns(Text("instruction"), Text("line"), "buffer", Text("lifetime"))
        heading.stylize("bold dim")
        return heading

    def _instruction(self, position: int) -> Text:
        listing = self._listing
        place, life = listing.computation.instructions[position].metadata, listing.lifetimes.get(position)
        text = plain(listing.texts[position])
        text.highlight_regex(r"%\d+", "cyan")
        text.highlight_regex(r"(?<== )\w+(?=\()", "bold magenta" if place.phase == "backward" else "bold")
        if callees := [self.listings[at].computation.name for at in self._callees(position)]:
            text += plain(f" → {', '.join(callees)}", "yellow")
        line = plain(file_line(place.source_file, place.source_line) * bool(place.source_file), "cyan")
        bar = lifetime_bar(life, len(listing.texts), self._column_width) if life else Text()
        return self._columns(text, line, f"{life.size:,} B" if life else "", bar)

    def _callees(self, position: int) -> list[int]:
        handles = [listing.computation.handle for listing in self.listings]
        instruction = self._listing.computation.instructions[position]
        return [handles.index(handle) for handle, _ in instruction.callees]

    @on(Lines.Moved, "#instructions")
    def _point(self) -> None:
        listing = self._listing
        self.arena.draw(listing.lifetimes, len(listing.texts), self.instructions.cursor)

    @on(Lines.Moved, "#computations")
    def _computation_moved(self) -> None:
        self._enter(self.computations.cursor, 0)

    @on(Lines.Chosen, "#instructions")
    def _chosen(self) -> None:
        if callees := self._callees(self.instructions.cursor):
            self._callers.append((self.computations.cursor, self.instructions.cursor))
            self._enter(callees[-1], 0)
        else:
            self.shared.say("this instruction calls no computation")

    def action_back(self) -> None:
        if self.listings:
            self._enter(*(self._callers.pop() if self._callers else (0, 0)))

    def action_computation(self, direction: int) -> None:
        if self.listings:
            self._enter(self.computations.cursor + direction, 0)

    def action_run(self, direction: int) -> None:
        if reading := self.shared.reading:
            trace, here = reading.trace, self.shared.index or 0
            self.work(lambda: _next_run(trace, _run_near(trace, here) or here, direction), self.select)


def _next_run(trace: Trace, index: int, direction: int) -> int | None:
    row = next_where(rows_at_sites(trace, lambda site: bool(site.graph_id)), trace.row_of(index) or 0, direction)
    return None if row is None else int(trace.ops["index"][row])


def _run_near(trace: Trace, index: int) -> int | None:
    """This execution, or else the next that has a graph: a run is recorded just after the ops in it."""
    own = trace.row_of(index) is not None and trace.execution(index).site.graph_id
    return index if own else _next_run(trace, index, 1) or _next_run(trace, index, -1)


def _listings_near(trace: Trace, index: int) -> tuple[str, list[Listing]]:
    from eagerdbg.analysis.computations import read_computation

    if (found := _run_near(trace, index)) is None:
        raise EagerdbgError(
            "No execution in this trace has a graph_id: every op ran on its own.\n"
            "A computation that runs on eagerdbg's engine shows here, with its buffers' lifetimes."
        )
    execution = trace.execution(found)
    graph_id = execution.site.graph_id
    if (recorded := read_computation(trace, graph_id)) is None:
        raise EagerdbgError(
            f"#{found} {execution.site.op_type} belongs to the graph {graph_id}, which its framework built.\n"
            f"Only the engine's are kept. In the Ops tab, the filter graph:{graph_id} lists its executions."
        )
    return f"run as #{found} in step {execution.step}", _listings(trace, recorded)


def _listings(trace: Trace, recorded: "RecordedComputation") -> list[Listing]:
    """The entry, and then those that it embeds. One of those that ran has a record, and so a plan, of its own."""
    from eagerdbg.analysis.computations import computation_names, instruction_text, read_computation

    def texts(computation: "Computation") -> list[str]:
        return [instruction_text(*each) for each in enumerate(computation.instructions)]

    embedded = recorded.embedded.values()
    names = {each.name for each in embedded}
    ran = [read_computation(trace, graph_id) for graph_id, name in computation_names(trace).items() if name in names]
    plans = {(each.entry.name, *texts(each.entry)): each.lifetimes for each in ran if each}
    inner = [Listing(each, texts(each), plans.get((each.name, *texts(each)), {})) for each in embedded]
    return [Listing(recorded.entry, texts(recorded.entry), recorded.lifetimes), *inner]
