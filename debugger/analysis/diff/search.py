"""Walks back from the first outcome that differs to the op at which that difference began."""

import numpy as np

from eagerdbg.analysis.diff.causes import explain_node, explain_pair
from eagerdbg.analysis.diff.comparison import Comparison
from eagerdbg.analysis.diff.detours import Detour
from eagerdbg.analysis.diff.draws import has_generator, is_draw, is_loader_seed
from eagerdbg.analysis.diff.evidence import ROUNDING, Match
from eagerdbg.analysis.diff.findings import Parting
from eagerdbg.analysis.diff.flow import Flow
from eagerdbg.analysis.diff.keys import Computed, first_true
from eagerdbg.analysis.diff.mistakes import explain_detours
from eagerdbg.analysis.diff.operands import paired_operands
from eagerdbg.analysis.diff.outcomes import Outcome, first_in_training, first_read_out, first_rival_read_out
from eagerdbg.analysis.diff.parts import by_batch, first_by_batch, first_without_total, regrouped_steps
from eagerdbg.analysis.diff.phrases import line_at, op_at, tensor_phrase
from eagerdbg.analysis.diff.ties import shared_parameter
from eagerdbg.families import ENTRIES
from eagerdbg.log.layout import NONFINITE, VIEW, WRITTEN, Role
from eagerdbg.trace.columns import Column

_JUMPS_TRIED = 20
_TOTALS_TRIED = 10
_SUSPECTS_TRIED = 500
_MASK_VALUE = -1e4  # Anything below is taken for a mask's stand-in for -inf.
_REGROUPED = "another batch size: the runs take as many samples in batches of other sizes"
_STEERED_BY_PYTHON = ("argument", "data", "op", "operand", "shape")


def find_parting(both: Comparison) -> tuple[Parting | None, Parting | None]:
    """Where the runs part, and an earlier difference that only changes what they log."""
    regrouped = by_batch(both)
    if both.tolerance and (jump := _first_jump(both, regrouped)):
        return jump, None
    trained = first_in_training(both)
    training = origin_of(both, trained) if trained else None
    if training and regrouped[training.a]:
        training = _in_parts(both, first_by_batch(both, both.a.step[[training.a]], in_training=True)) or training
    if training and not _differs_before(both, training):
        return training, None  # This saves the walk from what a long run logs at its end, back to the same op.
    excused = regrouped if both.tolerance else np.zeros(len(both.a), bool)
    logging, total = _in_read_outs(both, excused, rivals=training is None)
    if training is None:
        by_totals = regrouped.any() and (logging is None or regrouped[logging.a])
        return _in_other_batches(both, logging) if by_totals else logging, total
    if logging is None or logging.a >= training.a:
        return training, None
    return (logging, None) if _in_the_model(both, logging) or _steers(both, logging, training) else (training, logging)


def _in_read_outs(both: Comparison, excused: Column, rivals: bool) -> tuple[Parting | None, Parting | None]:
    """Where what the runs read out parts, and a running total that a resumed run starts from 0 again."""
    a, total = both.a, None
    for _ in range(_TOTALS_TRIED):
        if (outcome := first_read_out(both, excused)) is None:
            outcome = first_rival_read_out(both, excused) if rivals else None
            return outcome and origin_of(both, outcome), total
        parting = origin_of(both, outcome)
        if parting.kind != "lost-state" or not _only_numbers(both, outcome):
            return parting, total
        total, excused = total or parting, excused | (a.site_number == a.site_number[a.producer[outcome.ours[0]]])
    return total, None


def _only_numbers(both: Comparison, outcome: Outcome) -> bool:
    """Whether its difference has passed through single numbers alone."""
    a = both.a
    return bool((a.size[a.all_results(both.ancestors(a, outcome.ours, ~both.settled[a]))] <= 1).all())


def _in_other_batches(both: Comparison, logging: Parting | None) -> Parting | None:
    """The runs train alike, or not at all, and evaluate in batches of other sizes."""
    steps = regrouped_steps(both)
    if found := min(filter(None, (first_by_batch(both, steps), first_without_total(both, steps))), default=None):
        return _in_parts(both, found)
    reason = f"{_REGROUPED}, so what they read out does not match one for one"
    return logging and logging._replace(kind="batch-size", reason=reason, fix="")


def _in_parts(both: Comparison, found: Parting | None) -> Parting | None:
    """An op whose totals differ may only have other weights."""
    if found is None or found.kind != "batch-size":
        return found
    for _, ours, theirs, match in paired_operands(both, found.a, found.b):
        if both.a.is_state[ours] and match is Match.DIFFERENT:
            return origin_of(both, Outcome([ours], [theirs]))
    return found._replace(reason=f"{_REGROUPED}, and {found.reason}")


def _differs_before(both: Comparison, parting: Parting) -> bool:
    """Whether any pair differs before this point, or a run has ops of its own there."""
    return bool(both.differs[: parting.a].any()) or any(
        both.side(flow).single(slice(end)).any() for flow, end in zip(both.flows, parting[:2], strict=True)
    )


def _in_the_model(both: Comparison, parting: Parting) -> bool:
    """A model that behaves differently matters even in an evaluation; one that is only fed differently does not."""
    modules = both.a.site(parting.a).stack.module, both.b.site(parting.b).stack.module
    return parting.kind == "mode" or (all(modules) and parting.kind not in ("data", "operand", "shape"))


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


def _first_jump(both: Comparison, excused: Column) -> Parting | None:
    """The first activation beyond the tolerance that has a cause of its own, and does not just amplify noise."""
    a, b = both.flows
    computes = a.any_result(a.floating & (a.flags & VIEW == 0) & a.used) & ~_masks(a) & ~_masks(b)[both.partner]
    nodes = np.flatnonzero(both.differs & both.alignment.a.same_code & computes & a.in_model & ~excused)
    # Work that is divided differently, as with a cache of keys and values, is judged by its outcome.
    nodes = nodes[a.size[a.first_result[nodes]] == b.size[b.first_result[both.partner[nodes]]]]
    first_of_each_site = np.sort(np.unique(a.site_number[nodes], return_index=True)[1])
    for node in nodes[first_of_each_site][:_JUMPS_TRIED].tolist():
        if _heals(both, node):
            continue
        parting = origin_of(both, Outcome.of_node(both, node))
        if parting.kind not in ("drift", "dtype"):
            return parting
    return None


def _heals(both: Comparison, node: int) -> bool:
    """Whether the model's result agrees all the same, down to rounding: it has only moved a factor or a term."""
    a = both.a
    outside = a.by_site(lambda site: not site.stack.module or site.phase in ("backward", "optimizer"))
    rest = np.arange(node, node + (first_true(outside[node:]) or len(a) - node))
    results = a.first_result[rest]
    last = rest[(both.partner[rest] >= 0) & a.floating[results] & (a.size[results] > 1)][-1:]
    return bool((~both.differs[last] & (both.error[last] < ROUNDING)).any())


def _masks(flow: Flow) -> Column:
    is_low = Computed(flow.missing + 1, bool, lambda tensors: flow.profile(tensors)["min"] < _MASK_VALUE)
    return flow.any_result((flow.flags & NONFINITE > 0) | is_low[:])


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
    leaves[a.first_operands(_reads(a))] = leaves[a.marked(Role.READ)[0]] = True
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


def _reads(flow: Flow) -> Column:
    return np.flatnonzero(flow.named({"read"}) & (flow.operand_count > 0))


def _steers(both: Comparison, logging: Parting, training: Parting) -> bool:
    """Whether a number that was read out came back as the argument that differs."""
    a = both.a
    nodes = _reads(a)
    tensors = a.first_operands(nodes)
    values = np.abs(a.norm[tensors[(nodes > logging.a) & (nodes < training.a) & ~both.settled[a][tensors]]])
    arguments = [abs(value) for value in a.arguments(training.a).values() if isinstance(value, float) and value]
    echoes = [*arguments, *(1 / value for value in arguments)]
    return training.kind == "argument" and any(np.isclose(values, echo, rtol=1e-4, atol=0).any() for echo in echoes)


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
