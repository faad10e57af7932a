"""Describes an engine op as the recorder wants it: its stack, its site and its arguments by name."""

import inspect
import threading
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any

from eagerdbg.engine.graph import Metadata
from eagerdbg.engine.observe import Cell, Origin
from eagerdbg.engine.ops import OPS
from eagerdbg.engine.shapes import Attrs
from eagerdbg.log.entries import Site, Stack
from eagerdbg.log.layout import Owner
from eagerdbg.recorder.adapters.calls import new_call
from eagerdbg.recorder.events import Call
from eagerdbg.recorder.imports import is_installed
from eagerdbg.recorder.recorder import Recorder
from eagerdbg.recorder.signatures import OPERAND, by_name, exact

_REMEMBERED = 1 << 15  # An argument such as Adam's bias correction is new at every step.


class Calls:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._call = lru_cache(_REMEMBERED)(self._new_call)
        self._stack = lru_cache(_REMEMBERED)(self._new_stack)

    def stack(self, caller: Stack, origin: Origin, function: str = "") -> Stack:
        """The program's stack with the op's module and, inside a computation, the line that added the op."""
        if origin.metadata is None and not origin.module:
            return caller
        return self._stack(caller, origin.module, origin.metadata, function)

    def call(
        self,
        op: str,
        operands: Sequence[Cell],
        attrs: Attrs,
        phase: str,
        stack: Stack,
        forward: Site | None = None,
        graph_id: str = "",
    ) -> Call:
        numbers = tuple([exact(cell.number) for cell in operands])
        thread = threading.current_thread().name
        return self._call(op, numbers, tuple(attrs.items()), phase, stack, forward, graph_id, thread)

    def _new_stack(self, caller: Stack, module: str, metadata: Metadata | None, function: str) -> Stack:
        stacks = self._recorder.stacks
        if metadata is None or not metadata.source_file:
            return stacks.make((), caller, module)
        file = metadata.source_file
        owner = next((frame.owner for frame in caller.outwards() if frame.file == file), None)
        if owner is None:
            owner = Owner.LIBRARY if is_installed(file) else Owner.USER
        return stacks.make([stacks.frame(file, metadata.source_line, function, owner)], caller, module)

    def _new_call(
        self,
        op: str,
        numbers: tuple[Any, ...],
        attrs: tuple[tuple[str, Any], ...],
        phase: str,
        stack: Stack,
        forward: Site | None,
        graph_id: str,
        thread: str,  # Only to keep the threads' calls apart in the cache.
    ) -> Call:
        operands = [OPERAND if number is None else number for number in numbers]
        named = _named_operands("" if graph_id else op, operands) | {name: _plain(value) for name, value in attrs}
        return new_call(
            self._recorder,
            op if graph_id else f"engine.{op}",
            phase,
            stack,
            by_name(named, named.values()),
            forward=forward,
            derivative=_derivative(forward) if forward else "",
            graph_id=graph_id,
        )


def _derivative(forward: Site) -> str:
    """`LogSoftmaxBackward`, in the manner of PyTorch."""
    return "".join(word.capitalize() for word in forward.op_type.removeprefix("engine.").split("_")) + "Backward"


def _named_operands(op: str, operands: list[Hashable]) -> dict[str, Hashable]:
    """By the parameters of the op's shape rule. Any that are left over are `operands`."""
    parameters = OPS[op].signature.parameters.values() if op in OPS and op != "concat" else ()
    names = [each.name for each in parameters if each.kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD]
    rest = tuple(operands[len(names) :])
    return dict(zip(names, operands, strict=False)) | ({"operands": rest} if rest else {})


def _plain(attribute: Any) -> Hashable:
    if isinstance(attribute, tuple):
        return tuple(map(_plain, attribute))
    return attribute if attribute is None or isinstance(attribute, int | float | str) else str(attribute)
