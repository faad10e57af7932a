"""How close the values of an op came to failing, over all its executions.

Closeness runs from 0 to 1: the share of the dtype's range, or of its digits, that the values used up. A default trace
has only each tensor's norm, so its extremes are estimates. `full-health` has the true ones.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from eagerdbg.analysis.bulk import Lookup
from eagerdbg.analysis.lifting.calls import Call
from eagerdbg.analysis.lifting.graph import EPSILON
from eagerdbg.log.dtypes import LARGEST_FINITE
from eagerdbg.log.layout import NAN, NEG_INF, NONFINITE
from eagerdbg.trace.columns import Column, find_rows
from eagerdbg.trace.model import Spec
from eagerdbg.trace.trace import Trace

_SHORT_OF_FAILING = 0.99
_INSPECTED = 64  # Executions with a NaN or an infinity. After so many that only passed one on, so will the rest.


class Risk(NamedTuple):
    closeness: float
    row: int  # Of the execution of the pattern that came closest.
    evidence: str


class Part(NamedTuple):
    """One op of a pattern, with all the executions at its site."""

    rule: str
    call: Call
    op: str  # The engine's name for it, if it has one.
    rows: Column
    around_one: set[str]  # The ops that the pattern applies to a 1.


class _Extremes(NamedTuple):
    """Of the magnitudes in each of several tensors."""

    smallest: Column
    typical: Column
    largest: Column
    lowest: Column  # The least signed value, or NaN when that is not known.


def failure(trace: Trace, rows: Column, ignores_masks: bool, only_gradients: bool) -> Risk | None:
    """The first of these executions, or of their derivatives' ops, to turn finite operands into something else."""
    ops, kinds = trace.ops, NAN if ignores_masks else NONFINITE
    suspects = np.flatnonzero(ops["flags"] & kinds)
    if not len(suspects):
        return None
    mine = np.isin(ops["forward"][suspects], ops["index"][rows])
    if not only_gradients:
        mine |= np.isin(suspects, rows)
    for row in suspects[mine][:_INSPECTED].tolist():
        execution = trace.execution_at(row)
        if not any(trace.tensor(each).flags & kinds for each in execution.inputs):
            gave = f"gave {'NaN' if execution.flags & NAN else 'an infinity'}"
            if row in rows:
                return Risk(1.0, row, f"{execution.site.name} {gave}")
            return Risk(1.0, trace.rows_of(ops["forward"][[row]]).item(), f"its gradient {gave}")
    return None


def closeness(trace: Trace, part: Part) -> Risk | None:
    dtype, ops, rows = part.call.result.dtype, trace.ops, part.rows
    if dtype not in EPSILON:
        return None
    ids, first_inputs = trace.tables["inputs"]["id"], ops["first_input"][rows]
    operands = [_extremes(trace, ids[first_inputs + at]) for at in range(min(ops["inputs"][rows].min(), 2))]
    about = "" if trace.mode.profiles else "about "
    risks = []
    with np.errstate(all="ignore"):
        for shares, values, wording in _measures(part, _extremes(trace, ops["first_output"][rows]), operands):
            if (shares > -np.inf).any():
                worst = int(np.nanargmax(shares))
                share = float(np.clip(shares[worst], 0, _SHORT_OF_FAILING))
                evidence = wording.format(op=part.call.name, value=f"{about}{values[worst]:.3g}", dtype=dtype)
                risks.append(Risk(share, int(rows[worst]), evidence))
    return max(risks, default=None)


def is_causal(trace: Trace, rows: Column) -> bool:
    """Whether the mask of each of these softmaxes hid as much as a square has above its diagonal."""
    ids, counts = trace.tables["inputs"]["id"][trace.ops["first_input"][rows]], trace.tables["counts"]
    triangles = Lookup({number: _above_diagonal(spec) for number, spec in trace.catalog.specs.items()})
    masked = np.append(counts["neg_inf"], 0)[find_rows(counts["id"], ids)]
    expected = triangles[trace.tensors["spec"][trace.tensor_rows(ids)]]
    return bool(masked.any() and ((masked == expected) | (masked == 0)).all())


def _above_diagonal(spec: Spec) -> int:
    is_square = len(spec.shape) > 1 and 0 < spec.shape[-1] == spec.shape[-2]
    return (spec.size - spec.size // spec.shape[-1]) // 2 if is_square else 0


def masked_share(trace: Trace, rows: Column) -> Risk | None:
    """A softmax fails when a row is all masked. The share of masked entries is the nearest thing that is recorded."""
    counts, ids = trace.tables["counts"], trace.tables["inputs"]["id"][trace.ops["first_input"][rows]]
    found = np.flatnonzero(np.isin(counts["id"], ids))
    if not len(found):
        return None
    tensor = trace.tensor(int(counts["id"][found[counts["neg_inf"][found].argmax()]]))
    share = tensor.counts.neg_inf / max(tensor.spec.size, 1) if tensor.flags & NEG_INF else 0
    row = int(rows[(ids == tensor.id).argmax()])
    return Risk(min(share**2, _SHORT_OF_FAILING), row, f"{share:.0%} of the entries were masked")


def _measures(part: Part, result: _Extremes, operands: list[_Extremes]) -> Iterator[tuple[Column, Column, str]]:
    """For each way in which the op can fail: how close each execution came, the value that shows it, and the words."""
    op, dtype, around_one = part.op, part.call.result.dtype, part.around_one
    span, digits = np.log(LARGEST_FINITE[dtype]), -np.log(EPSILON[dtype])
    limit = f"{LARGEST_FINITE[dtype]:.3g}"
    yield np.log(result.largest) / span, result.largest, f"{{op}} reached {{value}}; {{dtype}} ends at {limit}"
    if op in ("exp", "prod", "cumprod", "det"):
        yield -np.log(result.smallest) / span, result.smallest, "{op} fell to {value}, on its way to 0"
    if op == "log":  # Its result shows how small the operand's smallest elements were, which their norm does not.
        smallest = np.fmin(np.exp(np.where(np.isnan(result.lowest), -result.largest, result.lowest)), 1)
        if operands:
            smallest = np.where(operands[0].typical > 2, np.nan, smallest)
        room = digits if "sub" in around_one else span
        yield -np.log(smallest) / room, smallest, "the operand of log fell to {value}"
    if op == "log" and around_one == {"add"}:
        yield -np.log(result.typical) / digits, result.typical, "log gave only {value}, so it has few digits left"
    if op == "sub" and operands:
        left = result.typical / np.fmax.reduce([each.typical for each in operands])
        yield -np.log(left) / digits, left, "the subtraction left {value} of its operands' size"
    if op in ("sqrt", "norm"):
        yield -np.log(result.smallest) / digits, result.smallest, "{op} fell to {value}; it is 0 that does the harm"
    if part.rule in ("zero-divisor", "root-pole") and op != "sqrt" and operands:
        smallest = operands[0 if op == "pow" else -1].smallest
        yield -np.log(smallest) / digits, smallest, "an operand of {op} fell to {value}; it is 0 that does the harm"
    if op == "sigmoid" and operands and part.rule in ("sigmoid-bce", "logit-sigmoid"):
        yield operands[0].largest / digits, operands[0].largest, "the operand of sigmoid reached {value}"
    if op in ("acos", "asin", "atanh") and operands:
        reach = operands[0].largest if not np.isnan(operands[0].lowest).all() else operands[0].typical
        gap = np.maximum(1 - reach, 0)
        yield -np.log(gap) / digits, gap, "the operand of {op} came within {value} of 1"


def _extremes(trace: Trace, ids: Column) -> _Extremes:
    rows, tensors = trace.tensor_rows(ids), trace.tensors
    size_of = Lookup({number: max(spec.size, 1) for number, spec in trace.catalog.specs.items()}, 1)
    sizes = size_of[tensors["spec"][rows]]
    norms = np.where((rows >= 0) & (tensors["flags"][rows] & NONFINITE == 0), np.abs(tensors["norm"][rows]), np.nan)
    typical = norms / np.sqrt(sizes)
    largest = np.fmin(norms, typical * np.sqrt(1 + np.log(sizes)))
    smallest, lowest = typical, np.where(sizes == 1, tensors["norm"][rows], np.nan)
    profiles = trace.tables["profiles"]
    if len(profiles["id"]):
        at = np.minimum(profiles["id"].searchsorted(ids), len(profiles["id"]) - 1)
        known = (profiles["id"][at] == ids) & ~np.isnan(norms)
        low, high = profiles["min"][at], profiles["max"][at]
        largest = np.where(known, np.maximum(-low, high), largest)
        smallest = np.where(known & (low >= 0), low, smallest)
        lowest = np.where(known, low, lowest)
    return _Extremes(smallest, typical, largest, lowest)
