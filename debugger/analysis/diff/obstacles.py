"""Why two traces cannot be compared at all."""

import numpy as np

from eagerdbg.analysis.bulk import blocks
from eagerdbg.analysis.diff.comparison import Comparison
from eagerdbg.analysis.diff.findings import Difference
from eagerdbg.analysis.diff.keys import distinct, take_or
from eagerdbg.analysis.diff.phrases import step_range

_KINSHIP = 0.4  # The share of the smaller program's call sites that must have a counterpart.


def find_obstacle(both: Comparison) -> Difference | None:
    for flow in both.flows:
        if not len(flow.trace):
            return Difference("unknown", "empty", f"{flow.label} holds no executions")
        statistics = flow.trace.tensors["norm"], flow.trace.tables["profiles"]["mean"]
        if not flow.digest.any() and all(np.isnan(column).all() for column in statistics):
            reason = f"{flow.label} is a {flow.trace.mode.value} trace, which says nothing of values"
            if flow.trace.translated:
                reason = f"{flow.label} was not written by eagerdbg, and has no norms or digests to compare"
            return Difference("unknown", "no-summaries", reason)
    if not len(both.alignment.steps):
        if losses := [f"{flow.label}: {loss}" for flow in both.flows for loss in flow.trace.losses]:
            return Difference("unknown", "incomplete", f"no step is whole in both traces ({'; '.join(losses)})")
        held = [f"{flow.label} holds {step_range(flow.step)}" for flow in both.flows]
        return Difference("unknown", "no-common-steps", f"the traces have no step in common: {' and '.join(held)}")
    if (share := _kinship(both)) < _KINSHIP:
        reason = f"the traces are of unrelated programs: only {share:.0%} of their calls have a counterpart"
        return Difference("unknown", "unrelated", reason)
    return None


def _kinship(both: Comparison) -> float:
    """Any two programs share ops, and a backward pass and an optimizer. Kin also share code, shapes or values."""
    a, b = both.flows
    kin = both.alignment.a.same_code.copy()
    for block in blocks(len(both.ours)):
        ours, theirs = both.ours[block], both.theirs[block]
        telling = (a.size[ours] > 1) & (a.shape_key[ours] == b.shape_key[theirs])
        kin[a.producer[ours[telling]]] = True
    shares = []
    for flow, related in ((a, kin), (b, take_or(kin, both.alignment.b.partner, False))):
        own = flow.in_phase("data", "forward") & both.side(flow).compared
        own = own if own.any() else both.side(flow).compared
        shares.append(len(distinct(flow.site_number[own & related])) / len(distinct(flow.site_number[own])))
    return max(shares)
