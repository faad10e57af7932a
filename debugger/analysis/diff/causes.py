"""Why two paired nodes have different results."""

import heapq

from eagerdbg.analysis.diff.arguments import has_long_list, other_arguments, other_mode
from eagerdbg.analysis.diff.comparison import Comparison
from eagerdbg.analysis.diff.draws import explain_draw, is_draw
from eagerdbg.analysis.diff.evidence import Match
from eagerdbg.analysis.diff.findings import Parting
from eagerdbg.analysis.diff.operands import Operand, other_operands, paired_operands
from eagerdbg.analysis.diff.phrases import line_at, op_of, summary_of
from eagerdbg.families import ENTRIES, is_collective

_OPAQUE = {"compile", "partitioned_call", "stateful_partitioned_call"}
_FURTHEST_LOOK = 3000  # Paired nodes searched for a difference that the summaries do not show.


def explain_node(both: Comparison, ours: int) -> Parting:
    parting = explain_pair(both, ours) or _from_further_back(both, ours) or _for_no_visible_reason(both, ours)
    return (_made_with_other_arguments(both, parting) if parting.kind in ("operand", "shape") else None) or parting


def _made_with_other_arguments(both: Comparison, parting: Parting) -> Parting | None:
    """A concat along another axis may pass for sound: it keeps the norm, or gives a tensor that both runs had."""
    for operand in paired_operands(both, parting.a, parting.b):
        ours, theirs = both.a.maker(operand.ours), both.b.maker(operand.theirs)
        is_suspect = operand.match is not Match.SAME and min(ours, theirs) >= 0 and both.partner[ours] == theirs
        if is_suspect and (found := other_arguments(both, ours, theirs)):
            return found
    return None


def explain_pair(both: Comparison, ours: int) -> Parting | None:
    """None if nothing about the two nodes themselves accounts for the difference."""
    theirs = int(both.partner[ours])
    operands = paired_operands(both, ours, theirs)
    return (
        other_mode(both, ours, theirs)
        or other_operands(both, ours, theirs, [operand for operand in operands if operand.match is Match.DIFFERENT])
        or other_arguments(both, ours, theirs)
        or _other_specs(both, ours, theirs, operands)
        or _other_source(both, ours, theirs)
    )


def _other_specs(both: Comparison, ours: int, theirs: int, operands: list[Operand]) -> Parting | None:
    a, b = both.flows
    op = op_of(a, ours)
    results = zip(a.results(ours), b.results(theirs), strict=False)
    tensors = [(operand.name, operand.ours, operand.theirs) for operand in operands]
    for name, first, second in [*tensors, *(("the result", *pair) for pair in results)]:
        in_a, in_b = a.spec(first), b.spec(second)
        if in_a.dtype != in_b.dtype and not both.tolerance:
            reason = f"another dtype: {name} of {op} is {in_a.dtype} in A and {in_b.dtype} in B"
            return Parting(ours, theirs, "dtype", reason)
        if in_a.shape != in_b.shape and a.site(ours).name not in ENTRIES:
            reason = f"another shape: {name} of {op} is {list(in_a.shape)} in A and {list(in_b.shape)} in B"
            return Parting(ours, theirs, "shape", reason)
    return None


def _other_source(both: Comparison, ours: int, theirs: int) -> Parting | None:
    """For the nodes whose results do not follow from their operands."""
    a, b = both.flows
    site, first, second = a.site(ours), int(a.first_result[ours]), int(b.first_result[theirs])
    if is_draw(site) or a.arguments(ours).get("dropout_p"):
        return explain_draw(both, ours, theirs)
    if site.name not in ENTRIES:
        return None
    told = f"{summary_of(a, first)} in A and {summary_of(b, second)} in B"
    if a.is_state[first] and a.step[ours] > 0:
        reason = f"other weights: {a.name_of(first)} is {told}, from a checkpoint or from steps that were not recorded"
        return Parting(ours, theirs, "weights", reason)
    if a.size[first] > 1 and a.digest[first] and a.digest[first] in b.digest and b.digest[second] in a.digest:
        reason = f"other data: the same tensors enter at {line_at(a, ours)} in another order"
        return Parting(ours, theirs, "data", reason)
    return Parting(ours, theirs, "data", f"other data: the tensor that enters at {line_at(a, ours)} is {told}")


def _from_further_back(both: Comparison, start: int) -> Parting | None:
    """Summaries that agree do not prove values equal: look for the nearest thing upstream that is not the same."""
    pending, visited = [-start], {start}
    doubtful_draws = []
    while pending and len(visited) < _FURTHEST_LOOK:
        node = -heapq.heappop(pending)
        theirs = int(both.partner[node])
        doubtful = [operand for operand in paired_operands(both, node, theirs) if operand.match is not Match.SAME]
        if node != start and both.differs[node] and (parting := explain_pair(both, node)):
            return parting
        parting = other_arguments(both, node, theirs) or other_operands(both, node, theirs, doubtful)
        if parting and not (both.tolerance and parting.kind in ("dtype", "operand")):
            return parting
        if is_draw(both.a.site(node)) and both.match[node] != Match.SAME:
            doubtful_draws.append(node)
        for source in {_paired_source(both, operand.ours) for operand in doubtful} - visited - {-1}:
            visited.add(source)
            heapq.heappush(pending, -source)
    for node in doubtful_draws[:3]:  # A shuffle has no norm, and two dropout masks may well have the same.
        parting = explain_draw(both, node, int(both.partner[node]))
        if parting.kind == "random-stream":
            return parting
        if both.match[node] == Match.UNSEEN:
            return parting._replace(
                reason=f"the likeliest cause, as the traces lack these numbers, is {parting.reason}"
            )
    return None


def _paired_source(both: Comparison, tensor: int) -> int:
    """The paired node that made one of A's tensors, looking through A's own casts and views."""
    node = int(both.a.producer[tensor])
    while node >= 0 and both.partner[node] < 0:
        source = both.a.producer[both.a.operands(node)[0]] if both.a.operand_count[node] == 1 else -1
        node = int(source) if source < node else -1
    return node


def _for_no_visible_reason(both: Comparison, ours: int) -> Parting:
    theirs = int(both.partner[ours])
    op, operands = op_of(both.a, ours), paired_operands(both, ours, theirs)
    proven = all(operand.match is Match.SAME for operand in operands)
    op_type = both.a.site(ours).op_type
    if is_collective(op_type) or op_type == "received":
        kind = "other-rank"
        reason = "a collective gets the same values from this rank in both runs, so the difference is another rank's"
    elif proven:
        kind, reason = _same_inputs(both, ours, theirs, operands)
    elif both.tolerance:
        kind, reason = "drift", f"no single op is to blame: small differences grow, and pass {both.tolerance} at {op}"
    else:
        kind = "unexplained"
        reason = (
            f"{op} gives another result, though its arguments and what the traces hold of its operands agree: "
            "the operands differ in a way that norms do not show, or the op is nondeterministic"
        )
    return Parting(ours, theirs, kind, reason)


def _same_inputs(both: Comparison, ours: int, theirs: int, operands: list[Operand]) -> tuple[str, str]:
    a, b = both.flows
    op, site, their_site = op_of(a, ours), a.site(ours), b.site(theirs)
    if site.op_type != their_site.op_type:
        return "op", f"another op: A runs {site.op_type} where B runs {their_site.op_type}, on the same inputs"
    for operand in operands:
        first, second = a.spec(operand.ours), b.spec(operand.theirs)
        if first.device != second.device:
            return "device", f"another device: {op} runs on {first.device} in A and on {second.device} in B"
        if first.strides != second.strides and first.size > 1:
            strides = f"strides {list(first.strides)} in A and {list(second.strides)} in B"
            return "layout", f"another memory layout: {operand.name} of {op} has the same values, with {strides}"
    if site.name == "window":
        return "operand", f"another operand: the runs take other parts of the same tensor at {line_at(a, ours)}"
    if any(map(has_long_list, a.arguments(ours).values())):
        return "data", f"other data: {op} gives another result, so the long Python list that it takes has other items"
    if site.graph_id and site.name in _OPAQUE:
        return "compiled", f"{op} gives other bits for the same inputs: the code in it differs, or is nondeterministic"
    return "nondeterminism", f"nondeterminism: the same op, {op}, on the same inputs and arguments gives other bits"
