"""The op under suspicion, with the numbers that its capsule kept."""

from functools import cached_property
from typing import Any

import numpy as np

from eagerdbg.analysis.explain.findings import Element
from eagerdbg.families import ELEMENTWISE, MOVES
from eagerdbg.log.layout import NAN, POS_INF
from eagerdbg.trace.model import Execution, KeptValue, Tensor
from eagerdbg.trace.trace import Trace

LISTED_ELEMENTS = 4
FEW_SAMPLES = 8

Position = tuple[int, ...]


class Scene:
    def __init__(self, trace: Trace, execution: Execution, result: Tensor, kind: int) -> None:
        self.trace = trace
        self.execution = execution
        self.result = result
        self.kind = kind
        self.name = execution.site.name
        self.operands = [trace.tensor(number) for number in execution.inputs]

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """With tensors in place of their stand-ins. Of an op over lists, only the result's own lane."""
        arguments = self.trace.arguments(self.execution)
        if "._foreach_" in self.execution.site.op_type:
            slot = self.result.id - self.execution.outputs[0]
            arguments = {
                name: each[slot] if isinstance(each, list) and slot < len(each) else each
                for name, each in arguments.items()
            }
        return {name: self._resolve(each) for name, each in arguments.items()}

    def _resolve(self, argument: Any) -> Any:
        is_operand = isinstance(argument, dict) and argument.get("operand") in range(len(self.operands))
        return self.operands[argument["operand"]] if is_operand else argument

    def argument(self, number: int) -> Any:
        return next(iter(list(self.arguments.values())[number:]), None)

    @cached_property
    def positions(self) -> list[Position]:
        """Of the first few offending elements of the result."""
        kept = self.trace.value(self.result.id)
        if kept is None:
            return [(0,) * len(self.result.spec.shape)] if self.result.spec.size == 1 else []
        bad = np.isnan(kept.array) if self.kind == NAN else kept.array == (np.inf if self.kind == POS_INF else -np.inf)
        first = np.flatnonzero(bad)[:LISTED_ELEMENTS]
        return [tuple(np.add(np.unravel_index(at, bad.shape), kept.start).astype(int).tolist()) for at in first]

    def number(self, argument: int) -> float | None:
        """The value of the n-th argument at the first offending element."""
        return self.value_at(self.argument(argument), self.positions[0] if self.positions else None)

    def value_at(self, argument: Any, position: Position | None) -> float | None:
        if not isinstance(argument, Tensor):
            return float(argument) if isinstance(argument, (int, float)) else None
        if argument.spec.size == 1 and (argument.nonfinite or not np.isnan(argument.norm)):
            return argument.norm
        kept = self.trace.value(argument.id)
        return None if kept is None or position is None else _element(kept, argument.spec.shape, position)

    def largest(self, tensor: Tensor) -> float | None:
        """The finite element of greatest magnitude."""
        kept = self.trace.value(tensor.id)
        finite = np.empty(0) if kept is None or kept.array.dtype.kind != "f" else kept.array[np.isfinite(kept.array)]
        return float(finite[np.abs(finite).argmax()]) if finite.size else None

    def maker(self, argument: Any) -> Execution | None:
        """The op that computed an operand, looking past those that only moved it."""
        tensor = argument if isinstance(argument, Tensor) else None
        while tensor is not None and (producer := self.trace.producer(tensor)) is not None:
            if producer.site.name not in MOVES | {"cast"} or not producer.inputs or producer.inputs[0] >= tensor.id:
                return producer
            tensor = self.trace.tensor(producer.inputs[0])
        return None

    @property
    def count(self) -> int:
        counts = self.result.counts
        return counts.nan if self.kind == NAN else counts.pos_inf if self.kind == POS_INF else counts.neg_inf

    def elements(self) -> tuple[Element, ...]:
        names = [name for name, each in self.arguments.items() if isinstance(each, Tensor) and self.name in ELEMENTWISE]
        result = {NAN: np.nan, POS_INF: np.inf}.get(self.kind, -np.inf)
        elements = []
        for position in self.positions:
            values = {name: self.value_at(self.arguments[name], position) for name in names}
            elements.append(
                Element(position, {name: each for name, each in values.items() if each is not None}, result)
            )
        return tuple(elements)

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


def _element(kept: KeptValue, shape: tuple[int, ...], position: Position) -> float | None:
    """As broadcasting would read it."""
    if len(shape) > len(position) or kept.array.ndim != len(shape) or kept.array.dtype.kind == "c":
        return None
    aligned = zip(position[len(position) - len(shape) :], shape, kept.start, strict=True)
    where = tuple(0 if length == 1 else at - start for at, length, start in aligned)
    inside = all(0 <= at < length for at, length in zip(where, kept.array.shape, strict=True))
    return float(kept.array[where]) if inside else None
