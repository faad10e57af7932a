"""Random draws that differ, and the extra draw that shifted the stream."""

import re

import numpy as np

from eagerdbg.analysis.diff.comparison import Comparison
from eagerdbg.analysis.diff.evidence import Match
from eagerdbg.analysis.diff.findings import Parting
from eagerdbg.analysis.diff.flow import Flow
from eagerdbg.analysis.diff.phrases import op_of
from eagerdbg.analysis.explain.wording import line_of, plural
from eagerdbg.log.layout import Owner
from eagerdbg.trace.columns import Column
from eagerdbg.trace.model import Site

_DRAWS = re.compile(
    r"(stateless_)?random(_\w+)?|rand(n|int|perm)?(_like)?|(native_|fused_)?dropout|rrelu_with_noise\w*"
    r"|(log_|truncated_|standard_|multivariate_)?normal|uniform|bernoulli|multinomial|poisson|binomial|cauchy|geometric"
    r"|(standard_)?(exponential|gamma)|sample_dirichlet|choice|permutation|shuffle|integers"
)
_UNSET_SEEDS = 1 << 32  # A generator that nobody seeded has a huge seed.


def is_draw(site: Site) -> bool:
    return _DRAWS.fullmatch(site.name) is not None


def explain_draw(both: Comparison, ours: int, theirs: int) -> Parting:
    """The same random op, given the same arguments, drew other numbers."""
    a, b = both.flows
    draws = {flow: flow.by_site(is_draw) for flow in both.flows}
    agreed = np.flatnonzero((draws[a] & (both.match <= Match.ALIKE))[:ours])
    agreed = agreed[a.size[a.first_result[agreed]] > 0]
    stream = _has_generator(a, ours)
    # Draws from other generators, and coin flips, go on agreeing after this stream has shifted.
    last = next(
        (node for node in agreed[::-1][:1000] if _has_generator(a, node) == stream and _is_telling(a, node)), -1
    )
    since = {a: (last + 1, ours), b: (both.partner[last] + 1 if last >= 0 else 0, theirs)}
    extra = {flow: _extra_draws(both, flow, draws[flow], *since[flow]) for flow in both.flows}
    drew = f"{op_of(a, ours)} draws other numbers"
    if len(extra[a]) or len(extra[b]):
        causes = ", while ".join(_describe(flow, nodes) for flow, nodes in extra.items() if len(nodes))
        fix = "give the extra draw a generator of its own, or save the random state before it and restore it after"
        return Parting(
            ours, theirs, "random-stream", f"the random stream has shifted: {drew}, as before it {causes}", fix
        )
    if both.alignment.offset or a.step[0] != b.step[0]:
        reason = f"another random state: {drew}, as the run that starts later did not restore its generator"
        return Parting(ours, theirs, "random-state", reason, "save the random state in the checkpoint, and restore it")
    if (order := _reordered(both, draws[a], ours, last)) is not None:
        reason = f"the random stream has shifted: {drew}, as the runs make the same draws in another order ({order})"
        return Parting(ours, theirs, "random-stream", reason, "make the draws in one order, or seed each separately")
    seeds = [flow.trace.notes.settings.get("seed", "") for flow in both.flows]
    if seeds[0] != seeds[1] and all(seed.isdigit() and int(seed) < _UNSET_SEEDS for seed in seeds):
        why = f"the seed is {seeds[0]} in A and {seeds[1]} in B"
    elif last < 0:
        why = "no earlier draw agrees: the seeds differ, or none was set"
    else:
        why = "the draws before it agree: its generator was seeded differently, or its state was set or not restored"
    return Parting(ours, theirs, "random-state", f"another random state: {drew}, and {why}", "seed both runs alike")


def _has_generator(flow: Flow, node: int) -> bool:
    return flow.arguments(node).get("generator") is not None


def _is_telling(flow: Flow, node: int) -> bool:
    """Whether it could hardly have agreed by chance."""
    tensor = flow.first_result[node]
    return bool(
        flow.size[tensor] >= 16
        or (flow.site(node).name != "bernoulli" and (flow.floating[tensor] or abs(flow.norm[tensor]) > 1 << 16))
    )


def _extra_draws(both: Comparison, flow: Flow, draws: Column, start: int, end: int) -> Column:
    """Those that the other run lacks, or makes in another size."""
    if both.alignment.offset or both.a.step[0] != both.b.step[0]:  # All the setting up of a resumed run is extra.
        start = max(start, int(np.argmax(both.side(flow).partner >= 0)) if start else end)
    nodes = start + np.flatnonzero(draws[start:end] & (flow.result_count[start:end] > 0))
    other, partners = both.other(flow), both.side(flow).partner[nodes]
    larger = flow.size[flow.first_result[nodes]] > other.size[other.first_result[partners]]
    return nodes[(partners < 0) | larger]  # type: ignore[no-any-return]


def _reordered(both: Comparison, draws: Column, ours: int, last: int) -> str | None:
    nodes = last + 1 + np.flatnonzero((draws & (both.partner >= 0))[last + 1 :])
    crossing = nodes[(nodes < ours) != (both.partner[nodes] < both.partner[ours])]
    return f"{op_of(both.a, crossing[0])} at {_callers(both.a.site(crossing[0]))} has moved" if len(crossing) else None


def _describe(flow: Flow, nodes: Column) -> str:
    site = flow.site(nodes[0])
    loader = ", where a data loader draws a seed" if site.phase == "data" and site.name == "random" else ""
    first = f"{site.name} at {_callers(site)} in step {flow.step[nodes[0]]}{loader}"
    return f"{flow.label} makes {plural(len(nodes), 'extra draw')} ({'first ' * (len(nodes) > 1)}{first})"


def _callers(site: Site) -> str:
    outer = [frame for frame in site.stack.frames if frame.owner is Owner.USER][-2:-1]
    return line_of(site.stack) + "".join(f", called from line {frame.line}" for frame in outer)
