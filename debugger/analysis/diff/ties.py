"""One run uses one parameter where the other has two, which start equal and show only in their gradients."""

import numpy as np

from eagerdbg.analysis.diff.comparison import Comparison
from eagerdbg.analysis.diff.findings import Parting
from eagerdbg.analysis.diff.flow import Flow
from eagerdbg.analysis.wording import listing
from eagerdbg.log.layout import Role

_FIX = "share it in both runs or in neither: assigning or repeating a layer or a weight shares it, and a copy does not"


def shared_parameter(both: Comparison, parting: Parting) -> Parting | None:
    """If the runs first part in how they sum a gradient, the second use of a parameter that only one of them shares."""
    a, b = both.flows
    if {a.site(parting.a).phase, b.site(parting.b).phase} != {"backward"} or parting.kind not in ("op", "operand"):
        return None
    return _second_use(both, a, parting.a) or _second_use(both, b, parting.b)


def _second_use(both: Comparison, flow: Flow, end: int) -> Parting | None:
    other, partner = both.other(flow), both.side(flow).partner
    nodes = np.flatnonzero((flow.in_model & (flow.step == flow.step[end]) & (partner >= 0))[:end])
    own, others, readers = both.operands_of(flow, nodes)
    wanted = np.isin(flow.storage[own], flow.storage[flow.marked(Role.PARAMETER)[0]]) & other.is_state[others]
    first_uses: dict[int, int] = {}  # By storage: what the other run has where this one first uses it.
    for node, tensor, twin in zip(readers[wanted].tolist(), own[wanted], others[wanted].tolist(), strict=True):
        first = first_uses.setdefault(int(flow.storage[tensor]), twin)
        if other.storage[first] != other.storage[twin]:
            names = listing([other.name_of(first), other.name_of(twin)])
            reason = f"tied weights: {flow.label} uses one tensor where {other.label} has two ({names})"
            return Parting(*both.in_order(flow, node, int(partner[node])), "tied", reason, _FIX)
    return None
