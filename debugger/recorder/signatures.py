"""Hashable stand-ins for an op's arguments, and the plain data that the trace keeps of them."""

import itertools
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple


class Labelled(NamedTuple):
    """Becomes `{label: content}`."""

    label: str
    content: Hashable


OPERAND: Hashable = object()  # Becomes `{"operand": n}`.
DESTINATION = Labelled("destination", True)  # An argument that is written and not read.


def by_name(names: Iterable[str], signature: Iterable[Hashable]) -> dict[str, Any]:
    """The arguments as `Recorder.call` takes them."""
    numbers = itertools.count()
    return {name: _as_json(argument, numbers) for name, argument in zip(names, signature, strict=True)}


def _as_json(argument: Any, operand_numbers: Iterator[int]) -> Any:
    if argument is OPERAND:
        return {"operand": next(operand_numbers)}
    if isinstance(argument, Labelled):
        return {argument.label: _as_json(argument.content, operand_numbers)}
    return [_as_json(item, operand_numbers) for item in argument] if isinstance(argument, tuple) else argument
