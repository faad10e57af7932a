"""Random draws that differ, and the extra draw that shifted the stream."""

import re

import numpy as np

from eagerdbg.analysis.diff.alignment import Side
from eagerdbg.analysis.diff.comparison import Comparison
from eagerdbg.analysis.diff.evidence import Match
from eagerdbg.analysis.diff.findings import Parting
from eagerdbg.analysis.diff.flow import Flow
from eagerdbg.analysis.wording import line_of
from eagerdbg.log.layout import Owner
from eagerdbg.text import plural
from eagerdbg.trace.columns import Column
from eagerdbg.trace.model import Site

_DRAWS = re.compile(
    r"(stateless_)?random(_\w+)?|rand(n|int|perm)?(_like)?|(native_|fused_)?dropout|rrelu_with_noise\w*"
    r"|(log_|truncated_)?normal|uniform|bernoulli|multinomial|poisson|binomial|cauchy|geometric"
    r"|exponential|standard_gamma|sample_dirichlet"
)
_GENERATOR_FIX = (
    "this draw has a generator of its own: seed it alike, call a sampler's set_epoch() in both runs, "
    "and keep generator.get_state() in a checkpoint"
)
_NUMPY_FIXES = {
    "random-stream": "give the extra draws a generator of their own, from np.random.default_rng()",
    "random-state": "seed both runs alike; a checkpoint must hold the generator's state too (bit_generator.state)",
}
_FURTHEST_LOOK = 1000  # Draws searched for the last one that the runs had in common.


def is_draw(site: Site) -> bool:
    return _is_numpys(site) or _DRAWS.fullmatch(site.name) is not None


def _is_numpys(site: Site) -> bool:
    return site.op_type.startswith("numpy.random.")


def is_loader_seed(site: Site) -> bool:
    return site.phase == "data" and site.name == "random"


def has_generator(flow: Flow, node: int) -> bool:
    return flow.arguments(node).get("generator") is not None


def explain_draw(both: Comparison, ours: int, theirs: int) -> Parting:
    """The same random op, given the same arguments, drew other numbers."""
    site = both.a.site(ours)
    kind, why = _why_other_numbers(both, ours, theirs)
    heading = "the random stream has shifted" if kind == "random-stream" else "another random state"
    fix = _NUMPY_FIXES[kind] if _is_numpys(site) else ""
    if kind == "random-state" and has_generator(both.a, ours):
        fix = _GENERATOR_FIX
    return Parting(ours, theirs, kind, f"{heading}: {_name(site)} draws other numbers, {why}", fix)


def _why_other_numbers(both: Comparison, ours: int, theirs: int) -> tuple[str, str]:
    """The kind of the difference, and a clause that gives its reason."""
    last = _last_in_step(both, ours)
    our_seed, their_seed = (flow.trace.notes.settings.get("seed") for flow in both.flows)
    if not all(side.compared[start:end].all() for side, start, end in _stretches(both, ours, theirs, last)):
        why = "as the run that starts later did not restore its generator, or drew more in steps that it did not record"
    elif last < 0 and our_seed and their_seed and our_seed != their_seed:
        why = f"as the seed is {our_seed} in A and {their_seed} in B"
    elif shift := _extra_draws(both, ours, theirs, last) or _reordered(both, ours, last):
        return "random-stream", f"as {shift}"
    elif last < 0:
        why = "and no earlier draw agrees: the seeds differ, or none was set"
    else:
        why = "though the draws before it agree: its generator was seeded differently, or its state was set or lost"
    return "random-state", why


def _last_in_step(both: Comparison, ours: int) -> int:
    """The last draw before this one that shows the two streams at the same point, or -1."""
    a, stream = both.a, has_generator(both.a, ours)
    for node in np.flatnonzero((a.by_site(is_draw) & (both.match <= Match.ALIKE))[:ours])[::-1][:_FURTHEST_LOOK]:
        tensor = a.first_result[node]
        # Coin flips agree by chance, and so do the norms of masks.
        many = a.size[tensor] >= 16 and both.match[node] == Match.SAME
        fine = a.site(node).name != "bernoulli" and (a.floating[tensor] or abs(a.norm[tensor]) > 1 << 16)
        if (many or (fine and a.size[tensor])) and has_generator(a, node) == stream:
            return int(node)
    return -1


def _stretches(both: Comparison, ours: int, theirs: int, last: int) -> list[tuple[Side, int, int]]:
    """Each run, with the range of its nodes between the last common draw and the one that differs."""
    return [(both.alignment.a, last + 1, ours), (both.alignment.b, both.partner[last] + 1 if last >= 0 else 0, theirs)]


def _extra_draws(both: Comparison, ours: int, theirs: int, last: int) -> str:
    """Those since `last` that one run lacks, or makes in a smaller size."""
    told = []
    for side, start, end in _stretches(both, ours, theirs, last):
        flow = side.flow
        nodes = start + np.flatnonzero(flow.by_site(is_draw)[start:end])
        other, partners = both.other(flow), side.partner[nodes]
        larger = flow.size[flow.first_result[nodes]] > other.size[other.first_result[partners]]
        nodes = nodes[(partners < 0) | larger]
        shared = [node for node in nodes[:_FURTHEST_LOOK] if has_generator(flow, node) == has_generator(both.a, ours)]
        if shared:
            told.append(_describe(flow, np.append(np.array(shared), nodes[_FURTHEST_LOOK:])))
    return f"before it {', while '.join(told)}" if told else ""


def _reordered(both: Comparison, ours: int, last: int) -> str:
    a = both.a
    nodes = last + 1 + np.flatnonzero((a.by_site(is_draw) & (both.partner >= 0))[last + 1 :])
    moved = nodes[(nodes < ours) != (both.partner[nodes] < both.partner[ours])]
    if not len(moved):
        return ""
    site = a.site(moved[0])
    return f"the runs make the same draws in another order ({_name(site)} at {_callers(site)} has moved)"


def _describe(flow: Flow, nodes: Column) -> str:
    site = flow.site(nodes[0])
    loader = ", where a data loader draws a seed" if is_loader_seed(site) else ""
    first = f"{_name(site)} in step {flow.step[nodes[0]]} at {_callers(site)}{loader}"
    return f"{flow.label} makes {plural(len(nodes), 'extra draw')} ({'first ' if len(nodes) > 1 else ''}{first})"


def _name(site: Site) -> str:
    """The common name of NumPy's `permutation` is `gather`, which does not sound random."""
    return site.op_type.rpartition(".")[2] if _is_numpys(site) else site.name


def _callers(site: Site) -> str:
    outer = [frame for frame in site.stack.frames if frame.owner is Owner.USER][-2:-1]
    return line_of(site.stack) + "".join(f", called from line {frame.line}" for frame in outer)
