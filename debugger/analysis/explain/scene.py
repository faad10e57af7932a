"""The op under suspicion, with the numbers that its capsule kept."""

from collections.abc import Callable
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eagerdbg.analysis.explain.findings import Element
from eagerdbg.analysis.explain.sources import maker_of
from eagerdbg.families import ELEMENTWISE, works_on_lists
from eagerdbg.log.layout import NAN, NEG_INF, POS_INF
from eagerdbg.text import plural
from eagerdbg.trace.model import Execution, KeptValue, Tensor
from eagerdbg.trace.trace import Trace

LISTED_ELEMENTS = 4
FEW_SAMPLES = 8

Position = tuple[int, ...]
FindMaker = Callable[[Trace, Tensor], Execution | None]
_VALUES = {NAN: np.nan, POS_INF: np.inf, NEG_INF: -np.inf}
_MARGINS = {"float16": "1e-3", "bfloat16": "1e-2"}
_CRITICAL_ARGUMENTS = {"addcdiv": 2, "div": 1, "floor_divide": 1, "mod": 1, "polygamma": 1, "xlogy": 1}
_OPERAND_NAMES = {
    "addcdiv": ("value", "numerator", "divisor"),
    "atan2": ("y", "x"),
    "div": ("numerator", "divisor"),
    "pow": ("base", "exponent"),
}


class Scene:
    def __init__(self, trace: Trace, execution: Execution, result: Tensor, kind: int) -> None:
        self.trace = trace
        self.execution = execution
        self.result = result
        self.kind = kind
        self.name = execution.site.name
        self.operands = [trace.tensor(number) for number in execution.inputs]

    def with_kept_values(self) -> "Scene":
        """If this execution has no capsule, an earlier one at the same site that has."""
        if self.trace.capsule(self.execution.index):
            return self
        for capsule in self.trace.notes.capsules:
            if self.trace.row_of(capsule.index) is not None and capsule.tensors:
                execution, result = self.trace.execution(capsule.index), self.trace.tensor(capsule.tensors[0])
                alike = execution.site is self.execution.site and result.flags & self.kind
                if alike and result.id in execution.outputs:
                    return Scene(self.trace, execution, result, self.kind)
        return self

    @cached_property
    def forward(self) -> "Scene | None":
        """Of the op that this one differentiates."""
        forward = self.trace.forward_of(self.execution)
        if forward is None or not forward.outputs:
            return None
        return Scene(self.trace, forward, self.trace.tensor(forward.outputs[0]), self.kind)

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """With tensors in place of their stand-ins. Of an op over lists, only the result's own lane."""
        arguments = self.trace.arguments(self.execution)
        if not arguments:
            return {str(position): operand for position, operand in enumerate(self.operands)}
        if works_on_lists(self.execution.site.op_type):
            slot = self.result.id - self.execution.outputs[0]
            arguments = {
                name: each[slot] if isinstance(each, list) and slot < len(each) else each
                for name, each in arguments.items()
            }
        return {name: self._resolve(each) for name, each in arguments.items()}

    def _resolve(self, argument: Any) -> Any:
        is_operand = isinstance(argument, dict) and argument.get("operand") in range(len(self.operands))
        return self.operands[argument["operand"]] if is_operand else argument

    @property
    def critical(self) -> int:
        """The number of the argument that the op fails over, such as its divisor."""
        return _CRITICAL_ARGUMENTS.get(self.name, 0)

    def argument(self, number: int) -> Any:
        return next(islice(self.arguments.values(), number, None), None)

    @cached_property
    def positions(self) -> list[Position]:
        """Of the first few offending elements of the result."""
        kept = self.trace.value(self.result.id)
        if kept is None or kept.array.dtype.kind not in "fc":
            return [(0,) * len(self.result.spec.shape)] if self.result.spec.size == 1 else []
        bad = elements_of_kind(kept.array, self.kind)
        first = np.flatnonzero(bad)[:LISTED_ELEMENTS]
        return [tuple(np.add(np.unravel_index(at, bad.shape), kept.start).astype(int).tolist()) for at in first]

    def number(self, argument: int) -> float | None:
        """The value of the n-th argument at the first offending element, if the trace has it."""
        return self.value_at(self.argument(argument), self.positions[0] if self.positions else None)

    def value_at(self, argument: Any, position: Position | None) -> float | None:
        if not isinstance(argument, Tensor):
            return float(argument) if isinstance(argument, (int, float)) else None
        if argument.norm == 0 or (argument.spec.size == 1 and (argument.nonfinite or not np.isnan(argument.norm))):
            return argument.norm
        kept = self.trace.value(argument.id)
        return None if kept is None or position is None else _element(kept, argument.spec.shape, position)

    def whole(self, tensor: Tensor) -> NDArray[Any] | None:
        """Its elements, if all of them were kept."""
        kept = self.trace.value(tensor.id)
        return kept.array if kept is not None and kept.array.shape == tensor.spec.shape else None

    def largest(self, tensor: Tensor) -> float | None:
        """The finite element of greatest magnitude."""
        kept = self.trace.value(tensor.id)
        finite = np.empty(0) if kept is None or kept.array.dtype.kind != "f" else kept.array[np.isfinite(kept.array)]
        return float(finite[np.abs(finite).argmax()]) if finite.size else None

    def makers(self, argument: int, depth: int = 4, find: FindMaker = maker_of) -> list[Execution]:
        """The ops that led to the n-th argument, nearest first."""
        makers: list[Execution] = []
        tensor = self.argument(argument)
        while isinstance(tensor, Tensor) and len(makers) < depth and (maker := find(self.trace, tensor)):
            if maker.site.phase == "optimizer" and self.execution.site.phase != "optimizer":
                break
            makers.append(maker)
            tensor = self.trace.tensor(maker.inputs[0]) if maker.inputs else None
        return makers

    @property
    def where(self) -> str:
        return " everywhere" if 1 < self.count == self.result.spec.size else self.places

    @property
    def places(self) -> str:
        """` at [3, 3] and 15 more places`. It suits a sentence that quotes the values at the first."""
        size = self.result.spec.size
        if size == 1 or not (self.positions or self.count):
            return ""
        if not self.positions:
            return f" in {self.count:,} of {size:,} places"
        others = f" and {plural(self.count - 1, 'more place')}" if self.count > 1 else ""
        return f" at {list(self.positions[0])}{others}"

    @property
    def margin(self) -> str:
        """A distance from 1 that the result's type does not round away."""
        return _MARGINS.get(self.result.spec.dtype, "1e-6")

    @property
    def count(self) -> int:
        counts = self.result.counts
        return counts.nan if self.kind == NAN else counts.pos_inf if self.kind == POS_INF else counts.neg_inf

    def values_at(self, position: Position) -> dict[str, float]:
        """The kept operands of an op that works element by element, under the names that a user would give them."""
        if self.name not in ELEMENTWISE:
            return {}
        tensors = [(at, each) for at, each in enumerate(self.arguments.values()) if isinstance(each, Tensor)]
        names = _OPERAND_NAMES.get(self.name) or (("input",) * 3 if len(tensors) == 1 else ("a", "b", "c"))
        values = {names[at]: self.value_at(tensor, position) for at, tensor in tensors if at < len(names)}
        return {name: value for name, value in values.items() if value is not None}

    def forward_values_at(self, position: Position) -> dict[str, float]:
        forward = self.forward
        if forward is None or forward.result.spec.shape != self.result.spec.shape:
            return {}
        if forward.name == "sqrt" and self.name == "div" and self.number(1) == 0:
            return {"input": 0.0}  # Only the root is saved for the backward pass.
        return forward.values_at(position)

    def elements(self) -> tuple[Element, ...]:
        derived = bool(self.execution.site.derivative) and not self.in_own_backward
        values_at = self.forward_values_at if derived else self.values_at
        return tuple(Element(position, values_at(position), _VALUES[self.kind], derived) for position in self.positions)

    @property
    def in_own_backward(self) -> bool:
        """Whether the op is part of a derivative that the user wrote."""
        site = self.execution.site
        return site.own_stack.user_frame != site.stack.user_frame and site.own_stack.user_frame.function == "backward"

    def bad_rows(self) -> tuple[int, ...]:
        """The positions along the result's first axis that hold bad elements, if they are few."""
        capsule, kept = self.trace.capsule(self.execution.index), self.trace.value(self.result.id)
        shape = self.result.spec.shape
        if capsule is not None and capsule.tensors[:1] == [self.result.id]:
            rows, count = list(capsule.bad_rows), capsule.bad_row_count
        elif kept is not None and shape:
            rows = np.flatnonzero(~np.isfinite(kept.array).reshape(len(kept.array), -1).all(axis=1)).tolist()
            count = len(rows)
        else:
            return ()
        return tuple(rows) if 0 < count <= min(FEW_SAMPLES, shape[0] // 2) else ()


def elements_of_kind(array: NDArray[Any], kind: int) -> NDArray[np.bool_]:
    found: NDArray[np.bool_] = np.isnan(array) if kind == NAN else array == _VALUES[kind]
    return found


def _element(kept: KeptValue, shape: tuple[int, ...], position: Position) -> float | None:
    """As broadcasting would read it."""
    if len(shape) > len(position) or kept.array.ndim != len(shape) or kept.array.dtype.kind == "c":
        return None
    aligned = zip(position[len(position) - len(shape) :], shape, kept.start, strict=True)
    where = tuple(0 if length == 1 else at - start for at, length, start in aligned)
    inside = all(0 <= at < length for at, length in zip(where, kept.array.shape, strict=True))
    return float(kept.array[where]) if inside else None
