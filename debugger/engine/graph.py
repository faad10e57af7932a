"""The plain data of a computation."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

from eagerdbg.engine.errors import EngineError
from eagerdbg.engine.shapes import AnyShape, Array, Attrs, Dims

NO_ATTRS: Attrs = MappingProxyType({})


class VersionedHandle(NamedTuple):
    """The first `version` instructions of a computation, which never change."""

    handle: int
    version: int


class Metadata(NamedTuple):
    op_type: str = ""
    name: str = ""
    source_file: str = ""
    source_line: int = 0
    module: str = ""
    phase: str = "forward"

    @property
    def place(self) -> str:
        return f"{self.source_file}:{self.source_line}"


@dataclass(frozen=True)
class Sharding:
    """One device, or a grid with `tiles[axis]` devices along each axis. It labels an op and never changes a value."""

    devices: tuple[str, ...]
    tiles: Dims = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "devices", (self.devices,) if isinstance(self.devices, str) else tuple(self.devices))  # type: ignore[unreachable, unused-ignore]
        object.__setattr__(self, "tiles", tuple(self.tiles))
        if math.prod(self.tiles) != len(self.devices) or min(self.tiles, default=1) < 1:
            raise EngineError(f"tiles of {self.tiles} do not use the {len(self.devices)} devices once each")

    def __str__(self) -> str:
        return ",".join(self.devices)


class Instruction(NamedTuple):
    op: str
    operands: tuple[int, ...]  # Positions of earlier instructions.
    attrs: Attrs
    shape: AnyShape
    metadata: Metadata
    sharding: Sharding | None = None
    callees: tuple[VersionedHandle, ...] = ()
    literal: Array | None = None  # A constant's read-only value.
    forward: int | None = None  # For a backward op, the position of the op that it differentiates.


class Signature(NamedTuple):
    name: str
    parameters: dict[int, AnyShape]  # A version cut short by `version_at` may lack some numbers.
    result: AnyShape
    depth: int  # How deeply its calls nest.

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(str(shape) for _, shape in sorted(self.parameters.items()))}) -> {self.result}"


class Computation:
    """A list of instructions that only grows, so a reader who has noted the version needs no lock."""

    def __init__(self, handle: int, name: str) -> None:
        self.handle, self.name = handle, name
        self.instructions: list[Instruction] = []
        self.parameter_numbers: set[int] = set()
        self._parameter_positions: list[int] = []
        self._depths: list[int] = [0]  # By version.

    @property
    def version(self) -> int:
        return len(self.instructions)

    def append(self, instruction: Instruction, callees: Sequence[Signature] = ()) -> int:
        """Adds a checked instruction and returns its position."""
        position = len(self.instructions)
        if instruction.op == "parameter":
            self.parameter_numbers.add(instruction.attrs["number"])
            self._parameter_positions.append(position)
        self._depths.append(max([self._depths[-1], *[each.depth + 1 for each in callees]]))
        self.instructions.append(instruction)  # Last, because it publishes the new version.
        return position

    def signature(self, version: int) -> Signature:
        positions = self._parameter_positions[: bisect_left(self._parameter_positions, version)]
        parameters = {self.instructions[at].attrs["number"]: self.instructions[at].shape for at in positions}
        return Signature(self.name, parameters, self.instructions[version - 1].shape, self._depths[version])


def missing_parameter(numbers: Iterable[int]) -> int | None:
    return next((expected for expected, number in enumerate(sorted(numbers)) if number != expected), None)


def reachable(instructions: Sequence[Instruction], result: int) -> list[Instruction]:
    """The parameters and whatever feeds `result`, renumbered, with the result last."""
    needed = [False] * len(instructions)
    needed[result] = True
    for position in range(result, -1, -1):
        if needed[position]:
            for operand in instructions[position].operands:
                needed[operand] = True
    order = [at for at, each in enumerate(instructions) if at != result and (needed[at] or each.op == "parameter")]
    moved = {old: new for new, old in enumerate([*order, result])}
    return [renumbered(instructions[old], moved) for old in moved]


def renumbered(instruction: Instruction, moved: dict[int, int]) -> Instruction:
    operands = tuple(moved[operand] for operand in instruction.operands)
    forward = None if instruction.forward is None else moved.get(instruction.forward)
    return instruction._replace(operands=operands, forward=forward)
