"""The one point through which every executed op passes, and the observer who may watch it.

The engine knows nothing of recording. An adapter subclasses `Observer` and calls `subscribe`. Its methods run on the
program's thread and below the program's frames, and they must not run engine ops themselves.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from eagerdbg.engine.context import context
from eagerdbg.engine.errors import EngineError
from eagerdbg.engine.graph import Metadata, Sharding
from eagerdbg.engine.ops import Op
from eagerdbg.engine.planner import Lifetime
from eagerdbg.engine.shapes import Array, Attrs, Shape
from eagerdbg.engine.tracker import Program


class Cell:
    """One value. An update of a tensor makes a new cell, and a copy of the same value inherits the tag.

    In a planned run `array` lies in the arena, which later ops overwrite: copy it during the call to keep it.
    """

    __slots__ = ("__weakref__", "array", "number", "tag")

    def __init__(self, array: Array, tag: Any = None, number: float | None = None) -> None:
        self.array = array
        self.tag = tag  # The observer's own slot, such as for a tensor id. It outlasts the subscription.
        self.number = number  # The Python number that it stands for among an eager op's operands, as it was given.


class Origin(NamedTuple):
    """Where an op belongs. An eager op has no metadata: its place is the current stack."""

    phase: str  # "forward", "backward" or "optimizer"
    module: str
    forward: Any  # For a backward op, what `on_op` returned for the op that it differentiates.
    metadata: Metadata | None = None
    sharding: Sharding | None = None


class Parameter(NamedTuple):
    name: str
    value: Cell
    gradient: Cell | None
    has_optimizer: bool


class Run(NamedTuple):
    """One run of a whole computation. Tuples among its arguments are flattened."""

    program: Program  # Has `name`, `graph_id`, `instructions` and `snapshot()`.
    arguments: Sequence[Cell]
    lifetimes: Mapping[int, Lifetime]  # By the position of the instruction that owns the buffer. Empty if unplanned.
    arena_bytes: int
    origin: Origin


class Observer:
    """Every method does nothing until it is overridden."""

    def on_op(self, op: str, operands: Sequence[Cell], attrs: Attrs, results: Sequence[Cell], origin: Origin) -> Any:
        """An op has run, and no buffer has been reused yet. What this returns comes back as `Origin.forward`.

        `call`, `map`, `reduce`, `while_loop` and `cond` are reported after the runs that they made, whose results
        they may pass on with their tags.
        """

    def on_failure(self, op: str, operands: Sequence[Cell], attrs: Attrs, error: EngineError, origin: Origin) -> None:
        """An op is about to raise."""

    def on_input(self, value: Cell) -> None:
        """The program made a tensor from its own data."""

    def on_read(self, value: Cell) -> None:
        """A value leaves the engine: `item`, `numpy`, `tolist`, printing, a truth test, or a result of `run`."""

    def on_loss(self, loss: Cell) -> None:
        """A backward pass starts from this value."""

    def on_parameter(self, parameter: Parameter) -> None:
        """A parameter was created, or got a new value or a new gradient."""

    def on_update(self, optimizer: object, parameters: Sequence[Parameter]) -> None:
        """An optimizer is about to apply these gradients."""

    def on_update_end(self, optimizer: object, parameters: Sequence[Parameter]) -> None:
        """The update is complete, and the parameters have these values."""

    def on_run(self, run: Run) -> None:
        """A computation starts. Runs nest."""

    def on_run_end(self, run: Run, results: Sequence[Cell] | None) -> Any:
        """The computation has finished, or has raised if `results` is None. It returns a token, like `on_op`."""


observer: Observer | None = None


def subscribe(new: Observer | None) -> Observer | None:
    """Makes `new` the process's one observer and returns the previous one."""
    global observer
    previous, observer = observer, new
    return previous


def eager_origin() -> Origin:
    return Origin(context.phase, context.module, context.forward)


def execute(
    op: Op,
    operands: Sequence[Cell],
    attrs: Attrs,
    shape: Shape,
    origin: Origin | None = None,
    out: Array | None = None,
    scratch: Array | None = None,
) -> tuple[Cell, Any]:
    """Runs one op, and returns its result and the observer's token for it."""
    try:
        result = Cell(op.compute([cell.array for cell in operands], attrs, shape, out, scratch))
    except EngineError as error:
        report_failure(op.name, operands, attrs, error, origin)
        raise
    return result, None if observer is None else report(op.name, operands, attrs, (result,), origin)


def report(op: str, operands: Sequence[Cell], attrs: Attrs, results: Sequence[Cell], origin: Origin | None) -> Any:
    watching = observer
    return None if watching is None else watching.on_op(op, operands, attrs, results, origin or eager_origin())


def report_failure(op: str, operands: Sequence[Cell], attrs: Attrs, error: EngineError, origin: Origin | None) -> None:
    if watching := observer:
        watching.on_failure(op, operands, attrs, error, origin or eager_origin())
