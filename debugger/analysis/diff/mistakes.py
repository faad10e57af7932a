"""The runs reach a value by different ops: the usual mistakes that look like that.

Each rule is tried both ways round. It asks whether `one` run makes the mistake and the `other` does not.
"""

import numpy as np

from eagerdbg.analysis.diff.comparison import Comparison
from eagerdbg.analysis.diff.detours import Detour
from eagerdbg.analysis.diff.draws import is_draw
from eagerdbg.analysis.diff.findings import Parting
from eagerdbg.analysis.diff.flow import Flow, is_over_lists
from eagerdbg.analysis.diff.keys import first_true, take_or
from eagerdbg.analysis.diff.phrases import line_at, op_at, op_in_step, optimizer_code, other_ops
from eagerdbg.analysis.wording import line_of, listing
from eagerdbg.log.layout import VIEW, WRITTEN, Owner, Role
from eagerdbg.trace.columns import Column
from eagerdbg.trace.model import Site

_FRESH_STATE = {"zeros", "zeros_like", "fill", "copy"}
_ZEROING = {"zero", "fill"}
_UNTRAINED_FIX = (
    "call step() on an optimizer that holds this parameter: build it after loading or replacing layers, "
    "and keep layers in a ModuleList, not in a list"
)


def explain_detours(a: Detour, b: Detour) -> Parting | None:
    """None if they only hand values on."""
    for rule in _RULES:
        if parting := rule(a, b) or rule(b, a):
            return parting
    busy = [detour for detour in (a, b) if detour.working]
    if not busy:
        return None
    told = {one.flow: one.told() + optimizer_code(one.flow.site(one.start)) for one in busy}
    return Parting(a.start, b.start, "op", other_ops(told))


def _other_data(one: Detour, other: Detour) -> Parting | None:
    sites = [one.sites[node] for node in one.working]
    if not sites or any(site.name != "enter" or site.phase == "optimizer" for site in sites):
        return None
    flow, node = one.flow, one.working[0]
    reason = f"other data: {flow.label} brings in a tensor at {line_at(flow, node)} that {other.flow.label} lacks"
    return one.parting(node, other.start, "data", reason)


def _from_worker(one: Detour, other: Detour) -> Parting | None:
    """One run loads its batch with random draws of its own, and the other's arrives ready made."""
    draws = [node for node, site in one.sites.items() if site.phase == "data" and is_draw(site)]
    arrivals = [node for node, site in other.sites.items() if site.phase == "data" and site.name == "set"]
    if not draws or not arrivals or other.working:
        return None
    reason = (
        f"other data: {one.flow.label} draws for its batch in the main process, with {op_at(one.flow, draws[0])}, "
        f"and {other.flow.label} gets the batch from a loader's worker, which has a seed of its own"
    )
    fix = "use the same num_workers in both runs, or seed a generator for each sample from its index and the epoch"
    return one.parting(draws[0], arrivals[0], "data", reason, fix)


def _lost_state(one: Detour, other: Detour) -> Parting | None:
    """An optimizer sets up its state in a step in which the other's has it already."""
    flow, both = one.flow, one.both
    updates = [node for node in [*one.nodes, one.end] if flow.site(node).phase == "optimizer"]
    if not updates:
        return None
    step = both.side(flow).step[updates[-1]]
    fresh = _state_made(both, flow, step)
    if not len(fresh) or len(_state_made(both, other.flow, step)) or not _carries_state(both, other.flow, step):
        return None
    reason = (
        f"missing optimizer state: in step {flow.step[fresh[0]]} the optimizer of {flow.label} starts afresh, "
        f"while that of {other.flow.label} carries on with what earlier steps left (momentum, running averages)"
    )
    return one.parting(int(fresh[0]), other.start, "optimizer-state", reason)


def _state_made(both: Comparison, flow: Flow, step: int) -> Column:
    made = flow.in_phase("optimizer") & flow.named(_FRESH_STATE)
    return np.flatnonzero(made & both.single(flow) & (both.side(flow).step == step))


def _carries_state(both: Comparison, flow: Flow, step: int) -> bool:
    """Whether the optimizer, in this step, writes in place to something older than the step that is no parameter."""
    steps = both.side(flow).step
    updates = np.flatnonzero(flow.in_phase("optimizer") & (steps == step) & (flow.operand_count > 0))
    sources, results = flow.producer[flow.first_operands(updates)], flow.first_result[updates]
    older = (steps[sources] < step) | ~flow.in_phase("optimizer", "backward")[sources]
    older &= ~flow.named(_FRESH_STATE - {"copy"})[sources]
    return bool((older & (flow.flags[results] & WRITTEN > 0) & ~flow.is_state[results]).any())


def _stale_gradient(one: Detour, other: Detour) -> Parting | None:
    """The other run either has no gradient to add to, or has zeroed it."""
    flow = one.flow
    if any(other.sites[node].name not in _ZEROING and not _accumulates(other.sites[node]) for node in other.working):
        return None
    nodes = [*one.nodes, one.end] if other.working else one.nodes
    adding = next((node for node in nodes if _accumulates(flow.site(node))), None)
    if adding is None or not flow.operand_count[adding]:
        return None
    old = flow.operands(adding)[0]
    source = flow.producer[old]
    if flow.site(source).name in _ZEROING:
        return None
    step = one.both.side(flow).step[adding]
    passes, other_passes = (len(one.both.marked_in(each, Role.LOSS, step)) for each in (flow, other.flow))
    if flow.step[source] == flow.step[adding] and passes > other_passes > 0:
        counts = f"{passes} backward passes in {flow.label} and {other_passes} in {other.flow.label}"
        reason = f"another accumulation: this update sums {counts}"
        return one.parting(adding, _update_in(other, step), "accumulation", reason)
    earlier_pass = f"an earlier backward pass at {line_of(flow.site(source).own_stack)}"
    left = f"step {flow.step[source]}" if flow.step[source] < flow.step[adding] else earlier_pass
    reason = (
        f"gradients were not zeroed: {flow.label} adds to the {flow.name_of(old) or 'gradient'} left by {left}, "
        f"and {other.flow.label} does not"
    )
    return one.parting(adding, other.start, "stale-gradient", reason)


def _update_in(detour: Detour, step: int) -> int:
    updates = detour.flow.in_phase("optimizer") & (detour.both.side(detour.flow).step == step)
    return int(np.argmax(updates)) if updates.any() else detour.start


def _accumulates(site: Site) -> bool:
    return "AccumulateGrad" in site.derivative and site.name == "add"


def _cut_gradient(one: Detour, other: Detour) -> Parting | None:
    """One run differentiates an op that both ran, and the other does not."""
    flow, both, theirs = one.flow, one.both, other.flow
    backward = np.array([node for node in one.working if one.sites[node].phase == "backward"], int)
    if any(one.sites[node].phase not in ("backward", "optimizer") for node in one.working):
        return None
    twins = take_or(both.side(flow).partner, _forward_nodes(flow, backward), -1)
    differentiated = _forward_nodes(theirs, np.flatnonzero(theirs.in_phase("backward")))
    at = first_true((twins >= 0) & ~np.isin(twins, differentiated))
    if at is None:
        return None
    node, twin = int(backward[at]), int(twins[at])
    cut = _first_detach(both, theirs, twin)
    how = f"which detaches at {line_at(theirs, cut)}" if cut else "where it is detached, frozen or under no_grad"
    reason = f"{flow.label} runs {op_at(flow, node)}, and no gradient gets there in {theirs.label}, {how}"
    return one.parting(node, cut or twin, "cut-gradient", f"a gradient is cut: {reason}")


def _forward_nodes(flow: Flow, nodes: Column) -> Column:
    index = np.where(flow.row[nodes] >= 0, flow.trace.ops["forward"][flow.row[nodes]], -1)
    return np.where(index >= 0, flow.nodes_at(index), -1)


def _first_detach(both: Comparison, flow: Flow, node: int) -> int | None:
    """Of the node's result, in this run only, and written out in the program's own code."""

    def written_out(site: Site) -> bool:
        frames = [frame for frame in site.stack.frames[-1:] if frame.owner is not Owner.FRAMEWORK]
        said = any(word in frame.code for frame in frames for word in ("detach", ".data", "stop_gradient"))
        return said and site.name == "identity" and site.phase == "forward"

    cuts = np.flatnonzero(flow.by_site(written_out) & both.single(flow))
    cuts = cuts[(cuts > node) & (flow.storage[flow.first_result[cuts]] == flow.storage[flow.first_result[node]])]
    return int(cuts[0]) if len(cuts) else None


def _dropout(one: Detour, other: Detour) -> Parting | None:
    drops = [node for node, site in one.sites.items() if _is_dropout(site)]
    if not drops or any(map(_is_dropout, other.sites.values())) or not _stands_alone(one, other, drops[0]):
        return None
    flow, node = one.flow, drops[0]
    where = ", ".join(filter(None, [line_at(flow, node), flow.site(node).stack.module]))
    reason = (
        f"train/eval mode: dropout is active in {flow.label} ({where}) "
        f"and not in {other.flow.label}, where the module is in eval mode or has no dropout"
    )
    return one.parting(node, other.start, "mode", reason)


def _stands_alone(one: Detour, other: Detour, node: int) -> bool:
    """Whether nothing else in the detour comes first, unless the other run has a fast path for eval mode."""
    return one.sites[one.start].stack.frames == one.sites[node].stack.frames or one.start > node or bool(other.working)


def _is_dropout(site: Site) -> bool:
    names = [site.name, *(frame.function for frame in site.stack.frames[-1:])]
    return is_draw(site) and any("dropout" in name or "attention" in name for name in names)


def _branch_on_mode(one: Detour, other: Detour) -> Parting | None:
    """Both programs have a module that tests its mode, and the runs part just after that test."""
    flow = one.flow
    if not one.working or not (test := _mode_test(flow, one.start)):
        return None
    files = {frame.file for site in other.flow.sites for frame in site.stack.frames}
    if not any(test in map(str.strip, other.flow.trace.catalog.source(file)) for file in files):
        return None
    if other.working and _mode_test(other.flow, other.start) != test:
        return None
    module = flow.site(one.start).stack.module
    reason = f"train/eval mode: the runs go different ways at `{test}` in {module}; {flow.label} runs {one.told()}"
    return one.parting(one.start, other.start, "mode", reason)


def _mode_test(flow: Flow, node: int) -> str:
    """The nearest `if` above the node's line, within its function, if that asks for the module's mode."""
    stack = flow.site(node).stack
    frame = stack.telling_frame
    above = map(str.strip, reversed(flow.trace.catalog.source(frame.file)[: frame.line]))
    nearest = next((line for line in above if line.startswith(("if ", "elif ", "def "))), "")
    return nearest if stack.module and "self.training" in nearest else ""


def _extra_write(one: Detour, other: Detour) -> Parting | None:
    """Only one run changes a parameter or a buffer."""
    flow = one.flow
    results = [tensor for node in one.nodes for tensor in flow.results(node)]
    writes = [tensor for tensor in results if flow.is_state[tensor] and not flow.flags[tensor] & VIEW]
    if not writes or other.working or (other.nodes and not one.working):
        return None
    node, name = int(flow.producer[writes[0]]), flow.name_of(writes[0])
    site = flow.site(node)
    if any(frame.file.endswith("batchnorm.py") for frame in site.stack.frames):
        reason = f"train/eval mode: {flow.label} runs an extra pass in training mode, which updates {name}"
        return one.parting(node, other.start, "mode", reason)
    if not flow.operand_count[node] or (site.name == "copy" and not one.working):
        reason = f"{flow.label} sets {name} afresh with {op_in_step(flow, node)}"
        return one.parting(node, other.start, "weights", f"other weights: {reason}, and {other.flow.label} does not")
    if not flow.flags[writes[0]] & WRITTEN:
        return None
    reason = (
        f"another update: {flow.label} changes {name} with {op_in_step(flow, node)}"
        f"{optimizer_code(site)}, and {other.flow.label} does not"
    )
    untrained = site.phase == "optimizer" and not _is_updated(other.flow, name)
    return one.parting(node, other.start, "update", reason, _UNTRAINED_FIX if untrained else "")


def untrained_parameter(one: Detour, other: Detour) -> Parting | None:
    """For an optimizer that takes all its parameters in one op, so that leaving one out leaves out no op."""
    flow = one.flow
    if flow.site(one.end).phase != "optimizer" or not is_over_lists(flow.site(one.end)):
        return None
    untrained = {*_names(other.flow, Role.PARAMETER)} - {*_names(other.flow, Role.GRADIENT)}
    left_out = [name for name in _names(flow, Role.GRADIENT) if name in untrained]
    if not left_out:
        return None
    changes = f"{flow.label} changes {listing(left_out)} with {op_in_step(flow, one.end)}"
    reason = f"another update: {changes}, and {other.flow.label} does not"
    return one.parting(one.end, other.end, "update", reason, _UNTRAINED_FIX)


def _is_updated(flow: Flow, name: str) -> bool:
    """Whether an optimizer is ever handed the gradient of this parameter."""
    return any(each.endswith(name) for each in _names(flow, Role.GRADIENT))


def _names(flow: Flow, role: Role) -> list[str]:
    texts = np.unique(flow.trace.tables["marks"]["name"][flow.marked(role)[1]])
    return [flow.trace.catalog.text(text) for text in texts.tolist()]


def _other_dtype(one: Detour, other: Detour) -> Parting | None:
    if one.working or other.working:
        return None
    flow = one.flow
    for node in (node for node in one.nodes if flow.operand_count[node]):
        before, after = flow.spec(flow.operands(node)[0]).dtype, flow.spec(flow.first_result[node]).dtype
        if before != after:
            reason = f"{flow.label} casts {before} to {after} at {line_at(flow, node)}, and {other.flow.label} does not"
            return one.parting(node, other.start, "dtype", f"another dtype: {reason}")
    return None


_RULES = (  # In the order in which they are tried.
    _other_data, _from_worker, _lost_state, _stale_gradient, _cut_gradient, _dropout, _branch_on_mode, _extra_write,
    _other_dtype,
)  # fmt: skip
