"""Walks back from an outcome that differs to the op at which that difference began."""

import numpy as np

from eagerdbg.analysis.diff.causes import explain_node, explain_pair
from eagerdbg.analysis.diff.comparison import Comparison
from eagerdbg.analysis.diff.detours import Detour
from eagerdbg.analysis.diff.draws import has_generator, is_draw, is_loader_seed
from eagerdbg.analysis.diff.findings import Parting
from eagerdbg.analysis.diff.flow import Flow
from eagerdbg.analysis.diff.keys import first_true
from eagerdbg.analysis.diff.mistakes import explain_detours
from eagerdbg.analysis.diff.outcomes import Outcome
from eagerdbg.analysis.diff.phrases import line_at, op_at, tensor_phrase
from eagerdbg.analysis.diff.recomputation import unfaithful_recomputation
from eagerdbg.analysis.diff.ties import shared_parameter
from eagerdbg.families import ENTRIES
from eagerdbg.log.layout import WRITTEN, Role
from eagerdbg.trace.columns import Column

_SUSPECTS_TRIED = 500
_STEERED_BY_PYTHON = ("argument", "data", "op", "operand", "shape")


def origin_of(both: Comparison, outcome: Outcome) -> Parting:
    a, b = both.flows
    ours = both.ancestors(a, outcome.ours, ~both.settled[a])
    theirs = both.ancestors(b, outcome.theirs, ~both.settled[b])
    # A pair that leads to the outcome in only one run is a likeness, and no counterpart.
    suspects = ours[both.differs[ours] & ~both.lookalikes[a][ours] & np.isin(both.partner[ours], theirs)]
    garbage = _uninitialised(both, a, ours, suspects) or _uninitialised(both, b, theirs, both.partner[suspects])
    if len(suspects) and _may_be_scratch(both, suspects, garbage) and (parting := _with_own_cause(both, suspects[1:])):
        return _through_python(both, parting)
    if garbage:
        return garbage
    parting = explain_node(both, int(suspects[0])) if len(suspects) else _from_tensors(both, outcome)
    if parting.kind == "operand" and len(suspects):
        parting = _other_order(both, suspects) or parting
    if recomputed := unfaithful_recomputation(both, parting):
        return recomputed
    return shared_parameter(both, parting) or _as_initial_weights(both, _through_python(both, parting))


def _may_be_scratch(both: Comparison, suspects: Column, garbage: Parting | None) -> bool:
    """A kernel's workspace, and a buffer that is being filled, hold leftover bytes that nothing goes on to read."""
    if garbage:
        return len(suspects) > 1 and both.a.site(suspects[1]).name == "scatter"
    main_result = both.a.first_result[suspects[0]]
    return bool(both.settled[both.a][main_result]) and explain_pair(both, int(suspects[0])) is None


def _with_own_cause(both: Comparison, suspects: Column) -> Parting | None:
    return next(filter(None, (explain_pair(both, node) for node in suspects[:_SUSPECTS_TRIED].tolist())), None)


def _other_order(both: Comparison, suspects: Column) -> Parting | None:
    """Each run's first op to differ is one that the other runs later."""
    a, b = both.flows
    ours, theirs = int(suspects[0]), int(both.partner[suspects].min())
    if both.partner[ours] == theirs:
        return None
    reason = f"another order: A runs {op_at(a, ours)} first, and B runs {op_at(b, theirs)} before it"
    return Parting(ours, theirs, "order", reason)


def _from_tensors(both: Comparison, outcome: Outcome) -> Parting:
    a, b = both.flows
    ours, theirs = outcome.ours[0], outcome.theirs[0]
    our_end, their_end = max(int(a.producer[ours]), 0), max(int(b.producer[theirs]), 0)
    detours = Detour.behind(both, a, outcome.ours, our_end), Detour.behind(both, b, outcome.theirs, their_end)
    reason = f"another operand: the runs go on with {tensor_phrase(a, ours)} in A and {tensor_phrase(b, theirs)} in B"
    return explain_detours(*detours) or Parting(our_end, their_end, "operand", reason)


def _uninitialised(both: Comparison, flow: Flow, cone: Column, suspects: Column) -> Parting | None:
    """Memory that was never written is read before anything else differs."""
    cone = cone[cone <= suspects.min(initial=len(flow))]
    for node in cone[flow.named({"unwritten", "window"})[cone]].tolist():
        parents = flow.operands(node)
        blanks = [tensor for tensor in parents if flow.blank[tensor]]
        unexplained = node in suspects[:1] and both.settled[flow][parents].all()
        if blanks and (flow.site(node).name == "unwritten" or unexplained):
            source = int(flow.producer[blanks[0]])
            reason = (
                f"uninitialised memory: at {line_at(flow, node)} {flow.label} reads memory "
                f"from {op_at(flow, source)} that was never written"
            )
            return Parting(*both.in_order(flow, source, both.counterpart(flow, source)), "uninitialised", reason)
    return None


def _through_python(both: Comparison, parting: Parting) -> Parting:
    """A draw that left as a Python number comes back as an index, a seed or a branch, with no edge to show it."""
    a = both.a
    site, their_site = a.site(parting.a), both.b.site(parting.b)
    reseeded = parting.kind.startswith("random") and has_generator(a, parting.a)
    if site.phase in ("backward", "optimizer") or not (reseeded or parting.kind in _STEERED_BY_PYTHON):
        return parting
    leaves = ~a.used & (a.flags & WRITTEN == 0)  # Weights that were drawn and then replaced have not left.
    leaves[a.first_operands(a.reads)] = leaves[a.marked(Role.READ)[0]] = True
    modules = {site.stack.module, their_site.stack.module}
    near = a.by_site(lambda each: is_draw(each) and each.stack.module in modules)
    if not reseeded and site.name not in ENTRIES:
        near &= ~a.by_site(is_loader_seed)  # It is for a sampler or a worker.
    if not reseeded and parting.kind != "data":  # Only an order of the data is drawn ahead of its step.
        near &= a.step == a.step[parting.a]
    draws = np.flatnonzero((both.differs & near & a.any_result(leaves))[: parting.a])
    if not len(draws):
        return parting
    line = a.site(draws[-1]).stack.user_frame
    first = next(node for node in draws[a.step[draws] == a.step[draws[-1]]] if a.site(node).stack.user_frame == line)
    return explain_pair(both, int(first)) or parting


def _as_initial_weights(both: Comparison, parting: Parting) -> Parting:
    """Say so if the difference goes into a parameter before any training."""
    for flow, node in ((both.a, parting.a), (both.b, parting.b)):
        start = first_true(flow.in_phase("backward", "optimizer")) or len(flow)
        if start <= node or parting.kind == "dtype":
            continue
        tensors, rows = flow.marked(Role.PARAMETER)
        named_later = flow.trace.tables["marks"]["index"][rows] >= flow.index[node]
        tensors = tensors[named_later & ~both.settled[flow][tensors] & (flow.producer[tensors] < start)]
        if node in both.ancestors(flow, tensors.tolist(), ~both.settled[flow]):
            own = tensors[flow.storage[tensors] == flow.storage[flow.first_result[node]]]
            name = flow.name_of(int([*own, *tensors][0]))
            detail = parting.reason.removeprefix("other data: ").removeprefix("other weights: ")
            reason = f"other initial weights ({name}): {detail}"
            return parting._replace(kind="weights", reason=reason)
    return parting
