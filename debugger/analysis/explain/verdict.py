"""Puts the explanation together."""

from collections.abc import Iterator
from dataclasses import replace

from eagerdbg.analysis.explain.causes import find_cause
from eagerdbg.analysis.explain.context import harmless_values
from eagerdbg.analysis.explain.distributions import in_the_users_terms
from eagerdbg.analysis.explain.failures import (
    STRUCTURAL,
    died_of_a_nan,
    died_of_an_error,
    died_of_arithmetic,
    fatal_failure,
    refused_call,
)
from eagerdbg.analysis.explain.findings import Cause, Damage, Explanation, Link
from eagerdbg.analysis.explain.harm import Harm, Harms, first_certain
from eagerdbg.analysis.explain.overwrites import MODIFIED
from eagerdbg.analysis.explain.predictions import spoiled_predictions
from eagerdbg.analysis.explain.stalls import Stall, guard_stall, scaler_stall
from eagerdbg.analysis.places import place_of
from eagerdbg.analysis.wording import line_of, op_at_line, op_phrase
from eagerdbg.blame import SAVED
from eagerdbg.log.layout import KIND_NAMES, Arrival, Role
from eagerdbg.trace.model import Mark, Tensor
from eagerdbg.trace.trace import Trace

_WHERE_BY_KIND = {"uninitialised": "memory that was never written", "inside-compiled-code": "compiled code"}
_WHERE_BY_PHASE = {"data": "the data", "optimizer": "the optimizer's update"}


def explain(trace: Trace) -> Explanation:
    failure = fatal_failure(trace)
    if not trace.mode.checks_health:
        summary = f"a {trace.mode.value} trace does not say which values are finite"
        unknown = Explanation("unknown", summary, advice="record with --mode concise-health, the default")
        failure = failure or refused_call(trace)
        return _explain_failure(trace, failure, []) if failure else unknown
    harms = Harms(trace)
    harm = harms.lasting()
    if failure and harm is None and failure.kind == "index-error":
        harm = harms.behind_indices(trace.execution(failure.place.index))
    if failure and (harm is None or failure.kind in STRUCTURAL):
        earlier = find_cause(harms, harm) if harm and harm.mark.role is not Role.FATAL else None
        notes = [f"before that, at {line_of(earlier.place.site.stack)}: {earlier.reason}"] if earlier else []
        return _explain_failure(trace, failure, notes)
    stall = scaler_stall(harms)
    if stall and (harm is None or (stall.first_step < harm.mark.step and stall.harm.mark.step <= harm.mark.step)):
        return _explain_stall(harms, stall)
    harm = _where_first_seen(harms, harm) if harm else first_certain(_passing_harms(harms))
    if harm and not harm.doubt:
        return explain_harm(harms, harm)
    if refused := refused_call(trace):
        return _explain_failure(trace, refused, [])
    if stall := guard_stall(harms):
        return _explain_stall(harms, stall)
    return _explain_doubt(harms, harm) if harm else _nothing_found(harms)


def _where_first_seen(harms: Harms, lasting: Harm) -> Harm:
    """The user may have seen the same fault in a number that was read out in an earlier step."""
    read = harms.read_out()
    if read and not read.doubt and read.mark.step < lasting.mark.step and read.blame.origin == lasting.blame.origin:
        return read
    return lasting


def _passing_harms(harms: Harms) -> Iterator[Harm]:
    """To numbers that left the computation, the plainest first."""
    if read := harms.read_out():
        yield read
    if died_of_a_nan(harms.trace) and (handed_over := harms.handed_over()):
        yield handed_over
    if spoiled := spoiled_predictions(harms):
        yield spoiled


def _explain_doubt(harms: Harms, harm: Harm) -> Explanation:
    found = explain_harm(harms, harm)
    if found.cause is None or found.damage is None:
        return found
    summary = (
        f"{KIND_NAMES[harm.blame.kind]} from {op_at_line(found.cause.place.site)} may have reached "
        f"{found.damage.what}, but {harm.doubt}"
    )
    advice = "record with --mode full-tensor, which keeps the masks" if harm.blame.doubtful else found.cause.fix
    return Explanation("unknown", summary, context=[found.cause.reason, *found.context], advice=advice, rank=found.rank)


def explain_harm(harms: Harms, harm: Harm) -> Explanation:
    trace, carriers = harms.trace, harms.lineage.path(harm.mark.tensor, harm.blame)
    path = [
        Link(place, tensor, KIND_NAMES[kind])
        for tensor, kind in carriers
        if (place := place_of(trace, trace.tensor(tensor)))
    ]
    damage = Damage(_describe(harms, harm.mark), KIND_NAMES[carriers[-1].kind], harm.mark.step, harm.mark.tensor)
    cause = find_cause(harms, harm)
    if cause is None:
        summary = f"{damage.kind} in {damage.what} in step {damage.step}, but the op that made it is not in the trace"
        advice = _how_to_record(trace, trace.tensor(harm.blame.origin), damage.step)
        return Explanation("unknown", summary, None, damage, path, list(trace.losses), advice, trace.rank)
    cause = in_the_users_terms(cause)
    first = min(cause.place.index, path[0].place.index) if path else cause.place.index
    harmless = harmless_values(harms, first, f"{line_of(cause.place.site.stack)} {cause.reason}")
    context = [*_ending(trace), *harmless, *trace.losses]
    return Explanation("fault", _headline(cause, damage), cause, damage, path, context, rank=trace.rank)


def _ending(trace: Trace) -> list[str]:
    error = trace.notes.end.error.rstrip(":.")  # Only its first line is kept, which may lead up to more.
    return [f"the run ended with {error}"] if error else []


def _how_to_record(trace: Trace, origin: Tensor, step: int) -> str:
    if origin.sighting and origin.sighting.arrival is Arrival.RECEIVED:
        return "it came from another rank: explain the folder that holds all the ranks"
    if origin.sighting is None:
        return "records are missing: record the run again"
    gaps = [gap for gap in trace.notes.gaps if gap.index <= origin.sighting.index]
    gap = max(gaps, key=lambda gap: gap.index, default=None)
    first = 0
    if gap is not None:  # A watch finds a fault within a step of its start.
        first = max(step - 1, 0) if "watch" in gap.reason else min(gap.first_step, step)
    return f"record the steps that led up to it: --steps {first}:{step + 1}"


def _headline(cause: Cause, damage: Damage) -> str:
    site = cause.place.site
    where = _WHERE_BY_KIND.get(cause.kind) or _WHERE_BY_PHASE.get(site.phase) or op_phrase(site)
    if site.phase == "backward" and not site.derivative:
        where += " during the backward pass"
    earlier = "" if cause.place.step == damage.step else f", caused in step {cause.place.step}"
    return f"{damage.kind} from step {damage.step}{earlier}, in {where}"


def _describe(harms: Harms, mark: Mark) -> str:
    if mark.role is Role.READ:
        return f"the value {'saved' if mark.name == SAVED else 'read'} at {line_of(mark.stack)}"
    others = harms.alongside(mark) if mark.name else 0
    name = f"{mark.name} and {others:,} more" if others else mark.name
    if mark.role is Role.PARAMETER and name.startswith("parameter["):  # It has only a place in an optimizer's list.
        name = name.removeprefix("parameter")
    return {
        Role.PARAMETER: f"the parameter {name}" if name else "a parameter",
        Role.BUFFER: f"the buffer {name}" if name else "a buffer",
        Role.GRADIENT: f"the gradient of {name}" if name else "a gradient",
        Role.LOSS: "the loss",
        Role.OUTPUT: "the model's output",
        Role.REJECTED: "the gradients",
        Role.FATAL: f"the value on which the program failed at {line_of(mark.stack)}",
    }.get(mark.role, f"the value read at {line_of(mark.stack)}")


def _explain_stall(harms: Harms, stall: Stall) -> Explanation:
    explanation = explain_harm(harms, stall.harm)
    if explanation.cause is None:
        return explanation
    context = [note for note in explanation.context if "loss scaler" not in note]
    return replace(explanation, summary=stall.summary, context=context)


def _explain_failure(trace: Trace, cause: Cause, context: list[str]) -> Explanation:
    summary = f"{_what_failed(trace, cause)} in step {cause.place.step}"
    return Explanation("fault", summary, cause, context=context + trace.losses, rank=trace.rank)


def _what_failed(trace: Trace, cause: Cause) -> str:
    site = cause.place.site
    if MODIFIED.search(trace.notes.end.error):
        return "the backward pass raised an error over a tensor that was changed in place"
    if cause.kind == "invalid-argument":
        return "a distribution raised an error"
    if site.op_type:
        return f"{op_phrase(site)} raised an error"
    return "the backward pass raised an error" if site.phase == "backward" else "a call raised an error"


def _nothing_found(harms: Harms) -> Explanation:
    trace = harms.trace
    context = [*_ending(trace), *harmless_values(harms)]
    if trace.losses:
        summary = f"no fault in what was recorded, but {trace.losses[0]}"
        return Explanation("unknown", summary, context=context, advice="wait for the run to end, or record it again")
    if trace.has_gaps:
        summary = "no fault in the recorded steps, but others were left out"
        advice = "record without --steps, --every, --keep-steps or --watch"
        return Explanation("unknown", summary, context=context, advice=advice)
    if not len(trace):
        advice = "check that the program uses a supported framework"
        return Explanation("unknown", "no op was recorded", context=context, advice=advice)
    if died_of_a_nan(trace) or died_of_arithmetic(trace):
        summary = "the program failed over a number, but no recorded op made a NaN or an infinity that did harm"
        advice = "follow the traceback: arithmetic on Python numbers, or in a library's own arrays, is not recorded"
        return Explanation("unknown", summary, context=context, advice=advice)
    if died_of_an_error(trace):
        summary = "no NaN or infinity did any harm, but the program failed before its end"
        return Explanation("unknown", summary, context=context, advice="follow the traceback, and record it again")
    return Explanation("healthy", "no NaN or infinity did any harm", context=context)
