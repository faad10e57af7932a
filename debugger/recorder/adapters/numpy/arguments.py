"""Splits an op's arguments into its operands and a plain description of the rest."""

import cmath
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from eagerdbg.recorder.adapters.numpy.backend import SCALARS, is_tensor
from eagerdbg.recorder.signatures import OPERAND, Labelled

_LISTED = 16  # Items of a list that are described one by one.
_MAX_OPERANDS = 256  # From one long list. Past that, only those that are not finite.
_MAX_DEPTH = 4
_MAX_TEXT = 80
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


def _may_hold_tensors(items: Sequence[Any]) -> bool:
    return any(issubclass(kind, (np.ndarray, np.generic, *_CONTAINERS)) for kind in set(map(type, items)))


class Arguments:
    """`signature` has a hashable stand-in for each argument."""

    __slots__ = ("_is_followed", "has_foreign_data", "operands", "signature")

    def __init__(self, arguments: Sequence[Any], is_followed: Callable[[Any], bool]) -> None:
        self.operands: list[Any] = []
        self.has_foreign_data = False  # A data frame, say, whose numbers we do not look at.
        self._is_followed = is_followed
        self.signature = tuple([self._describe(argument, _MAX_DEPTH) for argument in arguments])

    def _describe(self, argument: Any, depth: int) -> Any:
        kind = type(argument)
        if kind is float or kind is bool or argument is None or kind is Labelled:
            return argument
        if is_tensor(argument):
            if kind in SCALARS and not self._is_followed(argument):
                return complex(argument).real if argument.dtype.kind in "fc" else argument.item()
            self.operands.append(argument)
            return OPERAND
        if kind is int:
            return argument if argument.bit_length() <= 64 else "<int>"
        if kind is slice:
            bounds = argument.start, argument.stop, argument.step
            return Labelled(
                "slice", tuple(int(each) if is_tensor(each) and not each.ndim else _plain(each) for each in bounds)
            )
        if depth and issubclass(kind, _CONTAINERS):
            items = items_of(argument)
            if len(items) <= _LISTED:
                return tuple([self._describe(item, depth - 1) for item in items])
            return Labelled("some of", self._sample(items))
        self.has_foreign_data |= hasattr(kind, "__array__") and not issubclass(kind, type)
        return _plain(argument)

    def _sample(self, items: Sequence[Any]) -> tuple[Hashable, ...]:
        """The operands in a long list, and the kinds of non-finite Python number."""
        tensors = filter(self._is_followed_or_array, tensors_in(items))
        chosen = list(itertools.islice(tensors, _MAX_OPERANDS))
        chosen += [each for each in tensors if not np.isfinite(np.asarray(each)).all()][:_MAX_OPERANDS]
        self.operands += chosen
        return (*[OPERAND] * len(chosen), *map(float, sorted(_nonfinite_numbers(items, _MAX_DEPTH))))

    def _is_followed_or_array(self, tensor: Any) -> bool:
        return type(tensor) not in SCALARS or self._is_followed(tensor)


def _nonfinite_numbers(items: Sequence[Any], depth: int) -> set[str]:
    kinds = set(map(type, items))
    found = (
        {str(each) for each in items if type(each) is float and not cmath.isfinite(each)} if float in kinds else set()
    )
    if depth and not kinds.isdisjoint((list, tuple)):
        found.update(*(_nonfinite_numbers(each, depth - 1) for each in items if type(each) in (list, tuple)))
    return found


def _plain(argument: Any) -> Any:
    kind = type(argument)
    if argument is None or kind is int:
        return argument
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
