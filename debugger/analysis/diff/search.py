"""Walks back from the first outcome that differs to the op at which that difference began."""

import numpy as np

from eagerdbg.analysis.diff.causes import explain_alike, explain_from_further_back, explain_pair
from eagerdbg.analysis.diff.comparison import Comparison
from eagerdbg.analysis.diff.detours import Detour, explain_detours
from eagerdbg.analysis.diff.draws import is_draw
from eagerdbg.analysis.diff.findings import Parting
from eagerdbg.analysis.diff.flow import Flow
from eagerdbg.analysis.diff.outcomes import Outcome, first_in_training, first_read_out
from eagerdbg.analysis.diff.phrases import line_at, op_at, tensor_phrase
from eagerdbg.log.layout import NONFINITE, VIEW, Role
from eagerdbg.trace.columns import Column, spans

_JUMPS_TRIED = 300
_MASK_VALUE = 1e4  # Anything this large is taken for a mask's stand-in for infinity.
_STEERED_BY_PYTHON = ("argument", "data", "op", "operand", "shape")


def find_parting(both: Comparison) -> tuple[Parting | None, Parting | None]:
    """Where the runs part, and an earlier difference that only changes what they log."""
    if both.tolerance and (jump := _first_jump(both)):
        return jump, None
    training, logging = (
        outcome and _origin(both, outcome) for outcome in (first_in_training(both), first_read_out(both))
    )
    if not training or not logging:
        return training or logging or None, None
    if logging.a >= training.a:
        return training, None
    in_model = both.a.site(logging.a).stack.module or both.b.site(logging.b).stack.module
    return (logging, None) if in_model or _steers(both, logging, training) else (training, logging)


def _origin(both: Comparison, outcome: Outcome) -> Parting:
    a, b = both.flows
    cones = {
        flow: both.ancestors(flow, tensors, ~both.settled[flow])
        for flow, tensors in zip(both.flows, outcome, strict=True)
    }
    for flow, cone in cones.items():
        if parting := _uninitialised(both, flow, cone):
            return parting
    partners = both.alignment.b.partner[cones[b]]
    suspects = np.union1d(cones[a], partners[partners >= 0])
    suspects = suspects[both.differs[suspects]]
    # A pair that leads to the outcome in only one run is a likeness, and no counterpart.
    in_both = suspects[np.isin(suspects, cones[a]) & np.isin(both.partner[suspects], cones[b])]
    if len(in_both):
        node = int(in_both[0])
        parting = explain_pair(both, node) or explain_from_further_back(both, node) or explain_alike(both, node)
    else:
        parting = _from_tensors(both, outcome)
    return _as_initial_weights(both, _through_python(both, parting))


def _from_tensors(both: Comparison, outcome: Outcome) -> Parting:
    a, b = both.flows
    ends = [max(int(flow.producer[tensors[0]]), 0) for flow, tensors in zip(both.flows, outcome, strict=True)]
    detours = [Detour.behind(both, *each) for each in zip(both.flows, outcome, ends, strict=True)]
    if detours[0].nodes or detours[1].nodes:
        return explain_detours(*detours)
    told = f"{tensor_phrase(a, outcome.ours[0])} in A and {tensor_phrase(b, outcome.theirs[0])} in B"
    return Parting(ends[0], ends[1], "operand", f"another operand: the runs go on with {told}")


def _first_jump(both: Comparison) -> Parting | None:
    """The first result beyond the tolerance that has a cause of its own, rather than amplifying its operands' noise."""
    a, b = both.flows
    masks = [
        flow.any_result((flow.flags & NONFINITE > 0) | (flow.profile["min"] < -_MASK_VALUE)) for flow in both.flows
    ]
    computes = a.any_result(a.floating & (a.flags & VIEW == 0) & a.used) & ~masks[0] & ~masks[1][both.partner]
    nodes = np.flatnonzero(both.differs & both.alignment.a.same_code & computes & a.in_phase("forward"))
    nodes = nodes[a.by_site(lambda site: bool(site.stack.module))[nodes]]
    for node in nodes[np.sort(np.unique(a.site_number[nodes], return_index=True)[1])][:_JUMPS_TRIED].tolist():
        parting = _origin(both, Outcome(list(a.results(node)), list(b.results(both.partner[node]))))
        if parting.kind not in ("drift", "dtype"):
            return parting
    return None


def _uninitialised(both: Comparison, flow: Flow, cone: Column) -> Parting | None:
    """Only if no other difference comes before the memory is read."""
    partner = both.side(flow).partner
    differs = both.differs if flow is both.a else np.append(both.differs, False)[partner]
    for node in cone[flow.by_site(lambda site: site.name in ("unwritten", "window"))[cone]][:_JUMPS_TRIED].tolist():
        blanks = [tensor for tensor in flow.operands(node) if flow.blank[tensor]]
        if differs[cone[cone < node]].any():
            break
        if blanks and (flow.site(node).name == "unwritten" or (differs[node] and _parents_agree(both, flow, node))):
            source = int(flow.producer[blanks[0]])
            reason = f"uninitialised memory: {flow.label} reads, at {line_at(flow, node)}, memory from {op_at(flow, source)} that was never written"
            nodes = source, both.counterpart(flow, source)
            return Parting(
                *(nodes if flow is both.a else nodes[::-1]),
                "uninitialised",
                reason,
                "allocate it with zeros, or fill all of it",
            )
    return None


def _parents_agree(both: Comparison, flow: Flow, node: int) -> bool:
    return bool(both.settled[flow][flow.operands(node)].all())


def _through_python(both: Comparison, parting: Parting) -> Parting:
    """A random number that left as a Python value comes back as an index, a seed or a branch, with no edge to show it."""
    a = both.a
    site = a.site(parting.a)
    reseeded = parting.kind.startswith("random") and a.arguments(parting.a).get("generator") is not None
    if site.phase in ("backward", "optimizer") or not (reseeded or parting.kind in _STEERED_BY_PYTHON):
        return parting
    reads = np.repeat(a.by_site(lambda site: site.name == "read"), a.operand_count)
    leaves = ~a.used
    leaves[a.operand_list[spans(a.first_operand, a.operand_count)[reads]]] = True
    leaves[a.marked(Role.READ)[0]] = True
    near = a.by_site(lambda other: is_draw(other) and other.stack.module == site.stack.module)
    near &= a.by_site(lambda other: not any(frame.function == "reset_parameters" for frame in other.stack.frames))
    draws = np.flatnonzero((both.differs & near & a.any_result(leaves))[: parting.a])
    if not len(draws):
        return parting
    draws = draws[a.step[draws] == a.step[draws[-1]]]
    same_line = draws[[a.site(node).stack.user_frame == a.site(draws[-1]).stack.user_frame for node in draws]]
    return explain_pair(both, int(same_line[0])) or parting


def _steers(both: Comparison, logging: Parting, training: Parting) -> bool:
    """Whether a number that was read out came back as the argument that differs."""
    a = both.a
    reads = np.flatnonzero(a.by_site(lambda site: site.name == "read") & (a.operand_count > 0))
    reads = reads[(reads > logging.a) & (reads < training.a)]
    tensors = a.operand_list[a.first_operand[reads]]
    values = np.abs(a.norm[tensors[~both.settled[a][tensors]]])
    arguments = [abs(value) for value in a.arguments(training.a).values() if isinstance(value, float) and value]
    return training.kind == "argument" and any(
        np.isclose(values, value, rtol=1e-4, atol=0).any()
        for argument in arguments
        for value in (argument, 1 / argument)
    )


def _as_initial_weights(both: Comparison, parting: Parting) -> Parting:
    """Say so if the difference is in a parameter before its first use."""
    a = both.a
    if parting.kind in ("weights", "uninitialised") or a.site(parting.a).phase in ("backward", "optimizer"):
        return parting
    for flow, node in zip(both.flows, parting[:2], strict=True):
        tensors, rows = flow.marked(Role.PARAMETER)
        unborn = flow.trace.tables["marks"]["index"][rows] >= flow.index[node]
        tensors = tensors[unborn & ~both.settled[flow][tensors]]
        lineage = both.ancestors(flow, tensors.tolist(), ~both.settled[flow])
        if node in lineage:
            own = tensors[flow.storage[tensors] == flow.storage[flow.first_result[node]]]
            name = flow.name_of(int([*own, *tensors][0]))
            detail = parting.reason.removeprefix("other data: ")
            return parting._replace(kind="weights", reason=f"other initial weights ({name}): {detail}")
    return parting
