"""Works out when each value of a program dies, and tells the planner."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

import numpy as np

from eagerdbg.engine.graph import Instruction
from eagerdbg.engine.ops import OPS
from eagerdbg.engine.ops.layout import concat_corners
from eagerdbg.engine.planner import Lifetime, Parent, Planner, Pools, TensorInfo
from eagerdbg.engine.shapes import Array, Shape
from eagerdbg.engine.structure import ALIASES
from eagerdbg.engine.tracker import Config

Instructions = Sequence[Instruction]


@dataclass
class Schedule:
    """Ids and times are both positions of instructions."""

    dying: dict[int, list[int]]  # The values that each instruction is the last to use.
    planner: Planner | None = None
    placed: set[int] = field(default_factory=set)  # The instructions that write into the arena.
    scratch: dict[int, Shape] = field(default_factory=dict)
    lifetimes: dict[int, Lifetime] = field(default_factory=dict)

    def memory_of(self, position: int, pools: Pools | None) -> tuple[Array | None, Array | None]:
        """Where the op writes its result, and its scratch."""
        if self.planner is None or pools is None or position not in self.placed:
            return None, None
        scratch = np.ndarray(*self.scratch[position], pools.scratch) if position in self.scratch else None
        return self.planner.tensor(position, pools), scratch

    def freed_ranges(self) -> dict[int, list[slice]]:
        """The parts of the arena that each instruction is the last to use."""
        if self.planner is None:
            return {}
        results = {self.planner.root_of(id) for id in self.dying[max(self.dying)] if self.planner.is_registered(id)}
        freed: dict[int, list[slice]] = {}
        for root, (_, end, size, offset) in self.lifetimes.items():
            if root not in results:
                freed.setdefault(end - 1, []).append(slice(offset, offset + size))
        return freed


def schedule(instructions: Instructions, config: Config) -> Schedule:
    last_uses = _last_uses(instructions)
    dying: dict[int, list[int]] = {}
    for position, last in enumerate(last_uses):
        dying.setdefault(last, []).append(position)
    result = Schedule(dying)
    if config.planned:
        _plan(instructions, last_uses, result, Planner(config.alignment, config.effort))
    return result


def _is_view(instruction: Instruction) -> bool:
    return instruction.op in OPS and OPS[instruction.op].view


def _computes(instruction: Instruction) -> bool:
    return instruction.op in OPS and not OPS[instruction.op].view


def _last_uses(instructions: Instructions) -> list[int]:
    """A value lasts as long as any tuple or view that holds it. The result outlasts every instruction."""
    last = list(range(len(instructions)))
    last[-1] = len(instructions)
    for position in reversed(range(len(instructions))):
        instruction = instructions[position]
        until = last[position] if instruction.op in ALIASES or _is_view(instruction) else position
        for operand in instruction.operands:
            last[operand] = max(last[operand], until)
    return last


def _concat_children(instructions: Instructions) -> tuple[dict[int, Parent], set[int]]:
    """The values that their producers write straight into a concat's result, and those of them that lie strided."""
    parents: dict[int, Parent] = {}
    for position, concat in enumerate(instructions):
        if concat.op == "concat" and len(set(concat.operands)) == len(concat.operands):
            shapes = [cast(Shape, instructions[operand].shape) for operand in concat.operands]
            free = all(_computes(instructions[operand]) and operand not in parents for operand in concat.operands)
            if free and len({shape.dtype for shape in shapes}) == 1:
                corners = concat_corners([shape.dims for shape in shapes], concat.attrs["axis"])
                parents.update(zip(concat.operands, (Parent(position, corner) for corner in corners), strict=True))
    strided: set[int] = set()
    for child, (parent, _) in reversed(parents.items()):
        concat = instructions[parent]
        if parent in strided or math.prod(cast(Shape, concat.shape).dims[: concat.attrs["axis"]]) > 1:
            strided.add(child)
    return parents, strided


def _plan(instructions: Instructions, last_uses: list[int], result: Schedule, planner: Planner) -> None:
    parents, strided = _concat_children(instructions)
    uses = Counter(operand for instruction in instructions for operand in instruction.operands)
    for position, instruction in enumerate(instructions):
        shape = cast(Shape, instruction.shape)
        if _is_view(instruction):
            (source,) = instruction.operands
            if instruction.op == "reshape" and source in strided:
                result.placed.add(position)  # It has to copy.
            elif source in strided or instruction.op in ("transpose", "broadcast", "slice"):
                strided.add(position)
            if position not in result.placed and planner.is_registered(source):
                parents[position] = Parent(source)
        elif _computes(instruction):
            result.placed.add(position)
            if (op := OPS[instruction.op]).scratch:
                operand = cast(Shape, instructions[instruction.operands[0]].shape)
                result.scratch[position] = op.scratch_shape(operand, shape)
                planner.reserve_scratch(result.scratch[position].nbytes)
        if position in result.placed or position in parents or instruction.literal is not None:
            planner.register(position, TensorInfo(shape, instruction.literal, uses[position]))
    planner.set_parents(parents)
    clock = _notify_uses(planner, result.dying, len(instructions))
    planner.prepare()
    planner.allocate()
    for position, info in planner.infos.items():
        if info.constant is not None and not uses[position] and last_uses[position] == position:
            planner.mark_finished(position)
    planner.release_constants()
    result.planner = planner
    result.lifetimes = {
        root: life._replace(start=clock[life.start], end=clock[life.end - 1] + 1)
        for root, life in planner.lifetimes.items()
    }


def _notify_uses(planner: Planner, dying: dict[int, list[int]], count: int) -> list[int]:
    """An op's output starts before its inputs end. Returns the instruction at each tick of the planner's clock."""
    clock = []
    for position in range(count):
        if planner.is_registered(position):
            planner.notify_first_use(position)
            clock.append(position)
        for dead in filter(planner.is_registered, dying.get(position, ())):
            planner.notify_last_use(dead)
            clock.append(position)
    return [*clock, count - 1]
