"""Tells an op's tensors from its other arguments."""

from collections.abc import Sequence
from typing import Any

import torch

from eagerdbg.log.entries import Stack
from eagerdbg.recorder.adapters.pytorch.backend import dtype_name
from eagerdbg.recorder.adapters.pytorch.members import ORDINARY_TENSORS, PLAIN
from eagerdbg.recorder.adapters.pytorch.ops import Op
from eagerdbg.recorder.signatures import DESTINATION, OPERAND, PACKERS, Labelled, by_name
from eagerdbg.recorder.tensors import Tensors
from eagerdbg.recorder.values import Value

_NO_TENSORS = {*PLAIN, list}


class Arguments:
    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self._homes = tensors.storages.known

    def split(
        self, arguments: Any, stack: Stack, reads: bool, operands: list[Any], values: list[Value], signature: list[Any]
    ) -> None:
        """Add the tensors to `operands`, their values to `values`, and a hashable stand-in for each to `signature`."""
        for argument in arguments:
            kind = type(argument)
            if kind in ORDINARY_TENSORS or (kind not in _NO_TENSORS and isinstance(argument, torch.Tensor)):
                try:  # What `Tensors.operand` does for a known tensor, without its calls.
                    home = self._homes[id(argument.untyped_storage())]
                    form = argument.shape, argument.stride(), argument.dtype
                    value = home.main
                    # A form that covers the storage leaves no room for an offset.
                    if value is None or value.window[1] != form or not value.spec.covers_storage:
                        value = home.find((argument.storage_offset(), form))
                except (KeyError, RuntimeError):
                    value = None
                values.append(value or self._tensors.operand(argument, stack, reads))
                operands.append(argument)
                signature.append(OPERAND)
            elif kind in PACKERS:
                signature.append(PACKERS[kind](argument))
            elif kind in PLAIN or argument is DESTINATION:
                signature.append(argument)
            elif kind is list and argument and type(argument[0]) is int:
                signature.append(tuple(argument))
            elif isinstance(argument, (list, tuple)):
                inner: list[Any] = []
                self.split(argument, stack, reads, operands, values, inner)
                signature.append(tuple(inner))
            else:
                signature.append(f"<{kind.__name__}>")


def without_destinations(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    named = [*zip(op.parameters, args, strict=False), *kwargs.items()]
    return [DESTINATION if name in op.destinations else argument for name, argument in named]


def name_arguments(op: Op, signature: Sequence[Any], keywords: Sequence[str]) -> dict[str, Any]:
    positional = len(signature) - len(keywords)
    names = [*(op.parameters[:positional] or map(str, range(positional))), *keywords]
    return by_name(names, map(_as_plain, signature))


def _as_plain(argument: Any) -> Any:
    if type(argument) is tuple:
        return tuple(map(_as_plain, argument))
    is_plain = argument is None or argument is OPERAND or isinstance(argument, (int, float, str, bytes, Labelled))
    return argument if is_plain else dtype_name(argument)
