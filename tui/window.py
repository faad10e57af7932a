"""A slice of a kept tensor, laid flat as rows and columns, and pictures of it."""

import math
import re
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from rich.text import Text

from eagerdbg.errors import EagerdbgError
from eagerdbg.trace.columns import Column
from eagerdbg.trace.model import KeptValue
from eagerdbg.tui.cells import short_number
from eagerdbg.tui.selection import next_where

Position = tuple[int, ...]

_SHADES = "·░▒▓"
_WIDEST_CELL = 8  # Of the map.
_EIGHTHS = " ▏▎▍▌▋▊▉"
_KINDS = (("-inf", "-", np.isneginf), ("inf", "+", np.isposinf), ("NaN", "N", np.isnan))  # The worst last.
_PART = re.compile(r"(-?\d{1,18})|(-?\d{1,18})?:(-?\d{1,18})?(?::([1-9]\d{0,17})?)?")


class _Bar(NamedTuple):
    label: str
    elements: int
    style: str


@dataclass(frozen=True)
class Window:
    """The columns are the last axis that has several elements, and the rows all the others."""

    axes: tuple[range, ...]  # The positions in the whole tensor that it shows.
    column_axis: int | None  # None when it has one such axis only, which then makes the rows.
    grid: Column

    def position(self, row: int, column: int) -> Position:
        within = np.unravel_index(row * self.grid.shape[1] + column, [len(axis) for axis in self.axes])
        return tuple(axis[at] for axis, at in zip(self.axes, within, strict=True))

    def cell(self, position: Position) -> tuple[int, int] | None:
        if len(position) != len(self.axes) or not all(at in axis for at, axis in zip(position, self.axes, strict=True)):
            return None
        flat = 0
        for at, axis in zip(position, self.axes, strict=True):
            flat = flat * len(axis) + axis.index(at)
        return divmod(flat, int(self.grid.shape[1]))

    @cached_property
    def real(self) -> Column:
        """The numbers that the pictures are of."""
        grid = np.abs(self.grid) if self.grid.dtype.kind == "c" else self.grid
        return grid if grid.dtype in (np.float32, np.float64) else grid.astype(np.float64)

    def next_nonfinite(self, row: int, column: int, direction: int) -> tuple[int, int] | None:
        found = next_where(~np.isfinite(self.real).ravel(), row * self.grid.shape[1] + column, direction)
        return None if found is None else divmod(found, self.grid.shape[1])


def window_on(kept: KeptValue, shape: tuple[int, ...], text: str = "") -> Window:
    """Positions count in the whole tensor, even when only a part of it was kept."""
    array = kept.array
    held = [range(start, start + length) for start, length in zip(kept.start, array.shape, strict=True)]
    whole = shape if len(shape) == array.ndim else [axis.stop for axis in held]
    axes = []
    for part, size, axis in zip(_slices(text, array.ndim), whole, held, strict=True):
        if isinstance(part, int) and not -size <= part < size:
            raise EagerdbgError(f"{part} is outside an axis of {size}")
        asked = range(size)[slice(part, part + 1 or None) if isinstance(part, int) else part]
        skipped = max(-((asked.start - axis.start) // asked.step), 0)
        axes.append(range(asked.start + skipped * asked.step, min(asked.stop, axis.stop), asked.step))
    if not all(axes):
        raise EagerdbgError("the slice holds none of the kept elements" if text.strip() else "the tensor is empty")
    box = array[tuple(slice(a.start - h.start, a.stop - h.start, a.step) for a, h in zip(axes, held, strict=True))]
    long = [number for number, axis in enumerate(axes) if len(axis) > 1]
    column_axis = long[-1] if len(long) > 1 else None
    return Window(tuple(axes), column_axis, np.reshape(box, (-1, 1 if column_axis is None else len(axes[column_axis]))))


def _slices(text: str, rank: int) -> list[int | slice]:
    parts = [part for part in re.sub(r"[\s\[\]]", "", text).split(",") if part]
    rest = parts.index("...") if "..." in parts else len(parts)
    before, after = parts[:rest], parts[rest + 1 :]
    if len(before) + len(after) > rank:
        raise EagerdbgError(f"the tensor has {rank} {'axis' if rank == 1 else 'axes'}")
    slices: list[int | slice] = []
    for part in (*before, *[":"] * (rank - len(before) - len(after)), *after):
        if not (match := _PART.fullmatch(part)):
            raise EagerdbgError(f"{part!r} is not an index or a range such as 10:20")
        slices.append(int(match[1]) if match[1] else slice(*(each and int(each) for each in match.groups()[1:])))
    return slices


def element(value: complex) -> Text:
    if isinstance(value, int):
        return Text(str(value), "" if value else "dim")
    if isinstance(value, float) and not math.isfinite(value):
        return Text("NaN" if math.isnan(value) else str(value), "bold red")
    return Text(f"{value:.4g}", "" if value else "dim")


def map_edges(count: int, cells: int) -> Column:
    """The first row or column of the grid that each cell of the map stands for."""
    return np.arange(cells) * count // cells


def map_size(window: Window, width: int, height: int) -> tuple[int, int]:
    rows, columns = window.grid.shape
    return min(rows, height), width if columns > width else columns * min(width // columns, _WIDEST_CELL)


def draw_map(window: Window, width: int, height: int) -> list[Text]:
    """A cell shows the worst of its elements, so one NaN in millions is seen. Finite ones are shaded by magnitude."""
    values, (rows, columns) = window.real, map_size(window, width, height)

    def largest(numbers: Column) -> Column:
        by_row = np.maximum.reduceat(numbers, map_edges(values.shape[0], rows), axis=0)
        return np.maximum.reduceat(by_row, map_edges(values.shape[1], columns), axis=1)

    sizes = largest(np.abs(values, out=np.zeros_like(values), where=np.isfinite(values))).astype(np.float64)
    shades = np.ceil(sizes / (sizes.max() or 1) * (len(_SHADES) - 1)).astype(int)
    cells = np.array(list(_SHADES))[np.maximum(shades, sizes > 0)]
    for _, letter, test in _KINDS:
        cells[largest(test(values))] = letter
    lines = [Text("".join(row), "dim blue") for row in cells]
    for line in lines:
        line.highlight_regex("N+", "not dim bold red reverse")
        line.highlight_regex(r"[-+]+", "not dim bold yellow")
    return lines


def draw_histogram(window: Window, width: int, height: int) -> list[Text]:
    """Zero and each kind of non-finite value have bars of their own, since they are what goes wrong."""
    values = window.real
    bars = [_Bar(name, int(test(values).sum()), "bold red") for name, _, test in reversed(_KINDS)]
    bars = [bar for bar in (*bars, _Bar("exactly 0", int((values == 0).sum()), "yellow")) if bar.elements]
    ordinary = values[np.isfinite(values) & (values != 0)]
    bars += [_Bar(label, count, "blue") for label, count in _bins(ordinary, height - len(bars))]
    label_width, most = max(len(bar.label) for bar in bars), max(bar.elements for bar in bars)
    scale = len(_EIGHTHS) * max(width - label_width - len(f"{most:,}") - 2, 1) / most
    lines = []
    for label, count, style in bars:
        full, part = divmod(math.ceil(count * scale - 1e-9), len(_EIGHTHS))
        line = Text.assemble((f"{label:>{label_width}} ", "dim" if style == "blue" else style))
        line.append("█" * full + _EIGHTHS[part].strip(), style)
        lines.append(line.append(f" {count:,}" if count else "", "dim"))
    return lines


def _bins(values: Column, count: int) -> list[tuple[str, int]]:
    """Labelled by lower edges. Values of one sign that are mostly far below the largest get a log scale."""
    if not len(values):
        return []
    low, high = float(values.min()), float(values.max())
    if low == high or count < 2:
        return [(f"{'≥ ' * (low < high)}{short_number(low)}", len(values))]
    typical = float(np.median(np.abs(values[:: len(values) // 10_000 + 1])))
    if (low > 0 or high < 0) and typical < max(-low, high) / 100:
        edges = np.geomspace(low, high, count + 1)
    else:
        edges = 2 * np.linspace(low / 2, high / 2, count + 1)  # The whole range may not fit in a float.
    edges[0], edges[-1] = low, high
    counts, _ = np.histogram(values, np.sort(edges))
    return [(f"≥ {short_number(edge)}", int(number)) for edge, number in zip(edges, counts, strict=False)]
