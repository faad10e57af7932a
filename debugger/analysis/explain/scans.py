"""Searches of a whole trace, each a pass or two over a column."""

from collections.abc import Collection
from functools import cached_property
from typing import Any

import numpy as np

from eagerdbg.log.layout import NAN, NONFINITE
from eagerdbg.trace.columns import Column
from eagerdbg.trace.model import Execution
from eagerdbg.trace.trace import Trace
from eagerdbg.vocabulary import common_name

_SITE_BITS = 20  # Sites whose ids agree in these bits are counted as one.
_LOOK_AHEAD = 1 << 17
_EARLIER_CALLS = 1 << 12


def rows_named(trace: Trace, names: Collection[str], start: int = 0, end: int | None = None) -> Column:
    """The rows of the executions that have these common names."""
    sites = [site.id for site in trace.notes.sites if common_name(site.op_type) in names]
    return start + np.flatnonzero(np.isin(trace.ops["site"][start:end], sites)) if sites else np.empty(0, np.int64)


def row_from(trace: Trace, index: int) -> int:
    """Of this execution, or of the next one that the trace has."""
    return int(trace.ops["index"].searchsorted(index))


def spoiled_derivative(trace: Trace, forward: Execution) -> Execution | None:
    """The first op of its backward pass that gave a NaN or an infinity."""
    start = row_from(trace, forward.index)
    rows = np.flatnonzero((trace.ops["forward"][start:] == forward.index) & (trace.ops["flags"][start:] != 0))
    return trace.execution_at(start + int(rows[0])) if len(rows) else None


def flags_of(trace: Trace, tensors: Column) -> Column:
    """The non-finite kinds in each of these tensors."""
    rows = trace.tensor_rows(tensors)
    flags = np.zeros(len(rows), np.uint8)
    flags[rows >= 0] = trace.tensors["flags"][rows[rows >= 0]] & NONFINITE
    return flags


def norms_of(trace: Trace, tensors: Column) -> Column:
    """NaN for a tensor that the trace lacks."""
    rows = trace.tensor_rows(tensors)
    return np.where(rows < 0, np.nan, trace.tensors["norm"][rows])


def operand_norms_before(trace: Trace, execution: Execution, position: int, in_own_step: bool = False) -> Column:
    """The finite norms of that operand in the earlier steps' executions at the same site, in order."""
    ops, row = trace.ops, row_from(trace, execution.index)
    rows = np.flatnonzero(ops["site"][:row] == ops["site"][row])[-_EARLIER_CALLS:]
    rows = rows[(ops["inputs"][rows] > position) & (in_own_step | (ops["step"][rows] < execution.step))]
    norms = np.abs(norms_of(trace, trace.tables["inputs"]["id"][ops["first_input"][rows] + position]))
    return norms[np.isfinite(norms)]


def first_operands(trace: Trace, rows: Column) -> tuple[Column, Column]:
    """Those of the rows that have operands, and the id of the first operand of each."""
    rows = rows[trace.ops["inputs"][rows] > 0]
    return rows, trace.tables["inputs"]["id"][trace.ops["first_input"][rows]]


def operands_with_nans(trace: Trace, names: Collection[str]) -> tuple[Column, Column]:
    """The rows of the executions with these common names whose first operand holds a NaN, and the id of each."""
    rows, operands = first_operands(trace, rows_named(trace, names))
    spoiled = flags_of(trace, operands) & NAN != 0
    return rows[spoiled], operands[spoiled]


class Habits:
    """When each call site first gave each mix of NaNs and infinities.

    Between two such novelties a run only repeats itself, so a few of its steps can stand for all of them.
    """

    def __init__(self, trace: Trace) -> None:
        self._ops = trace.ops

    @cached_property
    def _rows(self) -> Column:
        return np.flatnonzero(self._ops["flags"] != 0)

    @cached_property
    def _keys(self) -> Column:
        return _key(self._ops["site"][self._rows], self._ops["flags"][self._rows])  # type: ignore[no-any-return]

    @cached_property
    def _firsts(self) -> Column:
        """By key, a row; or the number of rows where there is none."""
        firsts = np.full(int(self._keys.max(initial=0) | NONFINITE) + 1, len(self._ops["index"]))
        np.minimum.at(firsts, self._keys, self._rows)
        return firsts

    @cached_property
    def novelties(self) -> Column:
        """Their rows, in order."""
        return np.sort(self._firsts[self._firsts < len(self._ops["index"])])

    def kinds_before(self, row: int) -> int:
        """The kinds that this execution's site gave in earlier steps."""
        steps, key, kinds = self._ops["step"], _key(int(self._ops["site"][row]), 0), 0
        for flags, first in enumerate(self._firsts[key : key + NONFINITE + 1].tolist()):
            kinds |= flags if first < row and steps[first] < steps[row] else 0
        return kinds

    def repeats(self, rows: Column, end: int) -> Column:
        """How often what each of these executions gave was given at its site, before row `end`."""
        counts = np.bincount(self._keys[: self._rows.searchsorted(end)], minlength=len(self._firsts))
        return counts[_key(self._ops["site"][rows], self._ops["flags"][rows])]  # type: ignore[no-any-return]

    def earlier_twins(self, row: int) -> Column:
        """The first executions like this one since the last novelty before it."""
        since = self.novelties[max(int(self.novelties.searchsorted(row, side="right")) - 1, 0)]
        start, end = self._rows.searchsorted([since, row]).tolist()
        twins = np.flatnonzero(self._keys[start : min(end, start + _LOOK_AHEAD)] == self._keys[end])
        return self._rows[start + twins]  # type: ignore[no-any-return]


def _key(site: Any, flags: Any) -> Any:
    """For numbers or columns. The non-finite kinds take the three low bits."""
    return (site & (1 << _SITE_BITS) - 1) << 3 | flags
