"""Chooses, among the outcomes that differ, the one whose origin is where the runs part."""

import numpy as np

from eagerdbg.analysis.diff.comparison import Comparison
from eagerdbg.analysis.diff.evidence import ROUNDING, Match
from eagerdbg.analysis.diff.findings import Parting
from eagerdbg.analysis.diff.flow import Flow
from eagerdbg.analysis.diff.keys import Computed, first_true
from eagerdbg.analysis.diff.operands import paired_operands
from eagerdbg.analysis.diff.origins import origin_of
from eagerdbg.analysis.diff.outcomes import Outcome, first_in_training, first_read_out, first_rival_read_out
from eagerdbg.analysis.diff.parts import by_batch, first_by_batch, first_without_total, regrouped_steps
from eagerdbg.log.layout import NONFINITE, VIEW
from eagerdbg.trace.columns import Column

_JUMPS_TRIED = 20
_TOTALS_TRIED = 10
_MASK_VALUE = -1e4  # Anything below is taken for a mask's stand-in for -inf.
_REGROUPED = "another batch size: the runs take as many samples in batches of other sizes"


def find_parting(both: Comparison) -> tuple[Parting | None, Parting | None]:
    """Where the runs part, and an earlier difference that only changes what they log."""
    regrouped = by_batch(both)  # By node of A: its step divides the same samples differently.
    if both.tolerance and (jump := _first_jump(both, regrouped)):
        return jump, None
    training = _in_training(both, regrouped)
    if training and not _differs_before(both, training):
        return training, None  # This saves the walk from what a long run logs at its end, back to the same op.
    excused = regrouped if both.tolerance else np.zeros(len(both.a), bool)
    logging, total = _in_read_outs(both, excused, rivals=training is None)
    if training is None:
        if regrouped.any() and (logging is None or regrouped[logging.a]):
            return _in_other_batches(both, logging), total
        return logging, total
    if logging is None or logging.a >= training.a:
        return training, None
    if _in_the_model(both, logging) or _steers(both, logging, training):
        return logging, None
    return training, logging


def _in_training(both: Comparison, regrouped: Column) -> Parting | None:
    """Where the losses, the gradients or the weights part."""
    if (outcome := first_in_training(both)) is None:
        return None
    parting = origin_of(both, outcome)
    if not regrouped[parting.a]:
        return parting
    return _in_parts(both, first_by_batch(both, both.a.step[[parting.a]], in_training=True)) or parting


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
        total = total or parting
        excused = excused | (a.site_number == a.site_number[a.producer[outcome.ours[0]]])  # Look past this total.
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


def _steers(both: Comparison, logging: Parting, training: Parting) -> bool:
    """Whether a number that was read out came back as the argument that differs."""
    a = both.a
    nodes = a.reads
    tensors = a.first_operands(nodes)
    values = np.abs(a.norm[tensors[(nodes > logging.a) & (nodes < training.a) & ~both.settled[a][tensors]]])
    arguments = [abs(value) for value in a.arguments(training.a).values() if isinstance(value, float) and value]
    echoes = [*arguments, *(1 / value for value in arguments)]
    return training.kind == "argument" and any(np.isclose(values, echo, rtol=1e-4, atol=0).any() for echo in echoes)
