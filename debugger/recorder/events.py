"""What the recorder queues for the journal, in program order."""

import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray

from eagerdbg.blame import Blames, Operation
from eagerdbg.log.entries import Site, Spec, Stack, Tensor, Text
from eagerdbg.log.layout import Arrival, Role

# Flags of a value beyond those of the format. They are gone by the time it is written.
PENDING = 1 << 8  # Its summary is still on a device.
INHERITS = 1 << 9  # Its summary will be that of the op's first operand.

Window = tuple[int, Hashable]  # A tensor's offset in its storage, and its shape, strides and dtype.


class Storage(weakref.ref[Any]):
    """A weak reference to a framework's buffer, with what is known of its contents."""

    __slots__ = ("blank", "contents", "exposed", "id", "key", "name", "named_from", "place", "role", "windows")
    id: int
    key: int  # The id() of the buffer.
    place: tuple[int, Any]  # Its size in bytes, and its device.
    windows: dict[Window, "Value"]  # The values that are still current.
    contents: list["Value"]  # The last value that filled it, then the partial writes since.
    blank: int | None  # While part of it is unwritten: a fingerprint of its bytes, or 0 if none could be taken.
    exposed: Stack | None  # Where it was handed to code that can write it unseen.
    role: Role | None
    name: Text | None
    named_from: int  # The id of the first value that bore the name.


@dataclass(slots=True, eq=False)
class MeasuredSpec(Spec):
    measure: Callable[[Any], float] | None  # The quick way to a tensor's norm, if there is one.
    window: Window  # That of the first tensor like this. Most have the same, and share this one.
    covers_storage: bool
    deferred: bool  # Its tensors are summarised on their device.


@dataclass(slots=True, eq=False)
class Value(Tensor):
    """One value of a tensor. It holds no reference to the tensor itself."""

    spec: MeasuredSpec
    home: Storage
    window: Window
    blames: Blames | None = None


@dataclass(slots=True, eq=False)
class Call:
    """An op at a site with given arguments: all that repeats from one execution to the next."""

    site: Site
    arguments: Text
    operation: Operation
    tests_finiteness: bool


# index, time, step, call, the forward op's execution or None, operands, results, their flags joined.
# A bare tuple, because one is made for every op.
Execution = tuple[int, float, int, Call, Any, Sequence[Value], Sequence[Value], int]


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
    step: int
    time: float
    statistics: StepStatistics | None = None  # For a step that was only watched. Otherwise they come from its marks.


class NewSegment(NamedTuple):
    pass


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


Event = Execution | Seen | Mark | Update | StepEnd | Digest | Kept | Evidence | Note | NewSegment
