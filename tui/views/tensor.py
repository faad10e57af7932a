"""The elements of the selected op's tensors, where a capsule or the full-tensor mode kept them."""

import math
from typing import NamedTuple

from rich.text import Text
from textual import on
from textual.app import ComposeResult
from textual.containers import Horizontal

from eagerdbg.errors import EagerdbgError
from eagerdbg.modes import Mode
from eagerdbg.render.console import plain
from eagerdbg.render.inspection import tensor_line
from eagerdbg.trace.inspection import tensor_json
from eagerdbg.trace.model import Execution, Json
from eagerdbg.trace.trace import Trace
from eagerdbg.tui import keys
from eagerdbg.tui.cells import short_op
from eagerdbg.tui.loading import Reading
from eagerdbg.tui.messages import OpenView
from eagerdbg.tui.views.base import Shared, View
from eagerdbg.tui.widgets.grid import Grid, Histogram, Map
from eagerdbg.tui.widgets.lines import Lines
from eagerdbg.tui.window import Position, Window, window_on

_LISTED = 500


class _Entry(NamedTuple):
    role: str
    tensor: Json


class _Opened(NamedTuple):
    window: Window
    cell: tuple[int, int]  # Where the cursor starts.
    title: str


class TensorView(View):
    NAME = "Tensor"
    KEYS = keys.TENSOR

    def __init__(self, shared: Shared) -> None:
        super().__init__(shared)
        self.tensors, self.grid = Lines(id="tensors"), Grid(id="grid", classes="first")
        self.map, self.histogram = Map(shared.jobs, id="map"), Histogram(shared.jobs, id="histogram")
        self.wanted: int | None = None  # The tensor to open on.
        self._listed: list[_Entry] = []
        self._shown: tuple[object, ...] = ()
        self._slice = ""
        self._position: Position | None = None  # It carries over, to show one element before and after the op.

    def compose(self) -> ComposeResult:
        yield from (self.tensors, self.grid, Horizontal(self.map, self.histogram, id="pictures"))

    def present(self, reading: Reading) -> None:
        execution, wanted = self.shared.execution, self.wanted
        if self._shown == (reading.trace.folder, self.shared.index) and wanted is None:
            return
        self._shown, self.wanted = (reading.trace.folder, self.shared.index), None
        self._slice, self._position = "", None
        if execution is None:
            self._list([], None)
        else:
            op = f"#{execution.index} {short_op(execution.site.op_type)}, step {execution.step}"
            self.tensors.set_title(plain(f"tensors of {op}"))
            self.work(lambda: _tensors_of(reading.trace, execution, wanted), lambda found: self._list(found, wanted))

    def _list(self, listed: list[_Entry], wanted: int | None) -> None:
        role_width = max((len(entry.role) for entry in listed), default=0)

        def line(position: int) -> Text:
            role, tensor = listed[position]
            text = Text.assemble(plain(role.ljust(role_width + 2), "bold"), tensor_line(tensor))
            text.truncate(self.tensors.room, overflow="ellipsis")
            return text

        def interest(position: int) -> tuple[bool, ...]:
            role, tensor = listed[position]
            return tensor["id"] == wanted, tensor["kept"], tensor["nonfinite"], role == "result"

        self._listed = listed
        self.tensors.styles.height = max(len(listed), 1) + self.tensors.styles.gutter.height
        self.tensors.show(len(listed), line, note="There are no tensors here.")
        self.tensors.place(max(range(len(listed)), key=interest, default=0))
        self._open()

    @on(Lines.Moved, "#tensors")
    def _open(self) -> None:
        if self._listed and self.shared.reading:
            trace, tensor, text = self.shared.reading.trace, self._listed[self.tensors.cursor].tensor, self._slice
            position = self._position
            self.work(lambda: _window_at(trace, tensor, text, position), self._show, self._refused)
        else:
            self._refused("")

    def _show(self, opened: _Opened) -> None:
        window, cell, title = opened
        self.remove_class("-empty")
        self.grid.show_window(window, title)
        self.map.draw(window)
        self.histogram.draw(window)
        self._point_at(cell)

    def _refused(self, message: str) -> None:
        if self._slice and self.grid.window:
            self.grid.set_title(plain(f"[{self._slice}] {message}", "yellow"))
        else:
            self.add_class("-empty")
            self.grid.show_window(None, "values", message)

    def _point_at(self, cell: tuple[int, int] | None) -> None:
        if cell is None:
            self.shared.say("there is no further NaN or infinity")
        else:
            self.grid.point_at(*cell)
            self._moved()

    @on(Lines.Moved, "#grid")
    def _moved(self) -> None:
        if window := self.grid.window:
            self._position = window.position(self.grid.cursor, self.grid.column)
            self.grid.point_at(self.grid.cursor, self.grid.column)
            self.map.point_at(self.grid.cursor, self.grid.column)

    def on_map_picked(self, message: Map.Picked) -> None:
        self._point_at((message.row, message.column))

    def action_tensor(self, direction: int) -> None:
        self._slice = ""
        self.tensors.action_move(direction)

    def action_column(self, direction: int) -> None:
        self._point_at((self.grid.cursor, self.grid.column + direction))

    def action_nonfinite(self, direction: int) -> None:
        if window := self.grid.window:
            row, column = self.grid.cursor, self.grid.column
            self.work(lambda: window.next_nonfinite(row, column, direction), self._point_at)

    def action_slice(self) -> None:
        self.shared.prompt.ask("slice", "0, :, 10:20", str, self._cut, self._slice)

    def _cut(self, text: str) -> None:
        self._slice = text.strip()
        self._open()

    def action_clear(self) -> None:
        if self._slice:
            self._cut("")
        else:
            self.post_message(OpenView("Ops"))

    def action_kept(self, direction: int) -> None:
        if reading := self.shared.reading:
            here = self.shared.index or 0
            self.work(lambda: _next_kept(reading.trace, here, direction), self.select)


def _tensors_of(trace: Trace, execution: Execution, wanted: int | None) -> list[_Entry]:
    arguments = trace.arguments(execution)
    names = {value.get("operand"): name for name, value in arguments.items() if isinstance(value, dict)}
    roles = [(names.get(at, "operand"), number) for at, number in enumerate(execution.inputs[:_LISTED])]
    roles += [("result", number) for number in execution.outputs[:_LISTED]]
    capsule = trace.capsule(execution.index)
    others = [*(capsule.tensors[:_LISTED] if capsule else ()), *([] if wanted is None else [wanted])]
    for number in (each for each in others if each not in (*execution.inputs, *execution.outputs)):
        maker = trace.producer(trace.tensor(number))
        roles.append((f"from {maker.site.name}" if maker else "earlier", number))
    return [_Entry(role, tensor_json(trace, trace.tensor(number))) for role, number in roles]


def _window_at(trace: Trace, tensor: Json, text: str, position: Position | None) -> _Opened:
    kept, shape = trace.value(tensor["id"]), tuple(tensor["shape"] or ())
    if kept is None:
        raise EagerdbgError(_why_not_kept(trace, tensor))
    window = window_on(kept, shape, text)
    cell = (None if position is None else window.cell(position)) or window.next_nonfinite(0, -1, 1) or (0, 0)
    held = ", ".join(f"{start}:{start + size}" for start, size in zip(kept.start, kept.array.shape, strict=True))
    name = f"t{tensor['id']}[{text}]" if text else f"t{tensor['id']}"
    return _Opened(window, cell, name if kept.array.size >= math.prod(shape) else f"{name} (only [{held}] was kept)")


def _why_not_kept(trace: Trace, tensor: Json) -> str:
    lines = [f"The elements of t{tensor['id']} were not kept."]
    if trace.translated:
        lines += ["Of TensorFlow's dumps, only those made with tensor_debug_mode FULL_TENSOR hold them."]
    elif trace.mode is not Mode.FULL_TENSOR:
        lines += [
            "A default trace keeps them only around an op that makes a NaN or an infinity.",
            "To keep them all, record with --mode full-tensor, and --steps A:B to limit the size.",
        ]
    if trace.notes.values:
        lines += ["Press , or . for the nearest op whose values were kept."]
    return "\n".join(lines)


def _next_kept(trace: Trace, index: int, direction: int) -> int | None:
    if trace.mode is Mode.FULL_TENSOR:
        return None if trace.row_of(index + direction) is None else index + direction
    held = [capsule.index for capsule in trace.notes.capsules if trace.row_of(capsule.index) is not None]
    ahead = [each for each in held if (each - index) * direction > 0]
    return min(ahead, key=lambda each: abs(each - index), default=None)
