"""What the recorder queues for the journal, in program order."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple

from numpy.typing import NDArray

from eagerdbg.blame import Operation
from eagerdbg.log.entries import Site, Stack, Text
from eagerdbg.log.layout import Arrival, Role
from eagerdbg.recorder.values import Value


@dataclass(slots=True, eq=False)
class Call:
    """An op at a site with given arguments: all that repeats from one execution to the next."""

    site: Site
    arguments: Text
    operation: Operation
    tests_finiteness: bool


# A bare tuple, because one is made for every op.
Execution = tuple[int, float, int, Call, Any, Sequence[Value], Sequence[Value], int]
INDEX: Final = 0
TIME: Final = 1
STEP: Final = 2
CALL: Final = 3
FORWARD: Final = 4  # The execution of its forward op, or None.
INPUTS: Final = 5
OUTPUTS: Final = 6
FLAGS: Final = 7  # Those of all its outputs, joined.
FIELDS: Final = 8


def with_forward(execution: Execution, forward: Execution | None) -> Execution:
    index, time, step, call, _, inputs, outputs, flags = execution
    return index, time, step, call, forward, inputs, outputs, flags


class Moment(NamedTuple):
    index_: int  # Of the next execution.
    step: int
    stack: Stack


class Seen(NamedTuple):
    value: Value
    at: Moment
    arrival: Arrival
    parents: Sequence[Value]


class Mark(NamedTuple):
    value: Value
    at: Moment
    role: Role
    name: Text | None


class Update(NamedTuple):
    """An optimizer is about to apply these gradients."""

    at: Moment
    parameters: Sequence[Value]
    gradients: Sequence[Value]


@dataclass
class StepStatistics:
    """The columns of the `steps` table that follow the step and the time."""

    loss: float = math.nan
    gradient_norm: float = 0.0
    parameter_norm: float = 0.0
    loss_scale: float = math.nan
    flags: int = 0


class StepEnd(NamedTuple):
    index_: int  # Of the next execution.
    step: int
    time: float
    statistics: StepStatistics | None = None  # For a step that was only watched. Otherwise they come from its marks.


class NewSegment(NamedTuple):
    index_: int  # Of its first execution.


class Digest(NamedTuple):
    value: Value
    digest: int


class Kept(NamedTuple):
    tensor: int
    array: NDArray[Any]
    start: Sequence[int] = ()


@dataclass(eq=False)
class Capsule:
    values: list[Kept] = field(default_factory=list)  # The result first. Emptied once written or given up.
    index: int = 0
    partial: bool = False
    bad_rows: Sequence[int] = ()
    bad_row_count: int = 0

    @property
    def nbytes(self) -> int:
        return sum(kept.array.nbytes for kept in self.values)


class Evidence(NamedTuple):
    """Queued just before the execution that made `result`."""

    make_capsule: Callable[[], Capsule | None]  # Called only if the result turns out to be a fault.
    result: Value


class Note(NamedTuple):
    """A rare kind of note, already in its final form."""

    notes: Any
    stack: Stack | None = None  # One that the notes refer to.


Event = Execution | Seen | Mark | Update | StepEnd | Digest | Kept | Evidence | Note | NewSegment
