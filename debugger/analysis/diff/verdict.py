"""Decides between `same`, `different` and `unknown`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from eagerdbg.analysis.diff.agreement import evaluates_checkpoint, how_closely, without_parting
from eagerdbg.analysis.diff.comparison import Comparison
from eagerdbg.analysis.diff.context import changed_settings, notes_on
from eagerdbg.analysis.diff.evidence import ROUNDING, Tolerance
from eagerdbg.analysis.diff.findings import Difference, Growth, Parting, Setting
from eagerdbg.analysis.diff.growth import growth_by_module, growth_by_step
from eagerdbg.analysis.diff.obstacles import find_obstacle
from eagerdbg.analysis.diff.phrases import op_at
from eagerdbg.analysis.diff.search import find_parting
from eagerdbg.analysis.diff.shares import are_ranks, is_by_design, parting_in_updates
from eagerdbg.errors import EagerdbgError
from eagerdbg.log.layout import VIEW
from eagerdbg.trace.processes import working_processes
from eagerdbg.trace.trace import Trace

_FOLLOWING = 8  # Results after the parting that show its size.


def diff(a: Trace, b: Trace, *, rtol: float = 0.0, atol: float = 0.0) -> Difference:
    both = Comparison(a, b, Tolerance(rtol, atol))
    settings = changed_settings(a, b)
    found = find_obstacle(both) or _judge(both, settings)
    return replace(found, settings=settings, ranks=(a.rank, b.rank), comparison=both)


def diff_runs(a: Sequence[Trace], b: Sequence[Trace], *, rtol: float = 0.0, atol: float = 0.0) -> Difference:
    """Compare each rank with its peer, and report the earliest difference. Without common ranks, the main processes."""
    ours, theirs = _by_rank(a), _by_rank(b)
    mains = working_processes(a)[0], working_processes(b)[0]
    pairs = [(ours[rank], theirs[rank]) for rank in sorted(ours.keys() & theirs.keys())] or [mains]
    return min((diff(*pair, rtol=rtol, atol=atol) for pair in pairs), key=_urgency)


def diff_ranks(job: Sequence[Trace], *, rtol: float = 0.0, atol: float = 0.0) -> Difference:
    """Compare the first rank of one job with each of its others, and report the earliest difference."""
    ranks = [trace for _, trace in sorted(_by_rank(job).items())]
    if len(ranks) < 2:
        raise EagerdbgError("name two traces, or one that has several ranks (see `eagerdbg diff --help`)")
    first, *others = ranks
    found = min((diff(first, other, rtol=rtol, atol=atol) for other in others), key=_urgency)
    if len(others) == 1:
        return found
    return replace(found, notes=[*found.notes, f"rank {first.rank} was compared with all {len(others)} other ranks"])


def _by_rank(run: Sequence[Trace]) -> dict[int, Trace]:
    """The first process of each rank that has executions."""
    return {trace.rank: trace for trace in reversed(run) if len(trace) and trace.rank is not None}


def _urgency(difference: Difference) -> tuple[int, int, bool, int]:
    step, index = (difference.a.step, difference.a.index) if difference.a else (0, 0)
    return ("different", "unknown", "same").index(difference.verdict), step, difference.kind == "other-rank", index


def _judge(both: Comparison, settings: list[Setting]) -> Difference:
    parting, aside = find_parting(both)
    if is_by_design(both, parting):
        return _judge_by_updates(both)
    notes = notes_on(both, parting)
    if aside is not None:
        what = "what the runs log differs earlier" if parting else "a number that no result depends on differs"
        notes.insert(0, f"{what}, from {op_at(both.a, aside.a)}: {aside.reason}")
    if parting is None:
        return replace(without_parting(both), notes=notes, by_step=_noise(both))
    if not both.evidence.exact:
        notes.append("these traces hold mostly norms, which hide sign flips and reorderings: the runs may part earlier")
    step = int(min(both.alignment.a.step[parting.a], both.alignment.b.step[parting.b]))
    told = _with_settings(both, parting, settings)
    found = Difference.at(both, _if_rounding(both, _if_resumed(both, told)))
    return replace(found, notes=notes, by_step=growth_by_step(both, step), by_module=growth_by_module(both, parting.a))


def _judge_by_updates(both: Comparison) -> Difference:
    why = "the ranks see other data by design" if are_ranks(both) else "the runs divide their batches differently"
    notes = [f"{why}, so only their gradients and weights are compared"]
    if parting := parting_in_updates(both):
        return replace(Difference.at(both, parting), notes=notes)
    found = without_parting(both)
    if found.verdict == "same":
        found = replace(found, reason=f"the gradients and weights agree {how_closely(both)} in every step")
    return replace(found, notes=notes)


def _noise(both: Comparison) -> list[Growth]:
    noisy = both.tolerance and (both.error[:] > 0).any()
    return growth_by_step(both, 0) if noisy else []


def _with_settings(both: Comparison, parting: Parting, settings: list[Setting]) -> Parting:
    """An op that differs for no reason of its own may well do so for a setting, and so may an optimizer's."""
    changed = {name: f"{name} is {ours} in A and {theirs} in B" for name, ours, theirs in settings if name != "seed"}
    of_optimizer = [told for name, told in changed.items() if name[:1].isupper()]  # These begin with its class.
    of_process = [told for told in changed.values() if told not in of_optimizer]
    if parting.kind in ("nondeterminism", "unexplained") and of_process:
        reason = f"other settings ({'; '.join(of_process)}), or {parting.reason}"
        return parting._replace(reason=reason, fix="use the same settings in both runs, or look past them with --rtol")
    phases = both.a.site(parting.a).phase, both.b.site(parting.b).phase
    if parting.kind in ("op", "update") and "optimizer" in phases and of_optimizer:
        return parting._replace(reason=f"other optimizer settings ({'; '.join(of_optimizer)}), and so {parting.reason}")
    return parting


def _if_resumed(both: Comparison, parting: Parting) -> Parting:
    """Other data in the very step in which a run resumes."""
    step, steps = both.alignment.a.step[parting.a], both.alignment.steps
    starts_here = step - 1 not in steps and (step > 0 or both.alignment.offset)
    if parting.kind != "data" or parting.fix or not starts_here:
        return parting
    if evaluates_checkpoint(both) or any(flow.trace.has_gaps for flow in both.flows):
        return parting
    fix = "resume the data where it stopped: skip the batches already used, and restore NumPy's and `random`'s state"
    return parting._replace(fix=fix)


def _if_rounding(both: Comparison, parting: Parting) -> Parting:
    a, start = both.a, parting.a
    if parting.kind == "order" and a.site(start).name == "add":  # Only the whole sums can agree.
        following = np.flatnonzero((a.site_number == a.site_number[start]) & (a.step == a.step[start]))[-1:]
    elif parting.kind in ("op", "nondeterminism", "layout", "device"):
        computed = both.differs & a.any_result(a.flags & VIEW == 0)
        # A reordering leaves the summaries of its own result alone, but not those of the next few.
        following = start + np.flatnonzero(computed[start:])[:_FOLLOWING]
    else:
        return parting
    if not 0 < np.fmax.reduce(both.error[following], initial=0) < ROUNDING:
        return parting
    reason = f"{parting.reason}; the results that follow differ by as little as rounding, which --rtol looks past"
    fix = "if both are meant to be one formula, compare with --rtol 1e-4" if parting.kind == "op" else parting.fix
    return parting._replace(reason=reason, fix=fix)
