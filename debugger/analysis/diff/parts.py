"""Steps in which both models take as many samples, in batches of other sizes.

No one result has a counterpart there. But sizes and squares add up over the batches, so each line's totals must agree.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from eagerdbg.analysis.bulk import differentiated
from eagerdbg.analysis.diff.arguments import other_arguments
from eagerdbg.analysis.diff.comparison import Comparison
from eagerdbg.analysis.diff.draws import is_draw
from eagerdbg.analysis.diff.evidence import ROUNDING
from eagerdbg.analysis.diff.findings import Parting
from eagerdbg.analysis.diff.flow import KEEPS_VALUES, Flow, module_path
from eagerdbg.analysis.diff.keys import Coded, first_true, mix, take_or
from eagerdbg.analysis.diff.phrases import op_at, other_ops
from eagerdbg.families import ELEMENTWISE
from eagerdbg.log.layout import Role
from eagerdbg.trace.columns import Column

_MIXING_FIX = "give it the same samples and arguments in both runs, and keep it from mixing the samples of a batch"
_HANDS_ON = KEEPS_VALUES | {"concat", "slice", "split"}


class _Totals(NamedTuple):
    """Of some groups of tensors."""

    keys: Column
    first: Column  # The position of each group's first member.
    members: Column
    size: Column
    sum: Column  # NaN where the trace has no means.
    squares: Column


def regrouped_steps(both: Comparison) -> Column:
    """As A counts."""
    ours, theirs = _side_by_side(*(_inputs(both, flow) for flow in both.flows))
    return ours.keys[(ours.members != theirs.members) & (ours.size == theirs.size)]  # type: ignore[no-any-return]


def by_batch(both: Comparison) -> Column:
    """By node of A: whether its results depend on how its step divides the samples."""
    a, b = both.flows
    found = np.zeros(len(a), bool)
    if len(steps := regrouped_steps(both)):
        ours, theirs = (np.flatnonzero(np.isin(both.side(flow).step, steps)) for flow in both.flows)
        partners = both.partner[ours]
        repeated = _times_called(a, ours)[ours] != _times_called(b, theirs)[partners]
        resized = a.size[a.first_result[ours]] != b.size[b.first_result[partners]]
        found[ours] = (partners < 0) | repeated | resized
    return found


def first_without_total(both: Comparison, steps: Column) -> Parting | None:
    """In these steps, the first line to compute on the batches that only one run has."""
    own = {flow: node for flow in both.flows if (node := _first_own_line(both, flow, steps)) is not None}
    if not own:
        return None
    flow, node = next(iter(own.items()))
    twin = own.get(both.other(flow), both.counterpart(flow, node))
    reason = other_ops({each: op_at(each, at) for each, at in own.items()})
    return Parting(*both.in_order(flow, node, twin), "op", reason)


def _first_own_line(both: Comparison, flow: Flow, steps: Column) -> int | None:
    other = both.other(flow)
    nodes = _computing(both, flow, steps)
    lacking = ~np.isin(_calls(flow)[nodes], _calls(other)[_computing(both, other, steps)])
    lacking &= ~both.settled[flow][flow.first_result[nodes]]
    lacking &= np.maximum.accumulate(flow.in_model[nodes])  # From the model's first op on.
    lacking &= ~take_or(differentiated(flow.trace), flow.row[nodes], False)  # The loss vouches for these.
    return int(nodes[lacking.argmax()]) if lacking.any() else None


def _computing(both: Comparison, flow: Flow, steps: Column) -> Column:
    computes = flow.by_site(lambda site: site.phase == "forward" and site.name not in _HANDS_ON)
    return np.flatnonzero(computes & (flow.result_count > 0) & np.isin(both.side(flow).step, steps))


def _calls(flow: Flow) -> Coded:
    return flow.site_keys(lambda site: (site.name, module_path(site), site.stack.telling_frame.code))


def first_by_batch(both: Comparison, steps: Column, in_training: bool = False) -> Parting | None:
    """The first op in these steps whose results for the parts do not make up its result for the whole."""
    nodes = [_computing(both, flow, steps) for flow in both.flows]
    if in_training:
        nodes = [_trained(flow, own) for flow, own in zip(both.flows, nodes, strict=True)]
    ours, theirs = _side_by_side(*(_results(both, *each) for each in zip(both.flows, nodes, strict=True)))
    allowed = max(both.tolerance.rtol, 10 * ROUNDING)
    apart = abs(ours.squares - theirs.squares) > allowed * ours.squares
    apart |= abs(ours.sum - theirs.sum) > allowed * np.sqrt(ours.squares * ours.size)
    groups = np.flatnonzero(ours.members != theirs.members)
    for group in groups[np.argsort(ours.first[groups])]:
        node, twin = int(nodes[0][ours.first[group]]), int(nodes[1][theirs.first[group]])
        if ours.size[group] == theirs.size[group]:
            found = _by_totals(both, node, twin, bool(apart[group]))
        else:  # One result for each batch, such as a mean, has no total.
            ratios = ours.members[group] / theirs.members[group], _ratio_of_batches(both, int(both.a.step[node]))
            found = _other_number(both, node, twin, ratios)
        if found:
            return found
    return None


def _by_totals(both: Comparison, ours: int, theirs: int, apart: bool) -> Parting | None:
    """Why the parts of one line do not make up its whole, if they do not."""
    a = both.a
    # The squares of a normalised result add up by design, and show nothing.
    if a.site(ours).name == "batch_norm" and a.arguments(ours).get("training"):
        why, fix = "takes its statistics from each part alone", "put it in eval mode, or use LayerNorm or GroupNorm"
    elif not apart:
        return None
    elif found := _other_number(both, ours, theirs):
        return found
    elif (a.by_site(is_draw) & a.in_model & (a.step == a.step[ours]))[: ours + 1].any():
        why, fix = "gets other random numbers for the parts", "turn dropout and other noise off for this comparison"
    else:
        why, fix = "gives other results for the parts", _MIXING_FIX
    return Parting(ours, theirs, "batch-size", f"{op_at(a, ours)} {why}", fix)


def _trained(flow: Flow, nodes: Column) -> Column:
    """Those in the model, up to the next update. What follows the model is scaled to the part by design."""
    start = int(nodes[0]) if len(nodes) else 0
    end = start + (first_true(flow.in_phase("optimizer")[start:]) or len(flow))
    return nodes[(nodes < end) & flow.in_model[nodes]]


def _other_number(both: Comparison, ours: int, theirs: int, ratios: Sequence[float] = ()) -> Parting | None:
    """Among their arguments. Sizes differ by design, and so do factors that are in one of these ratios."""
    first, second = both.a.arguments(ours), both.b.arguments(theirs)
    kinds = (int, float) if both.a.site(ours).name in ELEMENTWISE else (float,)
    pairs = [(first[name], second.get(name)) for name in first]
    numbers = [(one, other) for one, other in pairs if isinstance(one, kinds) and isinstance(other, kinds)]
    factors = [1, *ratios, *(1 / ratio for ratio in ratios)]
    if all(any(math.isclose(one, other * factor) for factor in factors) for one, other in numbers):
        return None
    return other_arguments(both, ours, theirs)


def _ratio_of_batches(both: Comparison, step: int) -> float:
    ours, theirs = (flow.size[both.marked_in(flow, Role.INPUT, step)].max(initial=1) for flow in both.flows)
    return float(ours / theirs)


def _times_called(flow: Flow, nodes: Column) -> Column:
    """By node, for these: how often its step has its site."""
    _, group, counts = np.unique(
        mix(flow.step[nodes], flow.site_number[nodes]), return_inverse=True, return_counts=True
    )
    times = np.zeros(len(flow), flow.position_type)
    times[nodes] = counts[group]
    return times


def _inputs(both: Comparison, flow: Flow) -> _Totals:
    tensors, rows = flow.marked(Role.INPUT)
    batches = flow.size[tensors] > 1  # A lone number, such as a count of tokens, is no part of the batch.
    return _totals(flow, tensors[batches], both.steps_of_marks(flow, rows[batches]))


def _results(both: Comparison, flow: Flow, nodes: Column) -> _Totals:
    return _totals(flow, flow.first_result[nodes], mix(both.side(flow).step[nodes], _calls(flow)[nodes]))


def _totals(flow: Flow, tensors: Column, keys: Column) -> _Totals:
    distinct, first, group, count = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    sizes = flow.size[tensors]
    with np.errstate(all="ignore"):
        terms = sizes, sizes * flow.profile(tensors)["mean"], np.square(flow.norm[tensors])
    return _Totals(distinct, first, count, *(np.bincount(group, each) for each in terms))


def _side_by_side(ours: _Totals, theirs: _Totals) -> tuple[_Totals, _Totals]:
    """The groups that both runs have."""
    _, first, second = np.intersect1d(ours.keys, theirs.keys, return_indices=True)
    return _Totals(*(column[first] for column in ours)), _Totals(*(column[second] for column in theirs))
