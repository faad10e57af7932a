"""Shows the recorder the engine's cells as tensors in buffers.

An array's address does not say which value it holds, because a planned run reuses its arena. So each cell is tagged
with a stand-in for its buffer, which its views share and which dies with the last of them.
"""

import itertools
import weakref
from collections.abc import Hashable

import numpy as np

from eagerdbg.engine.observe import Cell
from eagerdbg.engine.shapes import Array
from eagerdbg.recorder.adapters.arrays import Layout, layout_of
from eagerdbg.recorder.backend import Backend
from eagerdbg.recorder.summaries import quick_norm
from eagerdbg.recorder.values import Measure, Window

CPU = "cpu"
_MAX_CELLS = 64  # Remembered for one buffer, for capsules.
# Numbers stand in for the offsets of a buffer's cells. Their elements never change, so no two need be compared.
_OWNER = 0
_view_numbers = itertools.count(_OWNER + 1)


class Buffer:
    __slots__ = ("__weakref__", "cells", "place")

    def __init__(self, nbytes: int, device: str) -> None:
        self.place = nbytes, device
        self.cells: dict[int, weakref.ref[Cell]] = {}

    def living_cell(self, number: int) -> Cell | None:
        known = self.cells.get(number)
        return None if known is None else known()


def tag_owner(cell: Cell, device: str = CPU) -> tuple[Buffer, Window]:
    return _tag(cell, Buffer(cell.array.nbytes, device), _OWNER)


def tag_view(cell: Cell, base: Cell) -> None:
    buffer, _ = base.tag or tag_owner(base)
    if len(buffer.cells) >= _MAX_CELLS:
        buffer.cells = {_OWNER: buffer.cells[_OWNER]}
    _tag(cell, buffer, next(_view_numbers))


def follow_copy(cell: Cell) -> None:
    """A result that was copied out of an arena has inherited its tag."""
    buffer, (number, _) = cell.tag
    if buffer.living_cell(number) is None:
        buffer.cells[number] = weakref.ref(cell)


def _tag(cell: Cell, buffer: Buffer, number: int) -> tuple[Buffer, Window]:
    array = cell.array
    buffer.cells[number] = weakref.ref(cell)
    cell.tag = tag = buffer, (number, (array.shape, array.strides, array.dtype))
    return tag


class EngineBackend(Backend):
    def locate(self, cell: Cell) -> tuple[Buffer, Window]:
        return cell.tag or tag_owner(cell)

    def place(self, buffer: Buffer) -> tuple[int, Hashable]:
        return buffer.place

    def describe(self, cell: Cell) -> Layout:
        return layout_of(cell.array)

    def measure_for(self, cell: Cell) -> Measure | None:
        if cell.array.size == 1:
            return _lone_element
        return _norm if cell.array.dtype in (np.float32, np.float64) else None

    def to_numpy(self, cell: Cell) -> Array:
        return cell.array

    def rebuild(self, buffer: Buffer, window: Window) -> Cell | None:
        number, _ = window
        return buffer.living_cell(number)

    def fingerprint(self, buffer: Buffer) -> int:
        return 0  # No op leaves memory unwritten.


def _lone_element(cell: Cell) -> float:
    return float(cell.array.item())


def _norm(cell: Cell) -> float:
    return quick_norm(cell.array)
