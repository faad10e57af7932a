"""Hashable stand-ins for an op's arguments, and the plain data that the trace keeps of them."""

import itertools
import struct
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple


class Labelled(NamedTuple):
    """Becomes `{label: content}`."""

    label: str
    content: Hashable


OPERAND: Hashable = object()  # Becomes `{"operand": n}`.
DESTINATION = Labelled("destination", True)  # An argument that is written and not read.

# As numbers, 1, 1.0 and True would be one key, and so would 0.0 and -0.0. As bytes they stay apart.
_FLOAT, _BOOL = struct.Struct("d"), struct.Struct("?")
PACKERS: dict[type, Callable[[Any], Hashable]] = {float: _FLOAT.pack, bool: _BOOL.pack, complex: str}


def exact(argument: Any) -> Any:
    """Its stand-in, which equals no other number's."""
    return PACKERS[type(argument)](argument) if type(argument) in PACKERS else argument


def by_name(names: Iterable[str], signature: Iterable[Hashable]) -> dict[str, Any]:
    """The arguments as `Recorder.call` takes them."""
    numbers = itertools.count()
    return {name: _as_json(argument, numbers) for name, argument in zip(names, signature, strict=True)}


def _as_json(argument: Any, operand_numbers: Iterator[int]) -> Any:
    if argument is OPERAND:
        return {"operand": next(operand_numbers)}
    if type(argument) is bytes:
        return (_FLOAT if len(argument) == _FLOAT.size else _BOOL).unpack(argument)[0]
    if isinstance(argument, Labelled):
        return {argument.label: _as_json(argument.content, operand_numbers)}
    return [_as_json(item, operand_numbers) for item in argument] if isinstance(argument, tuple) else argument
