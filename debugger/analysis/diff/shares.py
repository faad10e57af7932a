"""Runs that divide their batches differently by design: two ranks, or one large batch against several small ones.

Their activations and losses cannot agree, so they are judged by their gradients and weights alone.
"""

from collections import defaultdict
from collections.abc import Hashable

import numpy as np

from eagerdbg.analysis.diff.comparison import Comparison
from eagerdbg.analysis.diff.draws import is_draw
from eagerdbg.analysis.diff.evidence import ROUNDING, Match
from eagerdbg.analysis.diff.findings import Parting
from eagerdbg.analysis.diff.flow import Flow
from eagerdbg.analysis.diff.keys import first_true
from eagerdbg.analysis.diff.outcomes import Outcome, paired_marks, paired_updates
from eagerdbg.analysis.diff.phrases import op_at
from eagerdbg.analysis.diff.search import origin_of
from eagerdbg.log.layout import Role
from eagerdbg.text import plural
from eagerdbg.trace.columns import Column

_DIFFERS_BY_RANK = ("data", "random-state", "random-stream", "shape")


def is_by_design(both: Comparison, parting: Parting) -> bool:
    if not len(paired_marks(both, Role.GRADIENT)[0]):
        return False
    if are_ranks(both):
        return parting.kind in _DIFFERS_BY_RANK
    return parting.kind != "weights" and _split_one_batch(both)


def parting_in_updates(both: Comparison) -> Parting | None:
    """None if the gradients and the weights agree throughout."""
    gradients = _first_telling(both, paired_marks(both, Role.GRADIENT))
    weights = _first_telling(both, paired_marks(both, Role.PARAMETER)) or _first_telling(both, paired_updates(both))
    if weights and (gradients is None or weights.ours < gradients.ours):
        return origin_of(both, weights)
    return gradients and (_unsynchronised if are_ranks(both) else _other_accumulation)(both, gradients)


def are_ranks(both: Comparison) -> bool:
    ranks = {flow.trace.rank for flow in both.flows}
    return len(ranks - {None}) == 2


def _split_one_batch(both: Comparison) -> bool:
    """Whether the first step feeds both models as many elements, in other numbers of pieces and backward passes."""
    step = both.alignment.steps[0]
    passes = [len(both.marked_in(flow, Role.LOSS, step)) for flow in both.flows]
    ours, theirs = (_sizes_fed(both, flow, step) for flow in both.flows)
    return 0 < min(passes) < max(passes) and len(ours) != len(theirs) and bool(ours.sum() == theirs.sum())


def _sizes_fed(both: Comparison, flow: Flow, step: int) -> Column:
    sizes = flow.size[both.marked_in(flow, Role.INPUT, step)]
    return sizes[sizes > 1]  # A lone number, such as a count of tokens, is no part of the batch.


def _first_telling(both: Comparison, pairs: tuple[Column, Column], least: float = 0.0) -> Outcome | None:
    """The first pair that differs. A tensor that is next to 0 is all noise, so errors count against the largest."""
    a, evidence, (ours, theirs) = both.a, both.evidence, pairs
    steps, norms = a.step[a.producer[ours]], np.fmax(abs(a.norm[ours]), abs(both.b.norm[theirs]))
    distinct, group = np.unique(steps, return_inverse=True)
    largest = np.zeros(len(distinct))
    np.fmax.at(largest, group, norms)
    with np.errstate(invalid="ignore"):
        noise = evidence.error(ours, theirs) * norms < max(both.tolerance.rtol, least) * largest[group]
    at = first_true((evidence.match(ours, theirs) == Match.DIFFERENT) & ~noise)
    return None if at is None else Outcome([int(ours[at])], [int(theirs[at])])


def _unsynchronised(both: Comparison, gradients: Outcome) -> Parting:
    reason = f"the ranks drift apart: {_differs(both, gradients)}, so it was not averaged over them"
    return Parting(*_makers(both, gradients), "unsynchronised", reason)


def _other_accumulation(both: Comparison, gradients: Outcome) -> Parting:
    step = _step_of(both, gradients)
    our_losses, their_losses = (both.marked_in(flow, Role.LOSS, step).tolist() for flow in both.flows)
    # The line that scales the loss is the one to change.
    nodes = _makers(both, Outcome(our_losses, their_losses) if our_losses and their_losses else gradients)
    parts = f"a batch is taken in {plural(len(our_losses), 'part')} in A and {len(their_losses)} in B"
    beyond = _first_telling(both, paired_marks(both, Role.GRADIENT), least=ROUNDING)
    if beyond is None or _step_of(both, beyond) > step:
        return Parting(*nodes, "rounding", f"{parts}, and the gradients of step {step} differ only by rounding")
    if unsplittable := _not_by_sample(both, step, parts):
        return unsplittable
    error = both.evidence.error(np.array(beyond.ours), np.array(beyond.theirs))[0]
    reason = f"another accumulation: {parts}, and {_differs(both, beyond)} by a relative error of {error:.1e}"
    return Parting(*nodes, "accumulation", reason)


def _not_by_sample(both: Comparison, step: int, parts: str) -> Parting | None:
    """The first op of the model whose results for the parts do not make up its result for the whole."""
    ours, theirs = (_calls_in_model(both, flow, step) for flow in both.flows)
    a, b = both.flows
    for call in (call for call in ours if call in theirs):
        first, second = a.first_result[ours[call]], b.first_result[theirs[call]]
        node, site = ours[call][0], a.site(ours[call][0])
        if len(first) == len(second) or a.size[first].sum() != b.size[second].sum():
            continue
        # Squares add up over the parts. Those of a normalised result do so by design, and show nothing.
        totals = [np.square(flow.norm[tensors]).sum() for flow, tensors in ((a, first), (b, second))]
        if site.name == "batch_norm" and a.arguments(node).get("training"):
            why, fix = (
                "takes its statistics from each part alone",
                "use LayerNorm or GroupNorm, or freeze it with eval()",
            )
        elif not abs(totals[0] - totals[1]) > max(both.tolerance.rtol, 10 * ROUNDING) * max(totals):
            continue
        elif any(is_draw(a.site(each)) for each in both.ancestors(a, first.tolist(), a.floating) if a.in_model[each]):
            why, fix = "gets other random numbers for the parts", "turn dropout and other noise off for this comparison"
        else:
            why, fix = "gives other results for the parts", "take the same samples, and keep this op from mixing them"
        reason = f"another accumulation: {parts}, and {op_at(a, node)} {why}"
        return Parting(node, theirs[call][0], "accumulation", reason, fix)
    return None


def _calls_in_model(both: Comparison, flow: Flow, step: int) -> dict[Hashable, list[int]]:
    """The step's forward nodes up to its update, by op and line, in the order in which those first ran."""
    in_step = both.side(flow).step == step
    end = first_true(in_step & flow.in_phase("optimizer"))
    calls: dict[Hashable, list[int]] = defaultdict(list)
    for node in np.flatnonzero((in_step & flow.in_model & (flow.result_count > 0))[:end]).tolist():
        site = flow.site(node)
        calls[site.name, site.stack.module, site.stack.telling_frame.code].append(node)
    return calls


def _differs(both: Comparison, gradients: Outcome) -> str:
    name = both.a.name_of(gradients.ours[0]).removesuffix(".grad")
    return f"the gradient of {name} differs in step {_step_of(both, gradients)}"


def _makers(both: Comparison, outcome: Outcome) -> tuple[int, int]:
    return int(both.a.producer[outcome.ours[0]]), int(both.b.producer[outcome.theirs[0]])


def _step_of(both: Comparison, outcome: Outcome) -> int:
    return int(both.a.step[both.a.producer[outcome.ours[0]]])
