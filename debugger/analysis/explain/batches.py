"""Whether the model was given anything unusual in the step of an overflow."""

from typing import NamedTuple

import numpy as np

from eagerdbg.analysis.explain.histories import depends_on_parameters
from eagerdbg.log.layout import Role
from eagerdbg.trace.model import Execution, Mark
from eagerdbg.trace.trace import Trace

_INPUTS_EXAMINED = 16


class Surge(NamedTuple):
    given: Mark
    ratio: float  # Of its norm to the greatest that the same call was given in an earlier step.

    @property
    def is_outlier(self) -> bool:
        return self.ratio >= 4

    @property
    def is_usual(self) -> bool:
        return self.ratio <= 1.5


def greatest_surge(trace: Trace, execution: Execution) -> Surge | None:
    """Among the inputs of the model before this op. None if there is nothing to compare."""
    marks = trace.tables["marks"]
    rows = np.flatnonzero((marks["role"] == Role.INPUT) & (marks["index"] <= execution.index))
    tensors = trace.tensor_rows(marks["id"][rows])
    norms = np.where(tensors < 0, np.nan, np.abs(trace.tensors["norm"][tensors]))
    rows, norms = rows[np.isfinite(norms)], norms[np.isfinite(norms)]
    stacks, steps = marks["stack"][rows], marks["step"][rows]
    surges = []
    for at in np.flatnonzero(steps == execution.step)[-_INPUTS_EXAMINED:].tolist():
        given, before = trace.mark_at(int(rows[at])), norms[(stacks == stacks[at]) & (steps < execution.step)]
        if before.any() and not depends_on_parameters(trace, trace.tensor(given.tensor)):
            surges.append(Surge(given, float(norms[at] / before.max())))
    return max(surges, key=lambda surge: surge.ratio, default=None)
