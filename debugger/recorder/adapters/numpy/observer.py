"""Receives the events of instrumented code, and decides which of them are ops."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from eagerdbg.log.layout import NONFINITE, Role
from eagerdbg.recorder.adapters.numpy.arguments import is_basic_index, tensors_in, tensors_shown, window_at
from eagerdbg.recorder.adapters.numpy.backend import SCALARS, is_tensor
from eagerdbg.recorder.adapters.numpy.callees import Callee, Callees, Kind, operators
from eagerdbg.recorder.adapters.numpy.gates import UNRECORDED, Gate
from eagerdbg.recorder.adapters.numpy.ops import Ops
from eagerdbg.recorder.adapters.numpy.outline import Loop
from eagerdbg.recorder.adapters.numpy.pending import Op
from eagerdbg.recorder.signatures import DESTINATION

# Up to this size, an array is summarised anew after each store. A larger one is followed piece by piece.
_WHOLE_ELEMENTS = 1 << 13
_ndarray = np.ndarray
_ARRAYS = SCALARS | {np.ndarray, np.matrix, np.memmap}


class Observer:
    """An event's method returns None when no array takes part, and else what the op's result is handed to."""

    def __init__(self, ops: Ops) -> None:
        self._ops = ops
        self._known = ops.known
        self._recorder = ops.recorder
        self._training = ops.training
        self._operators = operators()
        self._callees = Callees()

    def fail(self, error: Exception) -> None:
        self._ops.fail(error)

    def operator(self, gate: Gate, name: str, operands: tuple[Any, ...]) -> Any:
        if not self._recorder.recording:
            return None
        first = operands[0]
        if type(first) is _ndarray and name != "getitem" and name != "values":
            return self._ops.begin(gate, self._operators[name], operands)
        if name == "getitem":
            return self._index(gate, *operands) if is_tensor(first) else None
        if type(first) is str:
            return self.shown(gate, operands[-1]) if name == "mod" else None
        if name == "values":
            is_frame = str(type(first).__module__).startswith("pandas")
            return self._ops.begin(gate, self._operators[name], operands) if is_frame else None
        if is_tensor(first) or is_tensor(operands[-1]):
            return self._ops.begin(gate, self._operators[name], operands)
        return None

    def update(self, gate: Gate, name: str, parameter: str, operands: tuple[Any, Any]) -> Any:
        if not any(map(is_tensor, operands)):
            return None
        gate.stay_awake()
        after = self._training.before_update(parameter, *operands, self._ops.here())
        op = self.operator(gate, name, operands)
        if isinstance(op, Op):
            op.after = after
        return op

    def call(self, gate: Gate, forms: tuple[str, ...], parts: tuple[Any, ...]) -> Any:
        if not self._recorder.recording:
            return None
        callee, receiver = self._callees.find(parts[0])
        if callee.kind is Kind.PLAIN:
            return self.notice(gate, *parts)
        if callee.kind is Kind.UNPACKS:
            return self.unpack(gate, *parts)
        if callee.kind is Kind.READS:
            return self.shown(gate, (receiver, *parts[1:]))
        arguments, keywords = _spread(forms, parts[1:])
        if receiver is not None:
            arguments.insert(0, receiver)
        written = _take_destinations(callee, arguments, keywords) if callee.kind is Kind.NUMPY else []
        return self._ops.begin(gate, callee, [*arguments, *keywords.values()], tuple(keywords), written)

    def _index(self, gate: Gate, array: Any, key: Any) -> Any:
        if not is_basic_index(key):
            return self._ops.begin(gate, self._operators["gather"], (array, key))
        if self._goes_by_pieces(array) and not self._known.is_current(array):
            array, key = window_at(array, key), ...  # The pieces that were stored in it will explain this one.
        return self._ops.begin(gate, self._operators["getitem"], (array, key))

    def store(self, gate: Gate, array: Any, key: Any, value: Any) -> Any:
        if type(array) is np.flatiter:
            array, key = array.base, ["flat", key]
        if not (self._recorder.recording and is_tensor(array)):
            return None
        setitem = self._operators["setitem"]
        if is_basic_index(key) and self._goes_by_pieces(array) and (piece := window_at(array, key)) is not None:
            return self._ops.begin(gate, setitem, (DESTINATION, key, value), written=[piece])
        if self._known.is_blank(array):
            op = self._ops.begin(gate, setitem, (DESTINATION, key, value))
            op.scatters_into = array, key
            return op
        return self._ops.begin(gate, setitem, (array, key, value))

    def _goes_by_pieces(self, array: Any) -> bool:
        return type(array) is _ndarray and (array.size > _WHOLE_ELEMENTS or self._known.is_blank(array))

    def notice(self, gate: Gate, *values: Any) -> Any:
        """Arrays are being handed on, perhaps to code whose gates are asleep."""
        if _ARRAYS.isdisjoint(map(type, values)):
            return None
        gate.stay_awake()
        return UNRECORDED

    def unpack(self, gate: Gate, *values: Any) -> Any:
        for value in values:
            if type(value) is _ndarray and value.dtype.kind == "f" and self._recorder.recording:
                self._ops.note_unpacking(value, self._ops.here())
        return self.notice(gate, *values)

    def shown(self, gate: Gate, value: Any) -> Any:
        """The numbers leave NumPy."""
        found = list(tensors_shown(value)) if self._recorder.recording else ()
        if found:
            stack = self._ops.here()
            for tensor in filter(self._known.is_worth_a_look, found):
                if (seen := self._ops.operand(tensor, stack)).flags & NONFINITE:
                    self._recorder.mark(seen, Role.READ, stack)
        return self.notice(gate, *found)

    def loss(self, gate: Gate, value: Any) -> None:
        if is_tensor(value) and value.size == 1 and value.dtype.kind == "f":
            gate.stay_awake()
            if self._training.counts_steps:
                self._training.watch_loss(value)
            if self._recorder.recording:
                stack = self._ops.here()
                self._training.saw_loss(self._ops.operand(value, stack), stack)

    def iteration(self, gate: Gate, loop: Loop) -> None:
        if self._training.iteration(loop, self._ops.here):
            gate.stay_awake()

    def caught(self, gate: Gate, nothing: None) -> None:
        self._ops.report_failures(sys.exc_info()[1])

    def release(self, gate: Gate, array: Any) -> None:
        gate.stay_awake()
        if is_tensor(array):
            self._known.release(array)


def _spread(forms: tuple[str, ...], parts: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    """Only plain containers are opened: any other could run the program's code."""
    arguments: list[Any] = []
    keywords: dict[str, Any] = {}
    for form, part in zip(forms, parts, strict=True):
        if form == "*" and type(part) in (tuple, list):
            arguments += part
        elif form in ("", "*"):
            arguments.append(part)
        elif form != "**":
            keywords[form] = part
        elif type(part) is dict:
            keywords.update((name, each) for name, each in part.items() if type(name) is str)
    return arguments, keywords


def _take_destinations(callee: Callee, arguments: list[Any], keywords: dict[str, Any]) -> list[Any]:
    """The arrays given as `out`. They stay operands only if `where` leaves some of them as it was."""
    if callee.short_name == "nan_to_num" and keywords.get("copy") is False:
        return list(tensors_in(arguments[:1]))
    is_positional = "out" in callee.parameters[: len(arguments)]
    if not (is_positional or "out" in keywords):
        return []
    holder: Any = arguments if is_positional else keywords
    place = callee.parameters.index("out") if is_positional else "out"
    written = list(tensors_in(holder[place]))
    if written and "where" not in keywords:
        holder[place] = DESTINATION
    return written
