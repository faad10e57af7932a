"""How the difference grows, by step and by module."""

import numpy as np

from eagerdbg.analysis.bulk import groups
from eagerdbg.analysis.diff.comparison import Comparison
from eagerdbg.analysis.diff.findings import Growth
from eagerdbg.analysis.diff.flow import Flow
from eagerdbg.log.layout import HAS_LOSS
from eagerdbg.trace.columns import Column

_FIRST_STEPS = 4
_LATER_STEPS = 6


def growth_by_step(both: Comparison, start: int) -> list[Growth]:
    """The steps from `start`: the first few, then ever further apart up to the last."""
    steps = both.alignment.steps[both.alignment.steps >= start]
    if len(steps) > _FIRST_STEPS + _LATER_STEPS:
        later = np.geomspace(_FIRST_STEPS, len(steps) - 1, _LATER_STEPS).round().astype(int)
        steps = steps[np.union1d(np.arange(_FIRST_STEPS), later)]
    of_pairs = both.a.step[both.paired]
    rows = [
        _growth(both, step, both.paired[of_pairs == step])._replace(
            loss_a=_loss(both.a, step), loss_b=_loss(both.b, step - both.alignment.offset)
        )
        for step in steps.tolist()
    ]
    return [row for row in rows if row.differing or row.largest_error or row.loss_a is not None]


def growth_by_module(both: Comparison, start: int) -> list[Growth]:
    """The modules of the first forward pass that differs from node `start` on, in the order in which they ran."""
    a = both.a
    differing = start + np.flatnonzero((a.in_model & both.differs)[start:])
    if not len(differing):
        return []
    nodes = np.flatnonzero(a.in_model & (both.partner >= 0) & (a.step == a.step[differing[0]]))
    by_module = groups(a.site_keys(lambda site: site.stack.module)[nodes], nodes)
    by_module.sort(key=lambda group: group[-1])
    return [_growth(both, a.site(group[0]).stack.module, group) for group in by_module]


def _growth(both: Comparison, where: int | str, nodes: Column) -> Growth:
    errors = both.error[nodes]
    errors = np.sort(errors[errors > 0])
    median, largest = (float(errors[len(errors) // 2]), float(errors[-1])) if len(errors) else (None, None)
    return Growth(where, len(nodes), int(both.differs[nodes].sum()), median, largest)


def _loss(flow: Flow, step: int) -> float | None:
    steps = flow.trace.tables["steps"]
    rows = np.flatnonzero((steps["step"] == step) & (steps["flags"] & HAS_LOSS > 0))
    return float(steps["loss"][rows[-1]]) if len(rows) else None
