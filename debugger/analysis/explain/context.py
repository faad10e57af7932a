"""The non-finite values that a user may come across in the trace, and that are not the cause."""

import numpy as np

from eagerdbg.analysis.explain.lineage import Lineage
from eagerdbg.analysis.explain.wording import line_of, op_phrase, plural
from eagerdbg.blame import Source
from eagerdbg.log.layout import KIND_NAMES
from eagerdbg.trace.trace import Trace

LISTED = 4
_MAX_SITES = 400


def harmless_values(
    trace: Trace, lineage: Lineage, before: int | None, skipped_steps: set[int], spare: str
) -> list[str]:
    """Of the executions before a given index. The line `spare` is left out, as the explanation names it already."""
    end = len(trace) if before is None else int(np.searchsorted(trace.ops["index"], before))
    rows = np.flatnonzero(trace.ops["flags"][:end])
    skips = np.isin(trace.ops["step"][rows], list(skipped_steps))
    notes = []
    if skips.any():
        steps = plural(len(np.unique(trace.ops["step"][rows[skips]])), "step")
        notes.append(f"the loss scaler skipped {steps} whose gradients overflowed, as it is meant to")
    rows = rows[~skips]
    _, firsts, counts = np.unique(trace.ops["site"][rows], return_index=True, return_counts=True)
    totals: dict[str, int] = {}
    for first, count in sorted(zip(firsts.tolist(), counts.tolist(), strict=True))[:_MAX_SITES]:
        if (what := _made_here(trace, lineage, int(rows[first]))) and spare not in what:
            totals[what] = totals.get(what, 0) + count
    return notes + [f"{what} did no harm ({plural(count, 'time')})" for what, count in list(totals.items())[:LISTED]]


def _made_here(trace: Trace, lineage: Lineage, row: int) -> str | None:
    execution = trace.execution_at(row)
    for number in execution.outputs:
        for kind, blame in lineage.blames(number).items():
            if blame.origin == number:
                place = f"({line_of(execution.site.stack)})"
                if blame.source is Source.MASK:
                    return f"{KIND_NAMES[kind]} written on purpose {place}"
                return f"{KIND_NAMES[kind]} {'in the data' if blame.source is Source.DATA else f'from {op_phrase(execution.site)}'} {place}"
    return None
