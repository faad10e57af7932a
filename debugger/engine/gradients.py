"""The reverse pass of a computation, built as ordinary ops that point at their forward op's source line."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from eagerdbg.engine.builder import Builder
from eagerdbg.engine.context import changed, context
from eagerdbg.engine.errors import GradientError
from eagerdbg.engine.graph import Instruction, VersionedHandle, missing_parameter
from eagerdbg.engine.ops import OPS, pull_back
from eagerdbg.engine.shapes import AnyShape, Path, Shape, integers, leaves
from eagerdbg.engine.structure import first_argument
from eagerdbg.engine.tracker import Tracker
from eagerdbg.engine.value import Value

# The gradient of each array in a value. An absent one is zero, and is never multiplied: 0 * inf would make a NaN.
Cotangent = dict[Path, Value]
Slot = tuple[int, Path]  # One array within one argument.


class Pullback(NamedTuple):
    """A computation from a callee's arguments and the gradients of its results to the gradients of its arguments."""

    computation: VersionedHandle
    reached: frozenset[Slot]  # The other wanted slots get zeros.


def differentiate(
    tracker: Tracker, target: int | VersionedHandle, wrt: int | Sequence[int] | None = None, with_value: bool = False
) -> VersionedHandle:
    """A computation with the same parameters that gives the gradient of `target`'s scalar result.

    `wrt` is a parameter number, or several for a tuple of gradients; by default all that hold floats.
    With `with_value` the result is `(value, gradients)`.
    """
    builder, parameters, result = _copy(tracker, tracker.pin(target), "grad")
    name = tracker.signature(target).name
    numbers = [at for at, each in enumerate(parameters) if _floats(each.full_shape)] if wrt is None else integers(wrt)
    for number in numbers:
        if not 0 <= number < len(parameters) or not _floats(parameters[number].full_shape):
            raise GradientError(f"{name} has no parameter {number} that holds floats")
    gradients = append_gradients(result, [parameters[number] for number in numbers])
    chosen = gradients[0] if isinstance(wrt, int) else builder.tuple(*gradients)
    builder.set_result(builder.tuple(result, chosen) if with_value else chosen)
    return builder.build()


def append_gradients(loss: Value, sources: Sequence[Value]) -> list[Value]:
    """Appends the reverse pass from a scalar to `sources` to the builder that holds them."""
    builder, shape = loss.builder, loss.full_shape
    if builder.first_error is not None:
        return [Value(builder) for _ in sources]
    instruction = builder.computation.instructions[loss.position]
    if not isinstance(shape, Shape) or shape.size != 1 or shape.dtype.kind != "f":
        raise GradientError(f"{instruction.metadata.place}: only a float scalar has a gradient, not {shape}")
    with _backward_of(builder, loss.position):
        found = Reverser(builder.tracker).walk(loss, {(): builder.op("seed", loss)}, sources)
        return [_filled(builder, source.full_shape, each) for source, each in zip(sources, found, strict=True)]


class Reverser:
    """Walks computations backwards, and remembers the pullbacks that it has built for their callees."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._pullbacks: dict[tuple[Any, ...], Pullback] = {}

    def walk(self, result: Value, seed: Cotangent, sources: Sequence[Value]) -> list[Cotangent]:
        builder, kept = result.builder, {source.position for source in sources}
        instructions = builder.computation.instructions
        active = _active(instructions, kept, result.position)
        pending = {result.position: seed}
        for position in reversed(active):
            instruction = instructions[position]
            wanted = [operand in active for operand in instruction.operands]
            if not pending.get(position) or not any(wanted):
                continue
            operands = [Value(builder, at, instructions[at].shape) for at in instruction.operands]
            g = pending[position] if position in kept else pending.pop(position)
            with _backward_of(builder, position):
                found = self._step(instruction, Value(builder, position, instruction.shape), operands, wanted, g)
                for (index, path), gradient in found.items():
                    total = pending.setdefault(instruction.operands[index], {})
                    total[path] = total[path] + gradient if path in total else gradient
        return [pending.get(source.position, {}) for source in sources]

    def pullback(self, callee: VersionedHandle, given: Sequence[Path], wanted: Sequence[Slot]) -> Pullback:
        """It takes a gradient for each `given` result, and gives one for each `wanted` slot: a tuple if several."""
        key = (callee, *given, None, *wanted)
        if key not in self._pullbacks:
            builder, parameters, result = _copy(self._tracker, callee, "pullback")
            shapes = dict(leaves(result.full_shape))
            with _backward_of(builder, result.position):
                seed = {path: builder.parameter(len(parameters) + at, shapes[path]) for at, path in enumerate(given)}
                numbers = sorted({number for number, _ in wanted})
                found = dict(zip(numbers, self.walk(result, seed, [parameters[at] for at in numbers]), strict=True))
                gradients = [
                    _filled(builder, dict(leaves(parameters[number].full_shape))[path], found[number], path)
                    for number, path in wanted
                ]
                builder.set_result(gradients[0] if len(gradients) == 1 else builder.tuple(*gradients))
            reached = frozenset((number, path) for number, path in wanted if path in found[number])
            self._pullbacks[key] = Pullback(builder.build(), reached)
        return self._pullbacks[key]

    def _step(
        self, instruction: Instruction, out: Value, operands: list[Value], wanted: list[bool], g: Cotangent
    ) -> dict[Slot, Value]:
        op = instruction.op
        if op in OPS and OPS[op].gradient is not None:
            found = pull_back(OPS[op], wanted, g[()], out, operands, instruction.attrs)
            return {(index, ()): each for index, each in enumerate(found) if each is not None}
        if op == "tuple":
            return {(path[0], path[1:]): each for path, each in g.items() if wanted[path[0]]}
        if op in ("get_element", "result"):
            prefix = (instruction.attrs["index"],) if op == "get_element" else ()
            return {(0, (*prefix, *path)): each for path, each in g.items()}
        if op in ("call", "cond", "map"):
            return self._through_callees(instruction, operands, wanted, g)
        raise GradientError(f"{instruction.metadata.place}: {op} has no gradient rule")

    def _through_callees(
        self, instruction: Instruction, operands: list[Value], wanted: list[bool], g: Cotangent
    ) -> dict[Slot, Value]:
        builder, first = operands[0].builder, first_argument(instruction.op)
        arguments = [*operands[first:], *g.values()]
        slots = [
            (at, path) for at, x in enumerate(operands[first:]) if wanted[first + at] for path in _floats(x.full_shape)
        ]
        if instruction.op == "map":
            each = {slot: self.pullback(instruction.callees[0], [()], [slot]) for slot in slots}
            return {slot: builder.map(back.computation, *arguments) for slot, back in each.items() if back.reached}
        backs = [self.pullback(callee, list(g), slots) for callee in instruction.callees]
        handles = [back.computation for back in backs]
        if instruction.op == "cond":
            if_true, if_false = handles
            found = builder.cond(operands[0], if_true, if_false, *arguments)
        else:
            found = builder.call(handles[0], *arguments)
        return {
            (first + number, path): found if len(slots) == 1 else found[index]
            for index, (number, path) in enumerate(slots)
            if any((number, path) in back.reached for back in backs)
        }


def _floats(shape: AnyShape) -> list[Path]:
    return [path for path, leaf in leaves(shape) if leaf.dtype.kind == "f"]


def _active(instructions: Sequence[Instruction], sources: Iterable[int], last: int) -> dict[int, None]:
    """In order, the positions up to `last` whose floats depend on a source."""
    starts = set(sources)
    active: dict[int, None] = {}
    for position in range(min(starts, default=last), last + 1):
        instruction = instructions[position]
        depends = instruction.op != "detach" and any(operand in active for operand in instruction.operands)
        if position in starts or (depends and _floats(instruction.shape)):
            active[position] = None
    return active


@contextmanager
def _backward_of(builder: Builder, position: int) -> Iterator[None]:
    forward = builder.computation.instructions[position]
    metadata = forward.metadata._replace(phase="backward")
    stamp = {"current_metadata": metadata, "current_sharding": forward.sharding, "current_forward": position}
    with changed(builder, **stamp), changed(context, builder=builder):
        yield


def _filled(builder: Builder, shape: AnyShape, found: Cotangent, path: Path = ()) -> Value:
    """The gradient of a whole value, with zeros for the arrays that have none."""
    if not isinstance(shape, Shape):
        return builder.tuple(*(_filled(builder, each, found, (*path, index)) for index, each in enumerate(shape)))
    if path in found:
        return found[path]
    return builder.op("broadcast", np.zeros((), shape.dtype), dims=shape.dims)


def _copy(tracker: Tracker, original: VersionedHandle, prefix: str) -> tuple[Builder, list[Value], Value]:
    """A builder that starts with the original's instructions, with its parameters in order and its result."""
    signature = tracker.signature(original)
    if (gap := missing_parameter(signature.parameters)) is not None:
        raise GradientError(f"{signature.name} has no parameter {gap} at version {original.version}")
    builder = Builder(tracker, f"{prefix}_{signature.name}", fail_fast=True)
    parameters = {}
    for instruction in tracker.instructions(original):
        position = builder.computation.append(instruction, [tracker.signature(each) for each in instruction.callees])
        if instruction.op == "parameter":
            parameters[instruction.attrs["number"]] = Value(builder, position, instruction.shape)
    return builder, [parameters[number] for number in sorted(parameters)], Value(builder, position, signature.result)
