"""One run starts later than the other, and lacks something that the other's earlier steps left."""

import numpy as np

from eagerdbg.analysis.diff.comparison import Comparison
from eagerdbg.analysis.diff.detours import Detour
from eagerdbg.analysis.diff.draws import is_draw
from eagerdbg.analysis.diff.evidence import Match
from eagerdbg.analysis.diff.findings import Parting
from eagerdbg.analysis.diff.flow import Flow
from eagerdbg.analysis.diff.phrases import line_at, op_at, op_in_step, summary_of
from eagerdbg.analysis.wording import listing
from eagerdbg.families import ENTRIES
from eagerdbg.log.dtypes import is_inexact
from eagerdbg.log.layout import Role

_UNRECORDED_FIX = "record the earlier steps of both runs too"
_WEIGHTS_FIX = "save the whole state_dict() of every model, with its buffers, and load it with strict=True"
_PRECISION_FIX = "keep the weights' own dtype in a checkpoint from which training goes on"
_SCALER_FIX = "save scaler.state_dict() in the checkpoint, and load it"
_MOMENTS_FIX = (
    "save the optimizer at the same point as the weights, and hand it the parameters in the same order in both runs: "
    "its state is loaded by position"
)
_SET_UP_FIX = "make it from the same seed in both runs, or save it in the checkpoint"


def not_restored(early: Detour, late: Detour, own: int, other: int) -> Parting | None:
    """`early` has the tensor `own` from a step that `late` lacks, and `late` has `other` in its place."""
    both, flow, resumed = early.both, early.flow, late.flow
    made, latest, source = int(flow.producer[own]), int(resumed.producer[other]), resumed.maker(other)
    if made < 0 or source < 0 or both.side(flow).compared[made]:
        return None
    if flow.spec(own).dtype != resumed.spec(other).dtype:
        return None
    name = flow.name_of(own)
    has = f"{flow.label} has it from {op_in_step(flow, made)}"

    def parting(kind: str, reason: str, fix: str = "", node: int = source) -> Parting:
        return early.parting(early.end, node, kind, reason, fix)

    if resumed.trace.has_gaps:
        reason = f"the runs part in steps that {resumed.label} did not record: {name or 'a tensor'} differs already"
        return parting("weights" if name else "data", reason, _UNRECORDED_FIX)
    if flow.storage[own] in flow.storage[flow.marked(Role.PARAMETER, Role.BUFFER)[0]]:
        return _other_weights(early, own, source, latest)
    if flow.site(made).name == "amp_update_scale":
        scales = f"{summary_of(flow, own)} in {flow.label} and {summary_of(resumed, other)} in {resumed.label}"
        return parting("lost-state", f"the loss scaler was not restored: its scale is {scales}", _SCALER_FIX)
    if flow.site(made).phase == "optimizer":
        if resumed.site(source).name not in ENTRIES:
            return None  # It was not loaded but started afresh, for which `mistakes` has a rule.
        reason = f"{resumed.label} loads a momentum or a running average with other values; {has}"
        return parting("optimizer-state", f"other optimizer state: {reason}", _MOMENTS_FIX)
    if flow.in_model[:made].any() or flow.step[made] > flow.step[0]:
        reason = f"a tensor was not restored: {resumed.label} starts it afresh at {line_at(resumed, latest)}, and {has}"
        return parting("lost-state", reason, node=latest)
    node = next((node for node, site in late.sites.items() if is_draw(site)), source)
    reason = f"other data: the runs set up other values before training, from {op_at(resumed, node)}"
    return parting("data", reason, _SET_UP_FIX, node)


def _other_weights(early: Detour, own: int, source: int, latest: int) -> Parting:
    """The resumed run's values for `own` were made by the node `source`, and last copied by `latest`."""
    flow, resumed = early.flow, early.both.other(early.flow)
    name, stored, dtype = flow.name_of(own), resumed.spec(resumed.first_result[source]).dtype, flow.spec(own).dtype
    if resumed.site(source).name in ENTRIES and stored != dtype and is_inexact(stored):
        reason = f"other weights: {resumed.label} loads {name} as {stored}, and it is {dtype} in {flow.label}"
        return early.parting(early.end, source, "weights", reason, _PRECISION_FIX)
    names = listing([name, *_unrestored_names(early.both, flow, early.end)])
    reason = f"other weights: {resumed.label} resumes without the values that {flow.label} has reached for {names}"
    return early.parting(early.end, latest, "weights", reason, _WEIGHTS_FIX)


def _unrestored_names(both: Comparison, flow: Flow, reader: int) -> list[str]:
    """The parameters and buffers that this step takes over from earlier ones, and the other run gets otherwise."""
    side = both.side(flow)
    nodes = np.flatnonzero((side.step == side.step[reader]) & (side.partner >= 0))
    own, others, _ = both.operands_of(flow, nodes)
    unequal = both.evidence.match(*((own, others) if flow is both.a else (others, own))) == Match.DIFFERENT
    lost = own[unequal & flow.is_state[own] & ~side.compared[flow.producer[own]]]
    return [flow.name_of(tensor) for tensor in dict.fromkeys(lost.tolist())]
