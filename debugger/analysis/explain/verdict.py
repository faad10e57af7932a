"""Puts the explanation together."""

from dataclasses import replace

from eagerdbg.analysis.explain.causes import find_cause, place_of
from eagerdbg.analysis.explain.context import harmless_values
from eagerdbg.analysis.explain.findings import Cause, Damage, Explanation, Link
from eagerdbg.analysis.explain.harm import Harm, Harms, Stall
from eagerdbg.analysis.explain.lineage import Lineage
from eagerdbg.analysis.explain.wording import line_of, number, op_phrase, plural
from eagerdbg.log.layout import KIND_NAMES, Role
from eagerdbg.trace.model import Mark
from eagerdbg.trace.trace import Trace


def explain(trace: Trace) -> Explanation:
    if not trace.mode.checks_health:
        summary = f"a {trace.mode.value} trace does not say which values are finite"
        return Explanation("unknown", summary, advice="record with --mode concise-health, the default")
    lineage = Lineage(trace)
    harms = Harms(trace, lineage)
    harm, stall = harms.lasting(), harms.stall()
    if stall and (harm is None or (stall.first_step < harm.mark.step and stall.harm.mark.step <= harm.mark.step)):
        return _with_stall(_explain_harm(trace, harms, stall.harm), stall)
    harm = harm or harms.read_out()
    return _explain_harm(trace, harms, harm) if harm else _nothing_found(trace, harms)


def _explain_harm(trace: Trace, harms: Harms, harm: Harm) -> Explanation:
    carriers = harms.lineage.path(harm.mark.tensor, harm.blame)
    places = [(place_of(trace, trace.tensor(tensor)), tensor, KIND_NAMES[kind]) for tensor, kind in carriers]
    path = [Link(place, tensor, kind) for place, tensor, kind in places if place]
    damage = Damage(_describe(harm.mark), KIND_NAMES[carriers[-1][1]], harm.mark.step, harm.mark.tensor)
    cause = find_cause(trace, harm)
    if cause is None:
        summary = (
            f"{damage.what} is {damage.kind} in step {damage.step}, but the op that made it so is not in the trace"
        )
        advice = f"record the steps before it: --steps :{damage.step + 1}"
        return Explanation("unknown", summary, None, damage, path, list(trace.losses), advice, trace.rank)
    first = min(cause.place.index, path[0].place.index)
    skips = {step for step in harms.skipped_steps if step < harm.mark.step and harm.mark.role is not Role.REJECTED}
    context = (
        []
        if harm.mark.role is Role.REJECTED
        else harmless_values(trace, harms.lineage, first, skips, line_of(cause.place.site.stack))
    )
    return Explanation("fault", _headline(cause, damage), cause, damage, path, context + trace.losses, rank=trace.rank)


def _headline(cause: Cause, damage: Damage) -> str:
    site = cause.place.site
    where = {"data": "in the data", "optimizer": "in the optimizer's update"}.get(site.phase, f"in {op_phrase(site)}")
    if cause.place.step == damage.step:
        return f"{damage.kind} from step {damage.step}, {where}"
    return f"{damage.kind} from step {damage.step}, caused in step {cause.place.step}, {where}"


def _describe(mark: Mark) -> str:
    return {
        Role.PARAMETER: f"the parameter {mark.name}",
        Role.BUFFER: f"the buffer {mark.name}",
        Role.GRADIENT: f"the gradient of {mark.name}",
        Role.LOSS: "the loss",
        Role.REJECTED: "the gradients",
        Role.FATAL: f"the value on which the program failed at {line_of(mark.stack)}",
    }.get(mark.role, f"the value read at {line_of(mark.stack)}")


def _with_stall(explanation: Explanation, stall: Stall) -> Explanation:
    if explanation.cause is None:
        return explanation
    summary = (
        f"training has stalled: from step {stall.first_step} the loss scaler skipped {plural(stall.skips, 'update')}, "
        f"and its scale went from {number(stall.first_scale)} to {number(stall.last_scale)}"
    )
    return replace(explanation, summary=summary)


def _nothing_found(trace: Trace, harms: Harms) -> Explanation:
    context = harmless_values(trace, harms.lineage, None, harms.skipped_steps, spare="\n")
    if trace.losses:
        summary = f"no fault in what was recorded, but {trace.losses[0]}"
        return Explanation("unknown", summary, context=context, advice="wait for the run to end, or record it again")
    if trace.notes.gaps or trace.header.first_index:
        summary = "no fault in the recorded steps, but others were left out"
        return Explanation(
            "unknown", summary, context=context, advice="record without --steps, --every or --keep-steps"
        )
    if not len(trace):
        return Explanation("unknown", "no op was recorded", advice="check that the program uses a supported framework")
    return Explanation("healthy", "no NaN or infinity did any harm", context=context)
