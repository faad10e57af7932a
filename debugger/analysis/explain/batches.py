"""Whether the data of the step in which something overflowed was unusual."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from eagerdbg.analysis.explain.histories import depends_on_parameters
from eagerdbg.analysis.explain.scans import norms_of, operand_norms_before
from eagerdbg.log.layout import Role
from eagerdbg.trace.model import Execution, Stack
from eagerdbg.trace.trace import Trace

_EXAMINED = 16
_OUTLIER, _USUAL = 4, 1.5  # Ratios. Between the two, the data is evidence of nothing.


class Surge(NamedTuple):
    stack: Stack  # Of the call that was given the data.
    ratio: float  # Of its norm to the greatest that the same call was given in an earlier step.

    @property
    def is_outlier(self) -> bool:
        return self.ratio >= _OUTLIER

    @property
    def is_usual(self) -> bool:
        return self.ratio <= _USUAL


def greatest_surge(trace: Trace, chain: Sequence[Execution]) -> Surge | None:
    """`chain` is an op, then those from which it took its size. None if there is nothing to compare."""
    joining = (surge for execution in chain[:_EXAMINED] for surge in _in_operands(trace, execution))
    surges = [*_in_model_inputs(trace, chain[0]), *(surge for surge in joining if not surge.is_usual)]
    return max(surges, key=lambda surge: surge.ratio, default=None)


def _in_model_inputs(trace: Trace, execution: Execution) -> Iterator[Surge]:
    marks = trace.tables["marks"]
    rows = np.flatnonzero((marks["role"] == Role.INPUT) & (marks["index"] <= execution.index))
    norms = np.abs(norms_of(trace, marks["id"][rows]))
    rows, norms = rows[np.isfinite(norms)], norms[np.isfinite(norms)]
    stacks, steps = marks["stack"][rows], marks["step"][rows]
    for at in np.flatnonzero(steps == execution.step)[-_EXAMINED:].tolist():
        given, before = trace.mark_at(int(rows[at])), norms[(stacks == stacks[at]) & (steps < execution.step)]
        if before.any() and not depends_on_parameters(trace, trace.tensor(given.tensor)):
            yield Surge(given.stack, float(norms[at] / before.max()))


def _in_operands(trace: Trace, execution: Execution) -> Iterator[Surge]:
    """Targets join the computation after the model."""
    for position, operand in enumerate(map(trace.tensor, execution.inputs[:2])):
        before = operand_norms_before(trace, execution, position)
        ratio = abs(operand.norm) / before.max() if before.any() else 0.0
        was_soaring = len(before) > 1 and before[-1] > 10 * before[:-1].max()  # Then it is a loop's state, not data.
        if 1 < ratio < np.inf and not was_soaring and not depends_on_parameters(trace, operand):
            yield Surge(execution.site.stack, float(ratio))
