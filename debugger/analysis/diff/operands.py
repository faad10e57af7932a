"""Two paired nodes were given other tensors."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from eagerdbg.analysis.diff.comparison import Comparison
from eagerdbg.analysis.diff.detours import Detour
from eagerdbg.analysis.diff.evidence import Match
from eagerdbg.analysis.diff.findings import Parting
from eagerdbg.analysis.diff.flow import KEEPS_VALUES, Flow
from eagerdbg.analysis.diff.mistakes import explain_detours, untrained_parameter
from eagerdbg.analysis.diff.phrases import op_at, op_in_step, op_of, tensor_phrase
from eagerdbg.analysis.diff.resumes import not_restored
from eagerdbg.log.layout import WRITTEN
from eagerdbg.trace.columns import Column

_POSITION = re.compile(r"(?<=\[)\d+")
_COMBINES = {"add", "concat", "stack"}
_ORDER_FIX = "list them in one fixed order: sort the set, or the keys of the dict, that they come from"


class Operand(NamedTuple):
    name: str
    ours: int
    theirs: int
    match: Match


def paired_operands(both: Comparison, ours: int, theirs: int) -> list[Operand]:
    """By parameter name where both nodes have it, as an optional operand shifts those after it."""
    a, b = both.flows
    first, second = _named_operands(a, ours), _named_operands(b, theirs)
    if a.site(ours).op_type != b.site(theirs).op_type:
        second = dict(zip(first, second.values(), strict=False))
    elif both.on_lists[ours] and both.partner[ours] == theirs:
        second = _in_our_lanes(both, ours, second)
    names = [name for name in first if name in second]
    tensors = np.array([first[name] for name in names], int), np.array([second[name] for name in names], int)
    matches = both.evidence.match(*tensors)
    return [Operand(name, first[name], second[name], Match(match)) for name, match in zip(names, matches, strict=True)]


def _in_our_lanes(both: Comparison, node: int, operands: dict[str, int]) -> dict[str, int]:
    """B's operands of an op over lists, each under the position that its parameter has in A."""
    theirs = both.results_of(np.array([node]))[1]
    ours = {str(slot): position for position, slot in enumerate(theirs - both.b.first_result[both.partner[node]])}
    return {_POSITION.sub(lambda at: str(ours.get(at[0], at[0])), name): tensor for name, tensor in operands.items()}


def _named_operands(flow: Flow, node: int) -> dict[str, int]:
    names = {number: name for key, value in flow.arguments(node).items() for name, number in _slots(key, value)}
    return {names.get(number, f"operand {number}"): tensor for number, tensor in enumerate(flow.operands(node))}


def _slots(name: str, value: Any) -> Iterator[tuple[str, int]]:
    if isinstance(value, dict) and isinstance(value.get("operand"), int):
        yield "the input" if name in ("self", "input") else f"`{name}`", value["operand"]
    elif isinstance(value, list):
        for position, item in enumerate(value):
            yield from _slots(f"{name}[{position}]", item)


def _is_rerouted(both: Comparison, operand: Operand) -> bool:
    """Whether the two tensors are anything but the same result of two paired nodes."""
    ours, theirs = both.a.producer[operand.ours], both.b.producer[operand.theirs]
    if ours < 0 or theirs < 0:
        return False
    if both.partner[ours] != theirs or both.lookalikes[both.a][ours]:
        return True
    first, second, _ = both.results_of(np.array([ours]))
    return not ((first == operand.ours) & (second == operand.theirs)).any()


def other_operands(both: Comparison, ours: int, theirs: int, operands: list[Operand]) -> Parting | None:
    operands = [operand for operand in operands if _is_rerouted(both, operand)]
    if not operands:
        return None
    a, b = both.flows
    detours = (
        Detour.behind(both, a, [operand.ours for operand in operands], ours),
        Detour.behind(both, b, [operand.theirs for operand in operands], theirs),
    )
    name, first, second, match = operands[0]
    parting = (
        _tied(both, ours, theirs, operands[0])
        or (_resumed(detours, first, second) if match is Match.DIFFERENT else None)
        or _transposed(*detours)
        or _transposed(*detours[::-1])
        or explain_detours(*detours)
        or untrained_parameter(*detours)
        or untrained_parameter(*detours[::-1])
        or _overwritten(both, a, ours, first, second)
        or _overwritten(both, b, theirs, second, first)
    )
    if parting or (match is not Match.DIFFERENT and any(detour.nodes for detour in detours)):
        return parting
    if _reordered(both, ours, theirs, operands[0]):
        reason = f"another order: {op_at(a, ours)} takes the same tensors in both runs, in another order"
        return Parting(ours, theirs, "order", reason, _ORDER_FIX)
    first, second = _original(both, a, first), _original(both, b, second)
    in_a, in_b = tensor_phrase(a, first), tensor_phrase(b, second)
    if in_a == in_b and a.is_state[first]:
        sources = f"from {op_in_step(a, a.producer[first])} in A, and from {op_in_step(b, b.producer[second])} in B"
        return Parting(ours, theirs, "weights", f"other weights: {in_a} has its values {sources}")
    if in_a == in_b:
        in_a, in_b = f"{in_a}, #{a.index[a.producer[first]]},", f"another of them, #{b.index[b.producer[second]]},"
    reason = f"another operand: for {name}, {op_of(a, ours)} gets {in_a} in A and {in_b} in B"
    return Parting(ours, theirs, "operand", reason)


def _tied(both: Comparison, ours: int, theirs: int, operand: Operand) -> Parting | None:
    for flow, tensor in ((both.a, operand.ours), (both.b, operand.theirs)):
        names, other = flow.ties.get(int(flow.storage[tensor])), both.other(flow)
        if names and names not in other.ties.values():
            reason = f"tied weights: {' and '.join(names)} are one tensor in {flow.label}, and not in {other.label}"
            return Parting(ours, theirs, "tied", reason)
    return None


def _resumed(detours: tuple[Detour, Detour], ours: int, theirs: int) -> Parting | None:
    return not_restored(*detours, ours, theirs) or not_restored(*detours[::-1], theirs, ours)


def _transposed(one: Detour, other: Detour) -> Parting | None:
    """Frameworks store a layer's weight either way round, and a square one fits both."""
    flow = one.flow
    if other.working or [one.sites[node].name for node in one.working] != ["transpose"]:
        return None
    weight = flow.first_result[one.working[0]]
    if not flow.is_state[weight]:
        return None
    name = flow.name_of(weight)
    reason = f"other weights: {flow.label} transposes {name} before use, and {other.flow.label} takes it as stored"
    return one.parting(one.working[0], other.end, "weights", reason, f"transpose {name} when copying it between them")


def _reordered(both: Comparison, ours: int, theirs: int, operand: Operand) -> bool:
    """Whether each run's line takes the other's operand too: in another place, or at another turn of a loop."""

    def takes(flow: Flow, node: int, wanted: Column) -> bool:
        calls = np.flatnonzero((flow.site_number == flow.site_number[node]) & (flow.step == flow.step[node]))
        return bool(wanted) and wanted in both.content(flow)[flow.all_operands(calls)]

    a, b = both.flows
    in_a, in_b = both.content(a)[operand.ours], both.content(b)[operand.theirs]
    return a.site(ours).name in _COMBINES and takes(a, ours, in_b) and takes(b, theirs, in_a)


def _original(both: Comparison, flow: Flow, tensor: int) -> int:
    """The tensor of which this one is a copy, if it is one."""
    content = both.content(flow)
    if flow.site(flow.producer[tensor]).name not in KEEPS_VALUES or not content[tensor] or flow.size[tensor] < 2:
        return tensor
    return int(np.argmax(content[:] == content[tensor]))


def _overwritten(both: Comparison, flow: Flow, reader: int, tensor: int, original: int) -> Parting | None:
    """Both runs have an op, but only in this one does it write over a tensor that is needed again."""
    other, source = both.other(flow), int(flow.producer[tensor])
    for write in flow.operands(source) if flow.site(source).name == "window" else [tensor]:
        writer = int(flow.producer[write])
        twin = both.side(flow).partner[writer]
        if twin < other.producer[original] or not flow.flags[write] & WRITTEN or flow.site(writer).phase == "optimizer":
            continue
        lost = [operand for operand in flow.operands(writer) if flow.storage[operand] == flow.storage[write]]
        kept = both.content(other)[np.flatnonzero(other.storage == other.storage[original])]
        spared = other.storage[other.first_result[twin]] != other.storage[original]
        if spared and np.isin(both.content(flow)[lost], kept).any():
            reason = (
                f"an in-place op: {flow.label} overwrites a tensor with {op_at(flow, writer)}, "
                f"and {op_at(flow, reader)} later reads it, where {other.label} reads the original"
            )
            return Parting(*both.in_order(flow, writer, both.counterpart(flow, reader)), "in-place", reason)
    return None
