"""Runs that divide their batches differently by design: two ranks, or one large batch against several small ones.

Their activations and losses cannot agree, so they are judged by their gradients and weights alone.
"""

import numpy as np

from eagerdbg.analysis.diff.comparison import Comparison
from eagerdbg.analysis.diff.evidence import ROUNDING, Match
from eagerdbg.analysis.diff.findings import Parting
from eagerdbg.analysis.diff.flow import Flow
from eagerdbg.analysis.diff.keys import first_true, take_or
from eagerdbg.analysis.diff.origins import origin_of
from eagerdbg.analysis.diff.outcomes import Outcome, paired_marks, paired_updates
from eagerdbg.analysis.diff.parts import first_by_batch, regrouped_steps
from eagerdbg.analysis.diff.phrases import op_at
from eagerdbg.log.layout import WRITTEN, Role
from eagerdbg.text import plural
from eagerdbg.trace.columns import Column

_DIFFERS_BY_RANK = ("data", "random-state", "random-stream", "shape")


def is_by_design(both: Comparison, parting: Parting | None) -> bool:
    if not len(paired_marks(both, Role.GRADIENT)[0]):
        return False
    if are_ranks(both):
        return parting is not None and parting.kind in _DIFFERS_BY_RANK
    return (parting is None or parting.kind != "weights") and _split_one_batch(both)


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
    return 0 < min(passes) < max(passes) and step in regrouped_steps(both)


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
    found = (
        first_by_batch(both, np.array([step]), in_training=True)
        or _between_parts(both, both.a, beyond.ours[0], step)
        or _between_parts(both, both.b, beyond.theirs[0], step)
        or Parting(*nodes, "accumulation", _by_how_much(both, beyond))
    )
    if found.kind not in ("accumulation", "batch-size"):
        return found
    return found._replace(kind="accumulation", reason=f"another accumulation: {parts}, and {found.reason}")


def _by_how_much(both: Comparison, gradients: Outcome) -> str:
    norms = both.a.norm[gradients.ours[0]], both.b.norm[gradients.theirs[0]]
    return f"{_differs(both, gradients)}: its norm is {norms[0]:.6g} in A and {norms[1]:.6g} in B"


def _between_parts(both: Comparison, flow: Flow, gradient: int, step: int) -> Parting | None:
    """The gradient is dropped or changed before the last part has been added to it."""
    losses, in_step = both.marked_in(flow, Role.LOSS, step), both.side(flow).step == step
    if len(losses) < 2:
        return None
    behind = both.ancestors(flow, [gradient], take_or(in_step, flow.producer, False))
    backward = flow.in_phase("backward")
    written = (flow.storage[flow.first_result[behind]] == flow.storage[gradient]) & ~backward[behind]
    written &= (flow.flags[flow.first_result[behind]] & WRITTEN > 0) & (behind > flow.producer[losses[0]])
    changes = behind[written & (behind < flow.producer[losses[-1]])]
    if len(changes):
        node = int(changes[0])
        reason = f"{flow.label} changes the gradient between them, with {op_at(flow, node)}"
        fix = "clip, unscale or zero the gradients once for each update, and not for each part"
    elif np.isin(flow.producer[losses], behind).nonzero()[0].tolist() == [len(losses) - 1]:
        node = int(flow.producer[losses[-1]]) + int(backward[flow.producer[losses[-1]] :].argmax())
        reason = f"only the last of the {len(losses)} backward passes of {flow.label} reaches the update"
        fix = "call zero_grad() once for each update, and not for each part"
    else:
        return None
    return Parting(*both.in_order(flow, node, both.counterpart(flow, node)), "accumulation", reason, fix)


def _differs(both: Comparison, gradients: Outcome) -> str:
    name = both.a.name_of(gradients.ours[0]).removesuffix(".grad")
    return f"the gradient of {name} differs in step {_step_of(both, gradients)}"


def _makers(both: Comparison, outcome: Outcome) -> tuple[int, int]:
    return int(both.a.producer[outcome.ours[0]]), int(both.b.producer[outcome.theirs[0]])


def _step_of(both: Comparison, outcome: Outcome) -> int:
    return int(both.a.step[both.a.producer[outcome.ours[0]]])
