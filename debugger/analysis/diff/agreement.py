"""The verdict on runs in which no difference reaches an outcome."""

import numpy as np

from eagerdbg.analysis.diff.comparison import Comparison
from eagerdbg.analysis.diff.evidence import Match
from eagerdbg.analysis.diff.findings import Difference, Parting
from eagerdbg.analysis.diff.flow import Flow
from eagerdbg.analysis.diff.phrases import step_range
from eagerdbg.log.layout import WRITTEN, Role
from eagerdbg.text import plural


def without_parting(both: Comparison) -> Difference:
    return _other_length(both) or _agreement(both)


def _other_length(both: Comparison) -> Difference | None:
    """One run went on training after the other had ended."""
    a, b = both.flows
    ends = {flow: _last_update(both, flow) for flow in both.flows}
    if ends[a] == ends[b] or evaluates_checkpoint(both) or any(flow.trace.has_gaps for flow in both.flows):
        return None
    short, long = sorted(both.flows, key=ends.__getitem__)
    agreed = _agreement(both).reason
    if not short.trace.complete:
        return Difference("unknown", "incomplete", f"{agreed}; but the trace of {short.label} is cut short there")
    passes = [len(flow.marked(Role.LOSS)[0]) for flow in (short, long)]
    if ends[short] == both.side(short).step.min() and passes[0] >= passes[1] > 1:
        return _all_in_one_step(both, short, agreed)
    error = f" with {short.trace.notes.end.error}" if short.trace.notes.end.error else ""
    more = plural(ends[long] - ends[short], "more step")
    reason = f"another length: {short.label} ends{error} where {long.label} runs {more}; until then {agreed}"
    nodes = {short: len(short) - 1, long: int(np.argmax(both.side(long).step > ends[short]))}
    return Difference("different", "length", reason, a.place(nodes[a]), b.place(nodes[b]))


def evaluates_checkpoint(both: Comparison) -> bool:
    """One run does not train, and starts from weights that the other has reached by training."""
    return any(
        not flow.in_phase("backward").any() and not both.side(both.other(flow)).compared[0] for flow in both.flows
    )


def _all_in_one_step(both: Comparison, flow: Flow, agreed: str) -> Difference:
    """A run has all the other's backward passes, and no optimizer's update to end a step."""
    start = int(flow.in_phase("backward").argmax())
    if flow.any_result(flow.is_state & (flow.flags & WRITTEN > 0))[start:][~flow.in_model[start:]].any():
        reason = f"{agreed}; but the steps of {flow.label} could not be told apart, so only its first was compared"
        return Difference("unknown", "uncounted-steps", reason)
    nodes = both.in_order(flow, start, int(both.other(flow).in_phase("optimizer").argmax()))
    reason = f"another update: {flow.label} runs its backward passes, and never changes a parameter"
    return Difference.at(both, Parting(*nodes, "update", reason, "call optimizer.step() after each backward pass"))


def _last_update(both: Comparison, flow: Flow) -> int:
    """The last step with an update, as A counts."""
    steps = both.side(flow).step
    training = flow.in_phase("optimizer")
    return int(steps[training].max() if training.any() else steps.max())


def _agreement(both: Comparison) -> Difference:
    """No difference reaches an outcome. Whether the runs are the same depends on how much the traces show."""
    pairs = plural(int(np.count_nonzero(both.a.row[both.paired] >= 0)), "paired op")
    where = f"{pairs} of {step_range(both.a.step[both.paired])}"
    if not both.evidence.exact:
        within = f" beyond {both.tolerance}" if both.tolerance else ""
        reason = (
            f"no difference{within} shows in the norms of the {where}, "
            "nor in the digests of inputs and initial weights; "
            "but norms cannot show a sign flip, a transpose or a change in the last bits"
        )
        return Difference("unknown", "weak-evidence", reason)
    unread = (both.match == Match.UNSEEN) & both.a.any_result(both.a.floating & ~both.a.blank)
    if unseen := int(np.count_nonzero(unread & ~both.a.any_result(both.a.used))):
        reason = f"no difference shows in the {where}, but {unseen:,} of them have results that could not be read"
        return Difference("unknown", "unreadable", reason)
    how = how_closely(both)
    if passing := int(both.differs.sum()):
        reason = f"the runs' results agree {how}; {passing:,} of the {where} differ on the way, to no effect"
    else:
        reason = f"the runs agree {how} in all {where}"
    if not all(flow.trace.complete for flow in both.flows):
        return Difference("unknown", "incomplete", f"{reason}, as far as the traces go")
    return Difference("same", "same", reason)


def how_closely(both: Comparison) -> str:
    return f"within {both.tolerance} (by norm, range and mean)" if both.tolerance else "bit for bit"
