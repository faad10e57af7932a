"""Decides between `same`, `different` and `unknown`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from eagerdbg.analysis.bulk import blocks
from eagerdbg.analysis.diff.comparison import Comparison
from eagerdbg.analysis.diff.context import changed_settings, notes_on
from eagerdbg.analysis.diff.evidence import ROUNDING, Match, Tolerance
from eagerdbg.analysis.diff.findings import Difference, Growth, Parting, Setting
from eagerdbg.analysis.diff.flow import Flow
from eagerdbg.analysis.diff.growth import growth_by_module, growth_by_step
from eagerdbg.analysis.diff.keys import distinct, take_or
from eagerdbg.analysis.diff.phrases import op_at
from eagerdbg.analysis.diff.search import find_parting
from eagerdbg.analysis.diff.shares import are_ranks, is_by_design, parting_in_updates
from eagerdbg.errors import EagerdbgError
from eagerdbg.log.layout import VIEW, WRITTEN, Role
from eagerdbg.text import plural
from eagerdbg.trace.columns import Column
from eagerdbg.trace.processes import working_processes
from eagerdbg.trace.trace import Trace

_KINSHIP = 0.4  # The share of the smaller program's call sites that must have a counterpart.
_FOLLOWING = 8  # Results after the parting that show its size.


def diff(a: Trace, b: Trace, *, rtol: float = 0.0, atol: float = 0.0) -> Difference:
    both = Comparison(a, b, Tolerance(rtol, atol))
    settings = changed_settings(a, b)
    found = _obstacle(both) or _judge(both, settings)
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


def _obstacle(both: Comparison) -> Difference | None:
    for flow in both.flows:
        if not len(flow.trace):
            return Difference("unknown", "empty", f"{flow.label} holds no executions")
        statistics = flow.trace.tensors["norm"], flow.trace.tables["profiles"]["mean"]
        if not flow.digest.any() and all(np.isnan(column).all() for column in statistics):
            reason = f"{flow.label} is a {flow.trace.mode.value} trace, which says nothing of values"
            if flow.trace.translated:
                reason = f"{flow.label} was not written by eagerdbg, and has no norms or digests to compare"
            return Difference("unknown", "no-summaries", reason)
    if not len(both.alignment.steps):
        if losses := [f"{flow.label}: {loss}" for flow in both.flows for loss in flow.trace.losses]:
            return Difference("unknown", "incomplete", f"no step is whole in both traces ({'; '.join(losses)})")
        held = [f"{flow.label} holds {_steps(flow.step)}" for flow in both.flows]
        return Difference("unknown", "no-common-steps", f"the traces have no step in common: {' and '.join(held)}")
    if (share := _kinship(both)) < _KINSHIP:
        reason = f"the traces are of unrelated programs: only {share:.0%} of their calls have a counterpart"
        return Difference("unknown", "unrelated", reason)
    return None


def _kinship(both: Comparison) -> float:
    """Any two programs share ops, and a backward pass and an optimizer. Kin also share code, shapes or values."""
    a, b = both.flows
    kin = both.alignment.a.same_code.copy()
    for block in blocks(len(both.ours)):
        ours, theirs = both.ours[block], both.theirs[block]
        telling = (a.size[ours] > 1) & (a.shape_key[ours] == b.shape_key[theirs])
        kin[a.producer[ours[telling]]] = True
    shares = []
    for flow, related in ((a, kin), (b, take_or(kin, both.alignment.b.partner, False))):
        own = flow.in_phase("data", "forward") & both.side(flow).compared
        own = own if own.any() else both.side(flow).compared
        shares.append(len(distinct(flow.site_number[own & related])) / len(distinct(flow.site_number[own])))
    return max(shares)


def _judge(both: Comparison, settings: list[Setting]) -> Difference:
    parting, aside = find_parting(both)
    if is_by_design(both, parting):
        return _judge_by_updates(both)
    notes = notes_on(both, parting)
    if aside is not None:
        what = "what the runs log differs earlier" if parting else "a number that no result depends on differs"
        notes.insert(0, f"{what}, from {op_at(both.a, aside.a)}: {aside.reason}")
    if parting is None:
        return replace(_other_length(both) or _agreement(both), notes=notes, by_step=_noise(both))
    if not both.evidence.exact:
        notes.append("these traces hold mostly norms, which hide sign flips and reorderings: the runs may part earlier")
    step = int(min(both.alignment.a.step[parting.a], both.alignment.b.step[parting.b]))
    found = _difference(both, _if_rounding(both, _if_resumed(both, _with_settings(both, parting, settings))))
    return replace(found, notes=notes, by_step=growth_by_step(both, step), by_module=growth_by_module(both, parting.a))


def _difference(both: Comparison, parting: Parting) -> Difference:
    a, b = both.a.place(parting.a), both.b.place(parting.b)
    return Difference("different", parting.kind, parting.reason, a, b, own_fix=parting.fix)


def _judge_by_updates(both: Comparison) -> Difference:
    why = "the ranks see other data by design" if are_ranks(both) else "the runs divide their batches differently"
    notes = [f"{why}, so only their gradients and weights are compared"]
    if parting := parting_in_updates(both):
        return replace(_difference(both, parting), notes=notes)
    found = _other_length(both) or _agreement(both)
    if found.verdict == "same":
        found = replace(found, reason=f"the gradients and weights agree {_how_closely(both)} in every step")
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
    if _evaluates_checkpoint(both) or any(flow.trace.has_gaps for flow in both.flows):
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


def _other_length(both: Comparison) -> Difference | None:
    """One run went on training after the other had ended."""
    a, b = both.flows
    ends = {flow: _last_update(both, flow) for flow in both.flows}
    if ends[a] == ends[b] or _evaluates_checkpoint(both) or any(flow.trace.has_gaps for flow in both.flows):
        return None
    short, long = sorted(both.flows, key=ends.__getitem__)
    agreed = _agreement(both).reason
    if not short.trace.complete:
        return Difference("unknown", "incomplete", f"{agreed}; but the trace of {short.label} is cut short there")
    passes = [len(flow.marked(Role.LOSS)[0]) for flow in (short, long)]
    if ends[short] == both.side(short).step.min() and passes[0] >= passes[1] > 1:
        return _all_in_one_step(both, short, agreed)
    error = f" with {short.trace.notes.end.error}" if short.trace.notes.end.error else ""
    more = plural(ends[long] - ends[short], "more step")
    reason = f"another length: {short.label} ends{error} where {long.label} runs {more}; until then {agreed}"
    nodes = {short: len(short) - 1, long: int(np.argmax(both.side(long).step > ends[short]))}
    return Difference("different", "length", reason, a.place(nodes[a]), b.place(nodes[b]))


def _evaluates_checkpoint(both: Comparison) -> bool:
    """One run does not train, and starts from weights that the other has reached by training."""
    return any(
        not flow.in_phase("backward").any() and not both.side(both.other(flow)).compared[0] for flow in both.flows
    )


def _all_in_one_step(both: Comparison, flow: Flow, agreed: str) -> Difference:
    """A run has all the other's backward passes, and no optimizer's update to end a step."""
    start = int(flow.in_phase("backward").argmax())
    if flow.any_result(flow.is_state & (flow.flags & WRITTEN > 0))[start:][~flow.in_model[start:]].any():
        reason = f"{agreed}; but the steps of {flow.label} could not be told apart, so only its first was compared"
        return Difference("unknown", "uncounted-steps", reason)
    nodes = both.in_order(flow, start, int(both.other(flow).in_phase("optimizer").argmax()))
    reason = f"another update: {flow.label} runs its backward passes, and never changes a parameter"
    return _difference(both, Parting(*nodes, "update", reason, "call optimizer.step() after each backward pass"))


def _last_update(both: Comparison, flow: Flow) -> int:
    """The last step with an update, as A counts."""
    steps = both.side(flow).step
    training = flow.in_phase("optimizer")
    return int(steps[training].max() if training.any() else steps.max())


def _agreement(both: Comparison) -> Difference:
    """No difference reaches an outcome. Whether the runs are the same depends on how much the traces show."""
    pairs = plural(int(np.count_nonzero(both.a.row[both.paired] >= 0)), "paired op")
    where = f"{pairs} of {_steps(both.a.step[both.paired])}"
    if not both.evidence.exact:
        within = f" beyond {both.tolerance}" if both.tolerance else ""
        reason = (
            f"no difference{within} shows in the norms of the {where}, "
            "nor in the digests of inputs and initial weights; "
            "but norms cannot show a sign flip, a transpose or a change in the last bits"
        )
        return Difference("unknown", "weak-evidence", reason)
    unread = (both.match == Match.UNSEEN) & both.a.any_result(both.a.floating & ~both.a.blank)
    if unseen := int(np.count_nonzero(unread & ~both.a.any_result(both.a.used))):
        reason = f"no difference shows in the {where}, but {unseen:,} of them have results that could not be read"
        return Difference("unknown", "unreadable", reason)
    how = _how_closely(both)
    if passing := int(both.differs.sum()):
        reason = f"the runs' results agree {how}; {passing:,} of the {where} differ on the way, to no effect"
    else:
        reason = f"the runs agree {how} in all {where}"
    if not all(flow.trace.complete for flow in both.flows):
        return Difference("unknown", "incomplete", f"{reason}, as far as the traces go")
    return Difference("same", "same", reason)


def _how_closely(both: Comparison) -> str:
    return f"within {both.tolerance} (by norm, range and mean)" if both.tolerance else "bit for bit"


def _steps(steps: Column) -> str:
    first, last = int(steps.min()), int(steps.max())
    return f"step {first}" if first == last else f"steps {first} to {last}"
