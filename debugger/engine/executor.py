"""Runs a lowered module op by op, in its planned arena."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from eagerdbg.engine import observe
from eagerdbg.engine.eager import Tensor
from eagerdbg.engine.errors import EngineError
from eagerdbg.engine.graph import Instruction, VersionedHandle
from eagerdbg.engine.observe import Cell, Origin, Run, eager_origin, execute, report
from eagerdbg.engine.ops import OPS
from eagerdbg.engine.planner import Planner, Pools
from eagerdbg.engine.schedule import Schedule, schedule
from eagerdbg.engine.shapes import AnyShape, Array, Dims, Shape, is_number, number_array, shape_of, to_array
from eagerdbg.engine.tracker import Config, Module, Program, Tracker
from eagerdbg.engine.tree import tree_leaves, tree_map

Held = Any  # A cell, or a tuple of held values.
_POISON = 0xFF  # NaN in every float dtype.


def _copied(held: Held) -> Held:
    return tree_map(lambda cell: Cell(cell.array.copy(), cell.tag), held)


def run(tracker: Tracker, target: int | VersionedHandle, *arguments: Any, config: Config | None = None) -> Any:
    """Lowers a computation and runs it once."""
    return Executable(tracker.lower(target, config))(*arguments)


class Executable:
    """A module with its memory plan. Call it any number of times, from any thread."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self._programs = {program.id: program for program in module.programs}
        self.schedules = {program.id: schedule(program.instructions, module.config) for program in module.programs}
        self._idle_pools = {id: [each.planner.pools] for id, each in self.schedules.items() if each.planner}

    def __call__(self, *arguments: Any) -> Any:
        """Takes and returns NumPy arrays, or tuples of them."""
        result, _ = self.run_cells(self._checked(arguments))
        if watching := observe.observer:
            for cell in tree_leaves(result):
                watching.on_read(cell)
        return tree_map(lambda cell: cell.array, result)

    def run_cells(self, arguments: Sequence[Held]) -> tuple[Held, Any]:
        """The result, and the observer's token for the run."""
        result, token = self._run(self.module.entry.id, arguments, eager_origin())
        return result if self.module.config.planned else _copied(result), token  # It may be a view of an argument.

    def _checked(self, arguments: Sequence[Any]) -> list[Held]:
        """An earlier version also accepts, and ignores, the arguments that only later ops read."""
        signature = self.module.entry.signature
        needed = max(signature.parameters, default=-1) + 1
        if not needed <= len(arguments) <= max(needed, len(signature.parameters) + self.module.later_parameters):
            raise EngineError(f"{signature} takes {needed} arguments, not {len(arguments)}")
        held: list[Held] = [()] * needed
        for number, shape in signature.parameters.items():
            try:
                held[number] = _argument(arguments[number], shape)
            except EngineError as error:
                raise EngineError(f"argument {number} of {signature}: {error}") from None
        return held

    def _run(self, id: VersionedHandle, arguments: Sequence[Held], origin: Origin) -> tuple[Held, Any]:
        program, plan = self._programs[id], self.schedules[id]
        watching, result, token = observe.observer, None, None
        if watching:
            size = plan.planner.arena_bytes if plan.planner else 0
            event = Run(program, tree_leaves(arguments), plan.lifetimes, size, origin)
            watching.on_run(event)
        try:
            if plan.planner is None:
                result = self._interpret(program, plan, arguments, None, origin)
            else:
                pools = self._take_pools(id, plan.planner)
                plan.planner.refill_constants(pools)
                result = _copied(self._interpret(program, plan, arguments, pools, origin))
                self._idle_pools[id].append(pools)
        finally:
            if watching:
                token = watching.on_run_end(event, None if result is None else tree_leaves(result))
        return result, token

    def _take_pools(self, id: VersionedHandle, planner: Planner) -> Pools:
        try:
            return self._idle_pools[id].pop()
        except IndexError:
            return planner.new_pools()

    def _interpret(
        self, program: Program, plan: Schedule, arguments: Sequence[Held], pools: Pools | None, caller: Origin
    ) -> Held:
        values: list[Held] = [None] * len(program.instructions)
        tokens: list[Any] = [None] * len(values)
        freed = plan.freed_ranges() if self.module.config.poison else {}
        for position, instruction in enumerate(program.instructions):
            operands, attrs = [values[operand] for operand in instruction.operands], instruction.attrs
            origin = _origin(instruction, caller, tokens) if observe.observer else caller
            try:
                if op := OPS.get(instruction.op):
                    if op.name == "seed" and (watching := observe.observer):
                        watching.on_loss(operands[0])
                    shape, (out, scratch) = cast(Shape, instruction.shape), plan.memory_of(position, pools)
                    values[position], tokens[position] = execute(op, operands, attrs, shape, origin, out, scratch)
                elif (literal := instruction.literal) is not None:
                    values[position] = Cell(pools.constants.get(position, literal) if pools else literal)
                    tokens[position] = report("constant", (), attrs, (values[position],), origin)
                elif instruction.callees:
                    values[position] = self._control(instruction, operands, origin)
                    results = tree_leaves(values[position])
                    tokens[position] = report(instruction.op, tree_leaves(operands), attrs, results, origin)
                else:
                    values[position] = _passed_on(instruction, operands, arguments)
            except (EngineError, MemoryError) as error:
                raise EngineError(f"{instruction.metadata.place} in {program.name}: {error}") from None
            for dead in plan.dying.get(position, ()):
                values[dead] = None
                if pools:
                    pools.constants.pop(dead, None)
            for span in freed.get(position, ()):
                cast(Pools, pools).arena[span] = _POISON
        return values[-1]

    def _control(self, instruction: Instruction, operands: list[Held], origin: Origin) -> Held:
        callees = [partial(self._call, callee, origin) for callee in instruction.callees]
        if instruction.op == "call":
            return callees[0](*operands)
        if instruction.op == "cond":
            (if_true, if_false), (predicate, *arguments) = callees, operands
            return (if_true if predicate.array else if_false)(*arguments)
        if instruction.op == "while_loop":
            test, body = callees
            state = _copied(operands[0])  # With no iteration it is the result, which must not lie in the arena.
            while test(state).array:
                state = body(state)
            return state
        out = np.empty(*cast(Shape, instruction.shape))
        if instruction.op == "map":
            _map_into(out, callees[0], operands)
        else:
            source, initial = operands
            _reduce_into(out, callees[0], source.array, initial, instruction.attrs["axis"])
        return Cell(out)

    def _call(self, callee: VersionedHandle, origin: Origin, *arguments: Held) -> Held:
        result, _ = self._run(callee, arguments, origin)
        return result


def _map_into(out: Array, function: Callable[..., Cell], operands: list[Cell]) -> None:
    for index in np.ndindex(out.shape):
        out[index] = function(*(Cell(cell.array[(*index, ...)]) for cell in operands)).array


def _reduce_into(out: Array, function: Callable[..., Cell], source: Array, initial: Cell, axes: Dims) -> None:
    count = math.prod(source.shape[axis] for axis in axes)
    rows = np.moveaxis(source, axes, range(out.ndim, source.ndim)).reshape(*out.shape, count)
    for index in np.ndindex(out.shape):
        total = initial
        for column in range(count):
            total = function(total, Cell(rows[(*index, column, ...)]))
        out[index] = total.array


def _argument(given: Any, shape: AnyShape) -> Held:
    if not isinstance(shape, Shape):
        if not isinstance(given, tuple | list) or len(given) != len(shape):
            raise EngineError(f"expected a tuple of {len(shape)}")
        return tuple(map(_argument, given, shape))
    if isinstance(given, Tensor):
        cell = given.cell
    elif isinstance(given, np.ndarray):
        cell = Cell(np.asarray(given, order="C"))
    elif is_number(given):
        cell = Cell(number_array(given, (shape.dtype,)))
    else:
        array = to_array(given)
        untyped = isinstance(given, list | tuple) and (shape.dtype.kind in ("f", array.dtype.kind))
        cell = Cell(to_array(given, shape.dtype) if untyped else array)
    if shape_of(cell.array) != shape:
        raise EngineError(f"expected {shape}, but found {shape_of(cell.array)}")
    return cell


def _passed_on(instruction: Instruction, operands: list[Held], arguments: Sequence[Held]) -> Held:
    if instruction.op == "parameter":
        return arguments[instruction.attrs["number"]]
    if instruction.op == "tuple":
        return tuple(operands)
    return operands[0][instruction.attrs["index"]] if instruction.op == "get_element" else operands[0]


def _origin(instruction: Instruction, caller: Origin, tokens: list[Any]) -> Origin:
    """A computation that runs as part of a backward pass or an update belongs to that phase."""
    metadata = instruction.metadata
    phase = metadata.phase if caller.phase == "forward" else caller.phase
    forward = caller.forward if instruction.forward is None else tokens[instruction.forward]
    return Origin(phase, metadata.module or caller.module, forward, metadata, instruction.sharding or caller.sharding)
