"""Hashable stand-ins for an op's arguments, and the plain data that the trace keeps of them."""

import itertools
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple


class Labelled(NamedTuple):
    """Becomes `{label: content}`."""

    label: str
    content: Hashable


OPERAND = Labelled("operand", None)  # Its number is filled in later.
DESTINATION = Labelled("destination", True)  # An argument that is written and not read.


def by_name(names: Iterable[str], signature: Iterable[Hashable]) -> dict[str, Any]:
    """The arguments as `Recorder.call` takes them."""
    numbers = itertools.count()
    return {name: _as_json(argument, numbers) for name, argument in zip(names, signature, strict=True)}


def _as_json(argument: Any, operand_numbers: Iterator[int]) -> Any:
    if isinstance(argument, Labelled):
        content = next(operand_numbers) if argument is OPERAND else _as_json(argument.content, operand_numbers)
        return {argument.label: content}
    return [_as_json(item, operand_numbers) for item in argument] if isinstance(argument, tuple) else argument
