"""What the writer is given. Each definition is made once, shared, and compared by identity."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from eagerdbg.log.layout import Owner


@dataclass(slots=True, eq=False)
class Frame:
    id: int
    file: str
    line: int
    function: str
    owner: Owner


@dataclass(slots=True, eq=False)
class Stack:
    id: int
    outer: "Stack | None"
    own_frames: tuple[Frame, ...]
    module: str

    def outwards(self) -> Iterator[Frame]:
        """Every frame, from the innermost."""
        stack: Stack | None = self
        while stack is not None:
            yield from reversed(stack.own_frames)
            stack = stack.outer


@dataclass(slots=True, eq=False)
class Site:
    id: int
    op_type: str
    phase: str
    stack: Stack
    forward_stack: Stack | None = None
    derivative: str = ""
    graph_id: str = ""
    thread: str = ""
    differentiable: bool = False


@dataclass(slots=True, eq=False)
class Text:
    id: int
    text: str


@dataclass(slots=True, eq=False)
class Spec:
    id: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: str
    storage_bytes: int
    size: int = field(init=False)
    is_row_major: bool = field(init=False)

    def __post_init__(self) -> None:
        self.size = math.prod(self.shape)
        packed = tuple(math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))
        self.is_row_major = self.strides == packed


class Counts(NamedTuple):
    nan: int = 0
    pos_inf: int = 0
    neg_inf: int = 0


class Profile(NamedTuple):
    """Statistics of the finite elements."""

    negative: int
    zero: int
    min: float
    max: float
    mean: float


class Detail(NamedTuple):
    """The parts of a summary that most tensors lack."""

    counts: Counts = Counts()
    profile: Profile | None = None
    digest: int | None = None


@dataclass(slots=True, eq=False)
class Tensor:
    id: int
    storage: int
    spec: Spec
    flags: int
    norm: float  # Euclidean; for a single element, its value; NaN when unknown.
    detail: Detail | None
