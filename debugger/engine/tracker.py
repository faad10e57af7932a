"""Owns computations, and gives them out by handle and version: as snapshots, or lowered to run."""

import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from eagerdbg.engine.errors import ComputationNotFound
from eagerdbg.engine.graph import Computation, Instruction, Signature, VersionedHandle, reachable
from eagerdbg.engine.snapshot import Snapshot, decode, encode, with_handles

_tracker_numbers = itertools.count(1)


@dataclass(frozen=True)
class Config:
    planned: bool = True  # Run in one preplanned arena; otherwise each result is allocated as it is made.
    poison: bool = False  # Overwrite freed ranges of the arena, to expose a buffer that is read too late.
    alignment: int = 64
    effort: float = 0.01  # For `plan_arena`.


class Program(NamedTuple):
    """One version of one computation. Its result is its last instruction."""

    id: VersionedHandle
    graph_id: str  # The same for every run of this version, and distinct from all others in the process.
    signature: Signature
    instructions: tuple[Instruction, ...]
    snapshot: Callable[[], Snapshot]

    @property
    def name(self) -> str:
        return self.signature.name


class Module(NamedTuple):
    programs: tuple[Program, ...]  # Callees before callers.
    config: Config
    later_parameters: int  # How many parameters the entry had gained by the time of lowering.

    @property
    def entry(self) -> Program:
        return self.programs[-1]


class Positioned(Protocol):
    def prefix(self) -> VersionedHandle: ...


class Tracker:
    def __init__(self) -> None:
        self._number = next(_tracker_numbers)
        self._computations: dict[int, Computation] = {}
        self._lock = threading.Lock()

    def __str__(self) -> str:
        with self._lock:
            return "\n".join(f"{each.handle} v{each.version} {each.name}" for each in self._computations.values())

    def new_computation(self, name: str) -> int:
        with self._lock:
            handle = len(self._computations) + 1
            self._computations[handle] = Computation(handle, name)
        return handle

    def resolve(self, handle: int) -> Computation:
        if not isinstance(handle, int) or handle not in self._computations:
            raise ComputationNotFound(f"no computation has the handle {handle!r}")
        return self._computations[handle]

    def pin(self, target: int | VersionedHandle) -> VersionedHandle:
        """Checks a versioned handle. A bare handle stands for its latest version."""
        handle, version = target if isinstance(target, tuple) else (target, self.resolve(target).version)
        computation = self.resolve(handle)
        if not 0 < version <= computation.version:
            lack = f"no version {version}" if computation.version else "no ops"
            raise ComputationNotFound(f"computation {handle} ({computation.name!r}) has {lack}")
        return VersionedHandle(handle, version)

    def version_at(self, value: Positioned) -> VersionedHandle:
        """The computation as it stood just after the op that made `value`, which is therefore its result."""
        return self.pin(value.prefix())

    def signature(self, target: int | VersionedHandle) -> Signature:
        handle, version = self.pin(target)
        return self.resolve(handle).signature(version)

    def instructions(self, target: int | VersionedHandle) -> list[Instruction]:
        handle, version = self.pin(target)
        return self.resolve(handle).instructions[:version]

    def snapshot(self, target: int | VersionedHandle) -> Snapshot:
        return encode(self.pin(target), self.resolve)

    def load(self, snapshot: Snapshot | bytes) -> int:
        """Adds the snapshot's computations under new handles, and returns the entry's."""
        computations = decode(snapshot)
        with self._lock:
            with_handles(computations, first=len(self._computations) + 1)
            self._computations.update((each.handle, each) for each in computations)
        return computations[0].handle

    def lower(
        self, target: int | VersionedHandle, config: Config | None = None, include_unreachable: bool = True
    ) -> Module:
        entry = self.pin(target)
        done: dict[VersionedHandle, Program] = {}

        def visit(versioned: VersionedHandle) -> None:  # Its depth is that of the calls, which is limited.
            program = self._program(versioned, include_unreachable)
            for instruction in program.instructions:
                for callee in instruction.callees:
                    if callee not in done:
                        visit(callee)
            done[versioned] = program

        visit(entry)
        later = len(self.resolve(entry.handle).parameter_numbers) - len(done[entry].signature.parameters)
        return Module(tuple(done.values()), config or Config(), later)

    def _program(self, versioned: VersionedHandle, include_unreachable: bool) -> Program:
        instructions, signature = self.instructions(versioned), self.signature(versioned)
        if not include_unreachable:
            instructions = reachable(instructions, len(instructions) - 1)
        graph_id = f"engine{self._number}-{versioned.handle}-v{versioned.version}"
        return Program(versioned, graph_id, signature, tuple(instructions), lambda: self.snapshot(versioned))
