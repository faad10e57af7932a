"""The runs reach a value by different ops: what kind of change is that?"""

from dataclasses import dataclass

import numpy as np

from eagerdbg.analysis.diff.comparison import Comparison
from eagerdbg.analysis.diff.draws import is_draw
from eagerdbg.analysis.diff.findings import Parting
from eagerdbg.analysis.diff.flow import Flow
from eagerdbg.analysis.diff.phrases import line_at, listing, op_at, op_of
from eagerdbg.analysis.explain.wording import line_of
from eagerdbg.log.layout import VIEW, WRITTEN, Owner
from eagerdbg.trace.columns import Column
from eagerdbg.trace.model import Site

_KEEPS_VALUES = {"cast", "copy", "identity", "reshape", "window", "empty", "broadcast"}
_FRESH_STATE = {"zeros", "zeros_like", "fill", "copy"}
_LONGEST_TOLD = 2000  # Nodes of a detour that are looked at one by one.


@dataclass(frozen=True)
class Detour:
    """The nodes, which only one run has, that lead to `tensors`. `end` is where it meets the other run again."""

    both: Comparison
    flow: Flow
    tensors: list[int]
    nodes: list[int]
    end: int

    @classmethod
    def behind(cls, both: Comparison, flow: Flow, tensors: list[int], end: int) -> "Detour":
        own = np.append(both.single(flow), False)[flow.producer]
        # A sign flip or a transpose has the norm of its operand, so norms alone do not close a detour.
        open_ = own & ~both.settled[flow] if both.evidence.exact else own & ~flow.blank
        nodes = both.ancestors(flow, [tensor for tensor in tensors if own[tensor]], open_)
        return cls(both, flow, tensors, nodes[-_LONGEST_TOLD:].tolist(), end)

    @property
    def working(self) -> list[int]:
        """Those that do more than pass values on."""
        return [node for node in self.nodes if self.flow.site(node).name not in _KEEPS_VALUES]

    @property
    def start(self) -> int:
        """The first node that computes on what both runs share, rather than on constants of its own."""
        flow, inside = self.flow, set(self.nodes)
        shared: set[int] = set()
        for node in self.nodes:
            for tensor in flow.operands(node):
                source = flow.producer[tensor]
                if source in shared or (source not in inside and flow.floating[tensor] and _has_values(flow, source)):
                    shared.add(node)
        working = self.working
        choices = [node for node in working if node in shared] or working or self.nodes
        computing = [node for node in choices if not flow.flags[flow.first_result[node]] & VIEW]
        return (computing or choices or [self.end])[0]

    def told(self) -> str:
        nodes = self.working or self.nodes
        nodes = [node for node in nodes if node >= self.start]
        if not nodes:
            return "nothing"
        lines = listing(line_at(self.flow, node) for node in nodes)
        return f"{listing(op_of(self.flow, node) for node in nodes)} ({lines})"

    def parting(self, node: int, other: "Detour", kind: str, reason: str, fix: str, theirs: int = -1) -> Parting:
        nodes = node, other.start if theirs < 0 else theirs
        return Parting(*(nodes if self.flow is self.both.a else nodes[::-1]), kind, reason, fix)


def _has_values(flow: Flow, node: int) -> bool:
    return flow.site(node).name not in ("fill", "zeros", "ones", "empty")


def explain_detours(a: Detour, b: Detour) -> Parting:
    for recognise in (_other_data, _lost_state, _stale_gradient, _cut_gradient, _dropout, _extra_write, _other_dtype):
        if parting := recognise(a, b) or recognise(b, a):
            return parting
    return _other_ops(a, b)


def _other_data(one: Detour, other: Detour) -> Parting | None:
    flow = one.flow
    if not one.working or any(flow.site(node).name != "enter" for node in one.working):
        return None
    node = one.working[0]
    if flow.site(node).phase == "optimizer":
        return None
    reason = (
        f"other data: {flow.label} brings in a tensor at {line_at(flow, node)} that {other.flow.label} does not have"
    )
    return one.parting(node, other, "data", reason, "feed both runs the same data")


def _lost_state(one: Detour, other: Detour) -> Parting | None:
    """An optimizer sets up its state in a step in which the other's has it already."""
    flow, both = one.flow, one.both
    if flow.site(one.end).phase != "optimizer" and not any(flow.site(node).phase == "optimizer" for node in one.nodes):
        return None
    last = next((node for node in reversed(one.nodes) if flow.site(node).phase == "optimizer"), one.end)
    step = both.side(flow).step[last]
    fresh = _state_made(both, flow, step)
    updates = both.side(other.flow).step[other.flow.in_phase("optimizer")]
    if (
        not len(fresh)
        or len(_state_made(both, other.flow, step))
        or step not in updates
        or not _carries_state(other, step)
    ):
        return None
    reason = (
        f"missing optimizer state: in step {flow.step[last]} the optimizer of {flow.label} starts its state afresh, "
        f"while that of {other.flow.label} carries on with what earlier steps left (momentum, running averages)"
    )
    fix = "keep the optimizer, or save optimizer.state_dict() with the weights and load it"
    return one.parting(int(fresh[0]), other, "optimizer-state", reason, fix)


def _state_made(both: Comparison, flow: Flow, step: int) -> Column:
    made = flow.by_site(lambda site: site.phase == "optimizer" and site.name in _FRESH_STATE)
    return np.flatnonzero(made & both.single(flow) & (both.side(flow).step == step))


def _carries_state(detour: Detour, step: int) -> bool:
    """Whether the optimizer, in this step, writes in place to something older than the step that is no parameter."""
    flow, steps = detour.flow, detour.both.side(detour.flow).step
    updates = np.flatnonzero(flow.in_phase("optimizer") & (steps == step) & (flow.operand_count > 0))
    operands, results = flow.operand_list[flow.first_operand[updates]], flow.first_result[updates]
    sources = flow.producer[operands]
    older = (steps[sources] < step) | ~flow.in_phase("optimizer", "backward")[sources]
    return bool((older & (flow.flags[results] & WRITTEN > 0) & ~flow.is_state[results]).any())


def _stale_gradient(one: Detour, other: Detour) -> Parting | None:
    flow = one.flow

    def accumulates(detour: Detour) -> list[int]:
        sites = ((node, detour.flow.site(node)) for node in detour.nodes)
        return [node for node, site in sites if "AccumulateGrad" in site.derivative and site.name == "add"]

    for node in accumulates(one)[:1]:
        old = flow.operands(node)[0]
        source = flow.producer[old]
        if flow.site(source).name in ("zero", "fill") or len(other.working) > len(accumulates(other)):
            return None
        stale = flow.step[source] < flow.step[node]
        left = (
            f"step {flow.step[source]}"
            if stale
            else f"an earlier backward pass ({line_of(flow.site(source).own_stack)})"
        )
        reason = (
            f"gradients were not zeroed: {flow.label} adds to the {flow.name_of(old) or 'gradient'} left by {left}, "
            f"and {other.flow.label} does not"
        )
        return one.parting(node, other, "stale-gradient", reason, "call zero_grad() before this backward pass")
    return None


def _cut_gradient(one: Detour, other: Detour) -> Parting | None:
    """One run differentiates an op that both ran, and the other does not."""
    flow, both, theirs = one.flow, one.both, other.flow
    backward = [node for node in one.working if flow.site(node).phase == "backward"]
    if not backward or any(flow.site(node).phase not in ("backward", "optimizer") for node in one.working):
        return None
    forward = _forward_nodes(flow, np.array(backward))
    partners = both.side(flow).partner[forward[forward >= 0]]
    differentiated = _forward_nodes(theirs, np.flatnonzero(theirs.in_phase("backward")))
    skipped = np.isin(forward, forward[forward >= 0][(partners >= 0) & ~np.isin(partners, differentiated)])
    if not skipped.any():
        return None
    node = backward[int(np.argmax(skipped))]
    twin = int(both.side(flow).partner[forward[int(np.argmax(skipped))]])
    cut = _detach_near(both, theirs, twin)
    how = f"which detaches at {line_at(theirs, cut)}" if cut >= 0 else "where it is detached, frozen or under no_grad"
    reason = (
        f"a gradient is cut: {flow.label} runs {op_at(flow, node)}, and no gradient gets there in {theirs.label}, {how}"
    )
    return one.parting(
        node, other, "cut-gradient", reason, "detach or freeze the same tensors in both", twin if cut < 0 else cut
    )


def _forward_nodes(flow: Flow, nodes: Column) -> Column:
    index = np.where(flow.row[nodes] >= 0, flow.trace.ops["forward"][flow.row[nodes]], -1)
    return np.where(index >= 0, flow.index.searchsorted(index, side="right") - 1, -1)


def _detach_near(both: Comparison, flow: Flow, node: int) -> int:
    """A detach that only this run has, of the node's result or else soon after it; or -1."""
    written_out = flow.by_site(
        lambda site: (
            site.name == "identity"
            and site.phase == "forward"
            and site.stack.frames[-1:] != ()
            and any(word in site.stack.frames[-1].code for word in ("detach", ".data", "stop_gradient"))
            and site.stack.frames[-1].owner is not Owner.FRAMEWORK
        )
    )
    cuts = np.flatnonzero(written_out & both.single(flow) & (flow.step == flow.step[node]) & (flow.operand_count > 0))
    cuts = cuts[cuts > node]
    direct = cuts[flow.storage[flow.operand_list[flow.first_operand[cuts]]] == flow.storage[flow.first_result[node]]]
    return int([*direct, -1][0])


def _dropout(one: Detour, other: Detour) -> Parting | None:
    def drops(detour: Detour) -> list[int]:
        return [node for node in detour.nodes if _is_dropout(detour.flow.site(node))]

    if not drops(one) or drops(other):
        return None
    flow, node = one.flow, drops(one)[0]
    module = flow.site(node).stack.module
    reason = (
        f"train/eval mode: dropout is active in {flow.label} ({line_at(flow, node)}{f', {module}' if module else ''}) "
        f"and not in {other.flow.label}, where the module is in eval mode or has no dropout"
    )
    return one.parting(node, other, "mode", reason, "call model.eval() and model.train() at the same points in both")


def _is_dropout(site: Site) -> bool:
    names = [site.name, *(frame.function for frame in site.stack.frames[-1:])]
    return is_draw(site) and any("dropout" in name for name in names)


def _extra_write(one: Detour, other: Detour) -> Parting | None:
    """Only one run changes a parameter or a buffer."""
    flow = one.flow
    writes = [
        (node, tensor)
        for node in one.nodes
        for tensor in flow.results(node)
        if flow.is_state[tensor] and flow.flags[tensor] & WRITTEN
    ]
    if not writes or other.working:
        return None
    node, tensor = writes[0]
    site, name = flow.site(node), flow.name_of(tensor)
    if site.phase == "optimizer" and one.start < node and flow.site(one.start).phase != "optimizer":
        return None
    reason = f"another update: {flow.label} changes {name} with {op_at(flow, node)} in step {flow.step[node]}"
    reason += f", and {other.flow.label} does not"
    if any("batchnorm" in frame.file for frame in site.stack.frames):
        reason = f"train/eval mode: {flow.label} runs an extra pass in training mode, which updates {name}"
        return one.parting(node, other, "mode", reason, "call model.eval() before the extra pass")
    if site.phase == "optimizer":
        reason += f" (`{site.own_stack.frames[-1].code}`)" if site.own_stack.frames else ""
        return one.parting(node, other, "update", reason, "give both optimizers the same parameters and options")
    return one.parting(node, other, "update", reason, "")


def _other_dtype(one: Detour, other: Detour) -> Parting | None:
    flow = one.flow
    casts = [node for node in one.nodes if flow.operand_count[node] and flow.site(node).name in ("cast", "copy")]
    if one.working or other.working:
        return None
    for node in casts:
        before, after = flow.spec(flow.operands(node)[0]).dtype, flow.spec(flow.first_result[node]).dtype
        if before != after:
            reason = f"another dtype: {flow.label} casts {before} to {after} at {line_at(flow, node)}"
            reason += f", and {other.flow.label} does not"
            fix = "use one dtype and one autocast setting in both, or look past the rounding with --rtol"
            return one.parting(node, other, "dtype", reason, fix)
    return None


def _other_ops(a: Detour, b: Detour) -> Parting:
    if bool(a.working or (a.nodes and not b.working)) == bool(b.working or (b.nodes and not a.working)):
        reason = f"another op: A runs {a.told()} where B runs {b.told()}"
    else:
        one, other = (a, b) if a.working or not b.nodes else (b, a)
        reason = f"another op: {one.flow.label} runs {one.told()}, and {other.flow.label} does not"
    for detour in (a, b):
        site = detour.flow.site(detour.start)
        if detour.nodes and site.phase == "optimizer" and site.own_stack.frames:
            reason += f"; in {detour.flow.label} the optimizer runs `{site.own_stack.frames[-1].code}`"
    return Parting(a.start, b.start, "op", reason)
