"""Splits an op's arguments into its operands and a plain description of the rest."""

import cmath
import gc
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from eagerdbg.recorder.adapters.numpy.backend import SCALARS, is_tensor
from eagerdbg.recorder.signatures import OPERAND, PACKERS, Labelled, exact

_LISTED = 16  # Items of a list that are described one by one.
_MAX_OPERANDS = 256  # From one long list. Past that, only those that are not finite.
_MAX_DEPTH = 4
_MAX_TEXT = 80
_MAX_BITS = 64  # Of an integer that is written out.
_AS_THEY_ARE = (type(None), Labelled)
_ATOMS = {int, float, bool, str, type(None)}
_ndarray = np.ndarray
_DICT_VALUES: Any = type({}.values())
_CONTAINERS = (list, tuple, dict, _DICT_VALUES)


def items_of(container: Any) -> Sequence[Any]:
    """Without running any method that a subclass overrides."""
    kind = type(container)
    if kind is list or kind is tuple:
        return container  # type: ignore[no-any-return]
    if issubclass(kind, dict):
        return list(dict.values(container))
    base = next((base for base in _CONTAINERS if issubclass(kind, base)), None)
    return [] if base is None else list(base.__iter__(container))


def tensors_in(value: Any, depth: int = _MAX_DEPTH) -> Iterator[Any]:
    if is_tensor(value):
        yield value
    elif depth and issubclass(type(value), _CONTAINERS) and _may_hold_tensors(items := items_of(value)):
        for item in items:
            yield from tensors_in(item, depth - 1)


def tensors_shown(value: Any, depth: int = _MAX_DEPTH) -> Iterator[Any]:
    """Also those in the fields of a record, whose text is made by code that is not the program's."""
    kind = type(value)
    if kind is SimpleNamespace or (is_dataclass(kind) and not issubclass(kind, type)):
        value = [field for field in gc.get_referents(value) if field is not kind]  # With or without slots.
    if is_tensor(value):
        yield value
    elif depth and issubclass(type(value), _CONTAINERS):
        items = items_of(value)
        if not _ATOMS.issuperset(map(type, items)):
            for item in items:
                yield from tensors_shown(item, depth - 1)


def _may_hold_tensors(items: Sequence[Any]) -> bool:
    return any(issubclass(kind, (np.ndarray, np.generic, *_CONTAINERS)) for kind in set(map(type, items)))


def has_foreign_data(arguments: Sequence[Any]) -> bool:
    """A data frame, say, whose numbers we do not look at."""
    items = [item for argument in arguments for item in (argument, *items_of(argument)[:_LISTED])]
    return any(hasattr(type(item), "__array__") and not is_tensor(item) for item in items)


class Arguments:
    def __init__(self, is_followed: Callable[[Any], bool]) -> None:
        self._is_followed = is_followed  # Whether a NumPy scalar is an operand, or just a number.

    def split(self, arguments: Sequence[Any], operands: list[Any], depth: int = _MAX_DEPTH) -> tuple[Hashable, ...]:
        """Add the arrays to `operands`, and return a hashable stand-in for each argument."""
        signature: list[Hashable] = []
        for argument in arguments:
            kind = type(argument)
            if kind is _ndarray and argument.dtype.kind in "fbi":
                operands.append(argument)
                signature.append(OPERAND)
            elif kind in PACKERS:
                signature.append(PACKERS[kind](argument))
            elif kind in _AS_THEY_ARE or (kind is int and argument.bit_length() <= _MAX_BITS):
                signature.append(argument)
            else:
                signature.append(self._describe(argument, operands, depth))
        return tuple(signature)

    def _describe(self, argument: Any, operands: list[Any], depth: int) -> Any:
        kind = type(argument)
        if is_tensor(argument):
            if kind in SCALARS and not self._is_followed(argument):
                return exact(complex(argument).real if argument.dtype.kind in "fc" else argument.item())
            operands.append(argument)
            return OPERAND
        if kind is slice:
            return Labelled("slice", tuple(map(_bound, (argument.start, argument.stop, argument.step))))
        if depth and issubclass(kind, _CONTAINERS):
            items = items_of(argument)
            if len(items) <= _LISTED:
                return self.split(items, operands, depth - 1)
            return Labelled("some of", self._sample(items, operands))
        return _plain(argument)

    def _sample(self, items: Sequence[Any], operands: list[Any]) -> tuple[Hashable, ...]:
        """The operands in a long list, and the kinds of non-finite Python number."""
        tensors = filter(self._is_followed_or_array, tensors_in(items))
        chosen = list(itertools.islice(tensors, _MAX_OPERANDS))
        chosen += [each for each in tensors if not np.isfinite(np.asarray(each)).all()][:_MAX_OPERANDS]
        operands += chosen
        return (*[OPERAND] * len(chosen), *map(float, sorted(_nonfinite_numbers(items, _MAX_DEPTH))))

    def _is_followed_or_array(self, tensor: Any) -> bool:
        return type(tensor) not in SCALARS or self._is_followed(tensor)


def _nonfinite_numbers(items: Sequence[Any], depth: int) -> set[str]:
    """As text, since no NaN equals another."""
    kinds = set(map(type, items))
    found = set()
    if float in kinds:
        found = {str(each) for each in items if type(each) is float and not cmath.isfinite(each)}
    if depth and not kinds.isdisjoint((list, tuple)):
        found.update(*(_nonfinite_numbers(each, depth - 1) for each in items if type(each) in (list, tuple)))
    return found


def _bound(index: Any) -> Any:
    is_integer = issubclass(type(index), np.integer) or (type(index) is int and index.bit_length() <= _MAX_BITS)
    return int(index) if is_integer else _plain(index)


def _plain(argument: Any) -> Any:
    kind = type(argument)
    if argument is None:
        return None
    if kind is str and argument.lower() in ("inf", "+inf", "-inf", "nan"):  # As in `np.float32("inf")`.
        return float(argument)
    if kind is str or kind is complex:
        return str(argument)[:_MAX_TEXT]
    if issubclass(kind, np.dtype):
        return str(argument.name)
    if issubclass(kind, type):
        return str(argument.__name__)
    return "..." if argument is Ellipsis else f"<{kind.__name__}>"


def is_basic_index(key: Any) -> bool:
    """Whether it selects a view, or one element."""
    for part in key if type(key) is tuple else (key,):
        kind = type(part)
        if not (kind is int or kind is slice or part is None or part is Ellipsis or issubclass(kind, np.integer)):
            return False
    return True


def window_at(array: Any, key: Any) -> Any:
    """What a basic index selects, as a view even of one element. None if the index is out of range."""
    parts = key if type(key) is tuple else (key,)
    try:
        return array[parts if any(part is Ellipsis for part in parts) else (*parts, ...)]
    except (IndexError, TypeError, ValueError):
        return None
