"""Why two paired nodes have different results."""

import heapq
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from eagerdbg.analysis.diff.comparison import Comparison
from eagerdbg.analysis.diff.detours import Detour, explain_detours
from eagerdbg.analysis.diff.draws import explain_draw, is_draw
from eagerdbg.analysis.diff.evidence import Match
from eagerdbg.analysis.diff.findings import Parting
from eagerdbg.analysis.diff.flow import Flow
from eagerdbg.analysis.diff.keys import is_among
from eagerdbg.analysis.diff.phrases import line_at, op_at, op_of, summary_of, tensor_phrase
from eagerdbg.log.layout import WRITTEN, Owner

_PLACEMENT = {"device", "layout", "pin_memory", "non_blocking", "memory_format", "generator"}
_MODE_FLAGS = {"training", "train", "is_training"}
_PICKS = {"slice", "gather", "split"}
_FURTHEST_LOOK = 5000  # Paired nodes searched for a difference that the summaries do not show.


class Operand(NamedTuple):
    name: str
    ours: int
    theirs: int
    match: Match


def explain_pair(both: Comparison, ours: int) -> Parting | None:
    """None if the op and its arguments are the same, and its operands are not known to differ."""
    theirs = int(both.partner[ours])
    operands = paired_operands(both, ours)
    unequal = [operand for operand in operands if operand.match is Match.DIFFERENT]
    return (
        _other_mode(both, ours, theirs)
        or _other_operands(both, ours, theirs, unequal)
        or _other_arguments(both, ours, theirs)
        or _other_specs(both, ours, theirs, operands)
        or _other_source(both, ours, theirs)
    )


def explain_from_further_back(both: Comparison, start: int) -> Parting | None:
    """Summaries that agree do not prove values equal: look for the nearest thing upstream that is not the same."""
    a, b = both.flows
    pending, visited = [-start], {start}
    unseen_draw = None
    while pending and len(visited) < _FURTHEST_LOOK:
        node = -heapq.heappop(pending)
        theirs = int(both.partner[node])
        doubtful = [operand for operand in paired_operands(both, node) if operand.match is not Match.SAME]
        rerouted = [operand for operand in doubtful if _is_rerouted(both, operand)]
        if node != start and both.differs[node] and (parting := explain_pair(both, node)):
            return parting
        if parting := _other_arguments(both, node, theirs) or _other_operands(both, node, theirs, rerouted):
            if not both.tolerance or parting.kind not in ("dtype", "operand"):
                return parting
        if both.match[node] == Match.UNSEEN and is_draw(a.site(node)) and unseen_draw is None:
            unseen_draw = node
        for operand in doubtful:
            source = _paired_source(both, operand.ours)
            if source >= 0 and source not in visited:
                visited.add(source)
                heapq.heappush(pending, -source)
    return None if unseen_draw is None else explain_draw(both, unseen_draw, int(both.partner[unseen_draw]))


def _is_rerouted(both: Comparison, operand: Operand) -> bool:
    source = both.a.producer[operand.ours]
    return bool(source >= 0 and both.partner[source] != both.b.producer[operand.theirs]) or both.partner[source] < 0


def _paired_source(both: Comparison, tensor: int) -> int:
    """The paired node that made one of A's tensors, looking through A's own casts and views."""
    node = int(both.a.producer[tensor])
    while node >= 0 and both.partner[node] < 0:
        source = both.a.producer[both.a.operands(node)[0]] if both.a.operand_count[node] == 1 else -1
        node = int(source) if source < node else -1
    return node


def explain_alike(both: Comparison, ours: int) -> Parting:
    """Nothing that the traces hold sets the two nodes apart, but for their results."""
    a, b = both.flows
    theirs, site = int(both.partner[ours]), a.site(ours)
    op, operands = op_of(a, ours), paired_operands(both, ours)
    if site.op_type.startswith(("c10d", "_c10d")):
        reason = f"{op} gets the same values from this rank in both runs, so the difference comes from another rank"
        return Parting(ours, theirs, "other-rank", reason, "compare the other ranks with --rank")
    if both.tolerance and any(operand.match is not Match.SAME for operand in operands):
        reason = f"no single op is to blame: small differences grow, and pass {both.tolerance} at {op}"
        return Parting(ours, theirs, "drift", reason, "compare without a tolerance to see where they begin")
    if any(operand.match is not Match.SAME for operand in operands):
        reason = (
            f"{op} gives another result, though its arguments and what the traces hold of its operands agree: "
            "the operands differ in a way that norms do not show, or the op is nondeterministic"
        )
        return Parting(ours, theirs, "unexplained", reason, "record both runs with --mode full-health")
    for operand in operands:
        first, second = a.spec(operand.ours), b.spec(operand.theirs)
        if first.device != second.device:
            reason = f"another device: {op} runs on {first.device} in A and on {second.device} in B"
            return Parting(ours, theirs, "device", reason, "look past the rounding with --rtol")
        if first.strides != second.strides and first.size > 1:
            reason = (
                f"another memory layout: {operand.name} of {op} holds the same values with strides "
                f"{list(first.strides)} in A and {list(second.strides)} in B, so it rounds differently"
            )
            return Parting(ours, theirs, "layout", reason, "look past the rounding with --rtol")
    if site.op_type != b.site(theirs).op_type:
        reason = f"another op: A runs {site.op_type} where B runs {b.site(theirs).op_type}, on the same inputs"
        return Parting(ours, theirs, "op", reason)
    if (site.graph_id and site.graph_id == b.site(theirs).graph_id) or site.name == "compiled":
        reason = f"{op} gives other bits for the same inputs: the code inside it differs, or is nondeterministic"
        return Parting(ours, theirs, "nondeterminism", reason, "record both runs with --eager")
    reason = f"nondeterminism: the same op, {op}, on the same inputs and arguments gives other bits"
    fix = "turn on deterministic algorithms (torch.use_deterministic_algorithms), or look past it with --rtol"
    return Parting(ours, theirs, "nondeterminism", reason, fix)


def paired_operands(both: Comparison, ours: int) -> list[Operand]:
    """By parameter name where both nodes have it, as an optional operand shifts those after it."""
    a, b = both.flows
    theirs = int(both.partner[ours])
    first, second = _named_operands(a, ours), _named_operands(b, theirs)
    if a.site(ours).op_type != b.site(theirs).op_type:
        second = dict(zip(first, second.values(), strict=False))
    names = [name for name in first if name in second]
    tensors = np.array([first[name] for name in names], int), np.array([second[name] for name in names], int)
    matches = both.evidence.match(*tensors)
    return [Operand(name, first[name], second[name], Match(match)) for name, match in zip(names, matches, strict=True)]


def _named_operands(flow: Flow, node: int) -> dict[str, int]:
    tensors = flow.operands(node)
    names = {number: name for key, value in flow.arguments(node).items() for name, number in _slots(key, value)}
    return {names.get(number, f"operand {number}"): tensor for number, tensor in enumerate(tensors)}


def _slots(name: str, value: Any) -> Iterator[tuple[str, int]]:
    if isinstance(value, dict) and isinstance(value.get("operand"), int):
        yield "the input" if name in ("self", "input") else name, value["operand"]
    elif isinstance(value, list):
        for position, item in enumerate(value):
            yield from _slots(f"{name}[{position}]", item)


def _changed_arguments(both: Comparison, ours: int, theirs: int) -> dict[str, tuple[str, str]]:
    arguments = both.a.arguments(ours), both.b.arguments(theirs)
    names = {**arguments[0], **arguments[1]}.keys() - _PLACEMENT - ({"dtype"} if both.tolerance else set())
    if both.a.site(ours).op_type.replace("_.", ".") != both.b.site(theirs).op_type.replace("_.", "."):
        names &= arguments[0].keys() & arguments[1].keys()
    shown = {
        name: tuple(_show(each[name]) if name in each else "the default" for each in arguments)
        for name in {**arguments[0], **arguments[1]}
        if name in names and arguments[0].get(name) != arguments[1].get(name)
    }
    return {name: (first, second) for name, (first, second) in shown.items() if first != second}


def _show(value: Any) -> str:
    if isinstance(value, dict):
        return "a tensor"
    if isinstance(value, list):
        if len(value) > 2 and all(isinstance(item, dict) for item in value):
            return f"{len(value)} tensors"
        return f"[{', '.join(map(_show, value))}]"
    return repr(value)


def _other_mode(both: Comparison, ours: int, theirs: int) -> Parting | None:
    changed = _changed_arguments(both, ours, theirs)
    for flag in _MODE_FLAGS & changed.keys():
        training, evaluating = ("A", "B") if changed[flag][0] == "True" else ("B", "A")
        reason = f"train/eval mode: {op_of(both.a, ours)} runs in training mode in {training} and in eval mode in {evaluating}"
        return Parting(ours, theirs, "mode", reason, "call model.eval() and model.train() at the same points in both")
    return None


def _other_arguments(both: Comparison, ours: int, theirs: int) -> Parting | None:
    changed = _changed_arguments(both, ours, theirs)
    site = both.a.site(ours)
    if not changed or (site.name in ("reshape", "broadcast", "empty") and not both.differs[ours]):
        return None
    told = "; ".join(
        f"{name} is {_brief(first)} in A and {_brief(second)} in B" for name, (first, second) in [*changed.items()][:4]
    )
    op = op_of(both.a, ours)
    if changed.keys() == {"dtype"}:
        return Parting(ours, theirs, "dtype", f"another dtype: in {op}, {told}", "look past the rounding with --rtol")
    if site.name in _PICKS and not site.stack.module and site.phase in ("data", "forward"):
        reason = f"other data: the runs pick other elements, or another order; in {op}, {told}"
        return Parting(ours, theirs, "data", reason, "feed both runs the same batches in the same order")
    inner = site.own_stack.frames[-1] if site.own_stack.frames else None
    if site.phase == "optimizer" and inner is not None and inner.owner is not Owner.USER:
        reason = f"another argument in the optimizer: in {op}, {told} (`{inner.code}`)"
        return Parting(ours, theirs, "argument", reason, "use the same hyper-parameters and schedule in both")
    return Parting(ours, theirs, "argument", f"another argument: in {op}, {told}")


def _brief(text: str) -> str:
    return text if len(text) <= 80 else f"{text[:77]}..."


def _other_operands(both: Comparison, ours: int, theirs: int, operands: list[Operand]) -> Parting | None:
    if not operands:
        return None
    a, b = both.flows
    detours = (
        Detour.behind(both, a, [operand.ours for operand in operands], ours),
        Detour.behind(both, b, [operand.theirs for operand in operands], theirs),
    )
    name, first, second, _ = operands[0]
    if detours[0].nodes or detours[1].nodes:
        return explain_detours(*detours)
    if not any(_is_rerouted(both, operand) for operand in operands):
        return None
    for flow, tensor, other in ((a, first, second), (b, second, first)):
        writer, twin = int(flow.producer[tensor]), both.side(flow).partner[flow.producer[tensor]]
        theirs_flow = both.other(flow)
        in_place = (
            flow.flags[tensor] & WRITTEN
            and twin >= 0
            and not theirs_flow.flags[theirs_flow.first_result[twin]] & WRITTEN
        )
        if in_place and other in theirs_flow.operands(twin):
            reason = (
                f"an in-place op: {flow.label} overwrites a tensor with {op_at(flow, writer)}, "
                f"and {op_at(a, ours)} later reads it, where {theirs_flow.label} reads the original"
            )
            nodes = (writer, theirs) if flow is a else (ours, writer)
            return Parting(*nodes, "in-place", reason, "use the op's out-of-place form, or clone the tensor first")
    told = tensor_phrase(a, first), tensor_phrase(b, second)
    if told[0] == told[1] and a.is_state[first]:
        reason = f"other weights: {told[0]} holds other values ({summary_of(a, first)} against {summary_of(b, second)})"
        return Parting(ours, theirs, "weights", reason, "load or initialise the same weights in both")
    reason = f"another operand: for {name}, {op_of(a, ours)} gets {told[0]} in A and {told[1]} in B"
    return Parting(ours, theirs, "operand", reason)


def _other_specs(both: Comparison, ours: int, theirs: int, operands: list[Operand]) -> Parting | None:
    a, b = both.flows
    op = op_of(a, ours)
    results = zip(a.results(ours), b.results(theirs), strict=False)
    tensors = [(operand.name, operand.ours, operand.theirs) for operand in operands]
    for name, first, second in [*tensors, *(("the result", *pair) for pair in results)]:
        specs = a.spec(first), b.spec(second)
        if specs[0].dtype != specs[1].dtype and not both.tolerance:
            reason = f"another dtype: {name} of {op} is {specs[0].dtype} in A and {specs[1].dtype} in B"
            return Parting(
                ours, theirs, "dtype", reason, "use one dtype in both, or look past the rounding with --rtol"
            )
        if specs[0].shape != specs[1].shape and a.site(ours).name != "enter":
            reason = f"another shape: {name} of {op} is {list(specs[0].shape)} in A and {list(specs[1].shape)} in B"
            return Parting(ours, theirs, "shape", reason)
    return None


def _other_source(both: Comparison, ours: int, theirs: int) -> Parting | None:
    """For the nodes whose results do not follow from their operands."""
    a, b = both.flows
    site, first, second = a.site(ours), int(a.first_result[ours]), int(b.first_result[theirs])
    if is_draw(site) or a.arguments(ours).get("dropout_p"):
        return explain_draw(both, ours, theirs)
    if site.name != "enter":
        return None
    told = f"{summary_of(a, first)} in A and {summary_of(b, second)} in B"
    if _is_reordered(both, first, second):
        reason = f"other data: the same tensors enter at {line_at(a, ours)} in another order"
        return Parting(ours, theirs, "data", reason, "seed or sort whatever orders the data, in every worker")
    reason = f"other data: the tensor that enters at {line_at(a, ours)} is {told}"
    return Parting(
        ours, theirs, "data", reason, "feed both runs the same data: seed NumPy, `random` and the workers too"
    )


def _is_reordered(both: Comparison, first: int, second: int) -> bool:
    a, b = both.flows
    digests = a.digest[[first]], b.digest[[second]]
    return bool(
        a.size[first] > 1 and digests[0][0] and is_among(digests[0], b.digest)[0] and is_among(digests[1], a.digest)[0]
    )
