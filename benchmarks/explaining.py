"""The analysis behind `explain`, on a trace whose columns are changed to the cases that are hardest to scan."""

from collections.abc import Iterator

import numpy as np
import traces
from measuring import Settings, cpu_timed
from rows import PYTHON, Row, at_most, counts, figures

from eagerdbg.analysis.explain import explain
from eagerdbg.log.layout import CHECKED, NAN, NEG_INF, NONFINITE, WRITTEN, Role
from eagerdbg.trace.trace import Trace


def set_flags(trace, flags):
    """Gives the tensors these flags, and their executions the matching ones."""
    made = trace.tensors["producer"] >= 0
    trace.tensors["flags"], trace.ops["flags"] = flags, flags[made] & NONFINITE


def late_fault(trace):
    """As `write_trace` leaves it."""


def healthy_with_masks(trace):
    set_flags(trace, trace.tensors["flags"] & ~np.uint8(NAN))


def masks_in_every_parameter(trace):
    """Each update passes on the -inf of the one before, and is marked."""
    flags = trace.tensors["flags"] & ~np.uint8(NAN)
    marks, updated = trace.tables["marks"], np.flatnonzero(flags & WRITTEN)
    flags[updated] |= NEG_INF
    flags[trace.tensor_rows(marks["id"][marks["role"] == Role.PARAMETER])] |= NEG_INF
    set_flags(trace, flags)
    indexes = trace.tensors["producer"][updated]
    trace.tables["marks"] = {name: np.full(len(updated), column[0]) for name, column in marks.items()} | {
        "id": trace.tensors["id"][updated],
        "index": indexes + 1,
        "step": trace.ops["step"][indexes],
    }


def nan_for_a_thousand_steps(trace):
    """Nothing is marked but one number read at the end, so the walk starts a thousand steps after the cause."""
    flags = trace.tensors["flags"].copy()
    start = int(trace.ops["step"].searchsorted(max(int(trace.ops["step"][-1]) - 1000, 1)))
    flags[trace.tensors["producer"] >= start] = CHECKED | NAN
    set_flags(trace, flags)
    last = {"id": trace.tensors["id"][-1:], "index": trace.ops["index"][-1:], "role": np.array([Role.READ])}
    trace.tables["marks"] = {name: column[-1:] for name, column in trace.tables["marks"].items()} | last


def measure(settings: Settings) -> Iterator[Row]:
    folder = traces.faulty(settings, traces.TEN_MILLION)
    for case in (late_fault, healthy_with_masks, masks_in_every_parameter, nan_for_a_thousand_steps):
        trace = Trace(folder)
        case(trace)
        seconds, explanation = cpu_timed(explain, trace)
        given = f"{counts(len(trace))}, {case.__name__.replace('_', ' ')} ({explanation.as_json()['verdict']})"
        yield Row("explain", PYTHON, given, figures(seconds, "s of CPU"), targets=[at_most(seconds, 1, unit="s")])
