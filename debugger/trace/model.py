"""The plain data that a trace hands out."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from numpy.typing import NDArray

from eagerdbg.log.entries import Counts
from eagerdbg.log.layout import BLANK, CHECKED, KIND_NAMES, NONFINITE, Arrival, Owner, Role
from eagerdbg.vocabulary import common_name

Json = dict[str, Any]


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str
    code: str
    owner: Owner

    def as_json(self) -> Json:
        return {**vars(self), "owner": self.owner.name.lower()}


UNKNOWN_FRAME = Frame("<unknown>", 0, "", "", Owner.FRAMEWORK)


@dataclass(frozen=True, eq=False)
class Stack:
    frames: tuple[Frame, ...] = ()  # Outermost first.
    module: str = ""

    @cached_property
    def user_frame(self) -> Frame:
        """The innermost frame in the user's own code, or else the nearest thing to it."""
        return min(reversed(self.frames), key=lambda frame: frame.owner, default=UNKNOWN_FRAME)

    @cached_property
    def model_frame(self) -> Frame | None:
        """The innermost frame of a library's code, when the user's line only calls into that library."""
        frame = next((frame for frame in reversed(self.frames) if frame.owner is not Owner.FRAMEWORK), None)
        return None if frame is self.user_frame else frame

    @property
    def telling_frame(self) -> Frame:
        """Where there is room for only one: the user's line is the same for every op of a library's model."""
        return self.model_frame or self.user_frame

    @property
    def calling_frame(self) -> Frame:
        """The user's line that runs the model: their innermost one outside any `forward`."""
        outside = itertools.takewhile(lambda frame: frame.function != "forward", self.frames)
        return [self.user_frame, *(frame for frame in outside if frame.owner is Owner.USER)][-1]


@dataclass(frozen=True, eq=False)
class Site:
    """Where and how an op is called. Many executions share one."""

    op_type: str
    phase: str
    stack: Stack  # For a backward op, that of its forward op.
    own_stack: Stack
    derivative: str = ""
    graph_id: str = ""
    thread: str = ""
    differentiable: bool = False

    @property
    def name(self) -> str:
        return common_name(self.op_type)

    def as_json(self) -> Json:
        frame, model = self.stack.user_frame, self.stack.model_frame
        return {
            "op_type": self.op_type or None,
            "file": frame.file,
            "line": frame.line,
            "phase": self.phase,
            "module": self.stack.module or None,
            "function": frame.function,
            "code": frame.code,
            "model_frame": model and model.as_json(),
            "derivative": self.derivative or None,
        }


@dataclass(frozen=True)
class Spec:
    dtype: str = "unknown"
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    device: str = ""
    device_id: int = 0
    storage_bytes: int = 0
    shape_known: bool = True  # If not, `shape` is just the number of elements, or 0 if that is unknown too.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        if self.shape_known:
            return f"{self.dtype}{list(self.shape)}"
        return f"{self.dtype}(size {self.size:,})" if self.size else self.dtype


@dataclass(frozen=True)
class Execution:
    index: int
    step: int
    site: Site
    time: float
    inputs: tuple[int, ...]  # Tensor ids.
    outputs: tuple[int, ...]
    forward: int | None  # The index of the forward op that it differentiates.
    flags: int  # The non-finite kinds in its results.
    arguments_id: int

    def as_json(self) -> Json:
        return {"index": self.index, "step": self.step, **self.site.as_json()}


@dataclass(frozen=True)
class Sighting:
    """Where a tensor that no recorded op made was first seen."""

    arrival: Arrival
    index: int  # Of the next execution.
    step: int
    stack: Stack
    parents: tuple[int, ...]  # What its storage was known to hold.


@dataclass(frozen=True)
class Tensor:
    id: int
    spec: Spec
    storage: int
    flags: int
    norm: float  # Euclidean; for a single element, its value; NaN when unknown.
    producer: int | None  # An execution's index.
    sighting: Sighting | None
    counts: Counts

    @property
    def nonfinite(self) -> bool:
        return bool(self.flags & NONFINITE)

    @property
    def uncounted(self) -> bool:
        """It is known to hold NaNs or infinities, and not how many, as on an accelerator."""
        return self.nonfinite and not any(self.counts)

    @property
    def health(self) -> str:
        if self.flags & NONFINITE == NONFINITE and not any(self.counts):  # As TensorFlow's CURT_HEALTH puts it.
            return "NaN or inf"
        if self.nonfinite:
            counted = zip(self.counts, KIND_NAMES.items(), strict=True)
            return ", ".join(
                f"{count:,} {name}" if count else name for count, (kind, name) in counted if self.flags & kind
            )
        return "finite" if self.flags & CHECKED else "unwritten" if self.flags & BLANK else ""


class Mark(NamedTuple):
    """The program used a tensor in some role."""

    tensor: int
    role: Role
    index_: int  # Of the next execution.
    step: int
    name: str
    stack: Stack


class KeptValue(NamedTuple):
    array: NDArray[Any]
    start: tuple[int, ...]  # Where the array begins in the whole tensor, when it is only a part.
