"""Copies the values around an op that made a NaN or an infinity, while they still exist."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eagerdbg.recorder.events import OUTPUTS, Capsule, Execution, Kept
from eagerdbg.recorder.values import Value

MAX_ELEMENTS = 1 << 20  # Of one tensor. A larger one is cut down to a box around the first bad element.
MAX_CAPSULE_BYTES = 32 << 20
MAX_ANCESTORS = 32
LISTED_ROWS = 16

Array = NDArray[Any]


def make_capsule(result: tuple[Value, Array], operands: Sequence[tuple[Value, Array | None]]) -> Capsule:
    """An operand's array is None where the op has destroyed it."""
    shape = result[1].shape
    bad = np.isnan(result[1])
    if not bad.any():
        bad = np.isinf(result[1])
    rows = np.flatnonzero(bad.reshape(len(bad), -1).any(axis=1)) if shape else np.array([])
    capsule = Capsule(bad_rows=rows[:LISTED_ROWS].tolist(), bad_row_count=len(rows))
    box = _box_around(np.unravel_index(bad.argmax(), shape), shape)
    for value, array in dict([result, *operands]).items():
        kept = None if array is None else _cut(value, array, box, shape)
        if kept is not None and capsule.nbytes + kept.array.nbytes <= MAX_CAPSULE_BYTES:
            capsule.values.append(kept)
            capsule.partial |= kept.array.size < value.spec.size
        else:
            capsule.partial = True
    return capsule


def _box_around(position: Sequence[Any], shape: Sequence[int]) -> list[slice]:
    """Whole trailing axes, as many as fit, so that a row of a softmax stays a row."""
    box, room = [], MAX_ELEMENTS
    for at, length in zip(reversed(position), reversed(shape), strict=True):
        width = min(length, room)
        start = min(int(at), length - width)
        box.append(slice(start, start + width))
        room //= width
    return box[::-1]


def _cut(value: Value, array: Array, box: list[slice], result_shape: Sequence[int]) -> Kept | None:
    if array.size <= MAX_ELEMENTS:
        return Kept(value.id, array.copy())
    window = [slice(0, length) for length in array.shape]
    for axis in range(-min(array.ndim, len(box)), 0):  # Axes line up from the right, as in broadcasting.
        if array.shape[axis] == result_shape[axis]:
            window[axis] = box[axis]
    part = array[tuple(window)]
    return Kept(value.id, part.copy(), [side.start for side in window]) if part.size <= MAX_ELEMENTS else None


def ancestors(values: Iterable[Value], history: Sequence[Execution]) -> Iterator[Value]:
    """The values that these were computed from, nearest first. A harmless infinity may ask for them in every step."""
    wanted = set(values)
    first_id = next((execution[OUTPUTS][0].id for execution in history if execution[OUTPUTS]), 0)

    oldest = min((value.id for value in wanted if value.id >= first_id), default=math.inf)
    for _, _, _, _, _, inputs, outputs, _ in reversed(history):
        if outputs and outputs[-1].id < oldest:  # Ids rise with the executions.
            return
        if not wanted.isdisjoint(outputs):
            yield from (value for value in dict.fromkeys(inputs) if value not in wanted)
            wanted.update(inputs)
            oldest = min([oldest, *(value.id for value in inputs if value.id >= first_id)])
