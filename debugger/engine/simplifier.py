"""Shrinks a computation: merges duplicates, folds constants and applies rules until nothing changes."""

from collections.abc import Hashable, Iterable, Sequence
from functools import reduce
from typing import Any, cast

import numpy as np

from eagerdbg.engine.binding import Bindings, Candidate
from eagerdbg.engine.errors import EngineError
from eagerdbg.engine.graph import NO_ATTRS, Instruction, VersionedHandle, reachable, renumbered
from eagerdbg.engine.matcher import Matcher, make_voters
from eagerdbg.engine.nodes import nodes_of
from eagerdbg.engine.ops import OPS, infer
from eagerdbg.engine.patterns import GROUPS, Rule, Symbol, Term, builtin_rules, op_count
from eagerdbg.engine.shapes import Array, Attrs, Shape, shape_of, to_array
from eagerdbg.engine.tracker import Tracker


def simplify(
    tracker: Tracker, target: int | VersionedHandle, rules: Iterable[Rule] | None = None, max_passes: int = 16
) -> VersionedHandle:
    """A new computation with the same parameters and result. Its callees are simplified too."""
    order = {rule: number for number, rule in enumerate(builtin_rules("safe") if rules is None else rules)}
    matcher = Matcher(make_voters(order))
    done: dict[VersionedHandle, VersionedHandle] = {}
    for program in tracker.lower(target, include_unreachable=False).programs:
        instructions = _tidied(program.instructions)
        for _ in range(max_passes):
            converted = _converted(instructions, matcher, order)
            if converted is None:
                break
            instructions = _tidied(converted)
        computation = tracker.resolve(tracker.new_computation(program.name))
        for instruction in instructions:
            callees = tuple(done[callee] for callee in instruction.callees)
            computation.append(instruction._replace(callees=callees), [tracker.signature(each) for each in callees])
        done[program.id] = VersionedHandle(computation.handle, computation.version)
    return done[program.id]


def _tidied(instructions: Sequence[Instruction]) -> list[Instruction]:
    """Folds constants, merges duplicates, looks through tuples, and drops what no longer feeds the result."""
    kept: list[Instruction] = []
    moved: dict[int, int] = {}
    seen: dict[Any, int] = {}
    for position, original in enumerate(instructions):
        instruction = _folded(renumbered(original, moved), kept)
        op, operands = instruction.op, instruction.operands
        if op == "result":
            moved[position] = operands[0]
        elif op == "get_element" and kept[operands[0]].op == "tuple":
            moved[position] = kept[operands[0]].operands[instruction.attrs["index"]]
        else:
            moved[position] = seen.setdefault(_identity(instruction), len(kept))
            if moved[position] == len(kept):
                kept.append(instruction)
    return reachable(kept, moved[len(instructions) - 1])


def _identity(each: Instruction) -> Hashable:
    """What duplicates have in common."""
    operands = tuple(sorted(each.operands)) if each.op in GROUPS else each.operands
    literal = None if each.literal is None else each.literal.tobytes()
    return each.op, operands, *each.attrs.items(), each.shape, each.sharding, each.callees, literal


def _folded(instruction: Instruction, earlier: Sequence[Instruction]) -> Instruction:
    """An op that gives a NaN or an infinity stays, as does one whose constant would be larger than its operands."""
    literals = [literal for at in instruction.operands if (literal := earlier[at].literal) is not None]
    if instruction.op not in OPS or len(literals) < len(instruction.operands):
        return instruction
    shape = cast(Shape, instruction.shape)
    if shape.size > sum(literal.size for literal in literals):
        return instruction
    try:
        value = OPS[instruction.op].compute(literals, instruction.attrs, shape, np.empty(*shape))
    except EngineError:
        return instruction
    return _constant(value, instruction) if np.isfinite(value).all() else instruction


def _constant(value: Array, like: Instruction) -> Instruction:
    value.setflags(write=False)
    return like._replace(op="constant", operands=(), attrs=NO_ATTRS, shape=shape_of(value), literal=value)


def _converted(
    instructions: Sequence[Instruction], matcher: Matcher, order: dict[Rule, int]
) -> list[Instruction] | None:
    """One pass from operands to users, or None if no rule applied."""

    def preference(candidate: Candidate) -> tuple[int, int]:
        rule = cast(Rule, candidate.rule)
        return op_count(rule.replacement) - candidate.size, order[rule]  # What the pattern leaves standing counts.

    found = matcher.match(nodes_of(instructions))
    output: list[Instruction] = []
    moved: dict[int, int] = {}
    changed = False
    for position, original in enumerate(instructions):
        instruction = renumbered(original, moved)
        for candidate in sorted((each for each in found.get(position, ()) if each.rule), key=preference):
            try:
                emitter = _Emitter(output, instruction, candidate.bindings, moved)
                moved[position] = emitter.replace(cast(Rule, candidate.rule).replacement)
            except EngineError:  # The replacement does not suit these shapes. What it left behind is dead.
                continue
            changed = True
            break
        else:
            moved[position] = len(output)
            output.append(instruction)
    return reachable(output, moved[len(instructions) - 1]) if changed else None


class _Emitter:
    """Appends a replacement, with the source location of the op that it replaces."""

    def __init__(self, output: list[Instruction], old: Instruction, bindings: Bindings, moved: dict[int, int]) -> None:
        self._output, self._old, self._bindings, self._moved = output, old, bindings, moved

    def replace(self, replacement: Term) -> int:
        wanted = cast(Shape, self._old.shape)
        result = self._term(replacement)
        if isinstance(result, float):
            result = self._append(_constant(to_array(result, wanted.dtype), self._old))
        if self._shape(result).dtype != wanted.dtype:
            result = self._op("cast", [result], {"dtype": wanted.dtype})
        if self._shape(result).dims != wanted.dims:
            result = self._op("broadcast", [result], {"dims": wanted.dims})
        return result

    def _term(self, term: Term) -> int | float:
        """An int is a position, and a float is a number that has no dtype yet."""
        if isinstance(term, float):
            return term
        if isinstance(term, Symbol):
            return self._moved[self._bindings[term.name]]
        operands = [self._term(each) for each in term.operands]
        if term.op in GROUPS:
            operands += [self._moved[at] for at in self._bindings[term.rest]] if term.rest else []
            return reduce(lambda x, y: self._op(term.op, [x, y], {}), operands or [float(term.op == "mul")])
        attrs = {
            key: self._bindings.get(value.name) if isinstance(value, Symbol) else value for key, value in term.attrs
        }
        return self._op(term.op, operands, {key: value for key, value in attrs.items() if value is not None})

    def _op(self, name: str, operands: Sequence[int | float], attrs: Attrs) -> int:
        op = OPS[name]
        dtypes = [None if isinstance(each, float) else self._shape(each).dtype for each in operands]
        positions = tuple(
            self._append(_constant(op.number_operand(_typed(each, dtypes), index, dtypes), self._old))
            if isinstance(each, float)
            else each
            for index, each in enumerate(operands)
        )
        shape, attrs = infer(op, tuple(map(self._shape, positions)), attrs)
        return self._append(self._old._replace(op=name, operands=positions, attrs=attrs, shape=shape))

    def _shape(self, position: int) -> Shape:
        return cast(Shape, self._output[position].shape)

    def _append(self, instruction: Instruction) -> int:
        self._output.append(instruction)
        return len(self._output) - 1


def _typed(number: float, beside: Sequence[Any]) -> float:
    """Rules do not tell 2 from 2.0, so a whole number must not turn integer arithmetic into floats."""
    beside_integers = any(each is not None and each.kind in "iu" for each in beside)
    return int(number) if beside_integers and number.is_integer() else number
