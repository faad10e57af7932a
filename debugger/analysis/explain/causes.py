"""From the blame for some damage to the line that the user should change."""

from dataclasses import replace

import numpy as np

from eagerdbg.analysis.explain import inputs, masks
from eagerdbg.analysis.explain.batches import greatest_surge
from eagerdbg.analysis.explain.derivatives import BEFORE_NOT_AFTER, first_derivative, reason_in_any_phase
from eagerdbg.analysis.explain.distributions import is_in_transform
from eagerdbg.analysis.explain.divergence import runaway_cause
from eagerdbg.analysis.explain.findings import Cause
from eagerdbg.analysis.explain.harm import Harm, Harms
from eagerdbg.analysis.explain.latent import vanished_infinity, wrapped_integer
from eagerdbg.analysis.explain.overflows import find_swelling, with_source_of_size
from eagerdbg.analysis.explain.reasons import SINGULAR_MATRIX_FIX
from eagerdbg.analysis.explain.route import Hop, hops_to
from eagerdbg.analysis.explain.runaway import find_runaway
from eagerdbg.analysis.explain.scans import flags_of, row_from, rows_named, spoiled_derivative
from eagerdbg.analysis.explain.scene import Scene
from eagerdbg.analysis.explain.sources import line_that_made
from eagerdbg.analysis.places import Place, place_of
from eagerdbg.analysis.wording import line_of, op_at_line, op_phrase
from eagerdbg.blame import Source, most_suspect
from eagerdbg.families import EXPONENTIALS, LOGARITHMS, is_single_op
from eagerdbg.log.layout import INF, NAN, Arrival, Role
from eagerdbg.trace.model import Execution
from eagerdbg.trace.trace import Trace

_READS_EXAMINED = 32
_MAX_DETOURS = 16  # Causes behind causes, as through a Python number or nan_to_num.
_INPUTS_EXAMINED = 16
_AT_ZERO = ("division-by-zero", "zero-over-zero", "log-of-zero")
_BELOW_ZERO = ("log-of-negative", "power-of-negative", "root-of-negative")


def find_cause(harms: Harms, harm: Harm, detours: int = _MAX_DETOURS) -> Cause | None:
    """None when it lies in a part of the run that the trace lacks."""
    trace, blame = harms.trace, harm.blame
    origin = trace.tensor(blame.origin)
    if blame.source is Source.UNKNOWN:
        return None
    if blame.source is Source.UNWRITTEN:
        return inputs.uninitialised(trace, origin)
    hops = hops_to(harms.lineage, harm.mark.tensor, blame)
    if blame.source is Source.COMPUTED:
        return _computed(harms, harm, hops, masks.row_masked_by_logarithm(trace, hops), detours) if hops else None
    if detours and (cause := _through_python(harms, harm, detours - 1)):
        return cause
    if blame.source is Source.DATA:
        if emptied := masks.row_masked_by_bias(origin, hops):
            return _computed(harms, harm, hops, emptied, detours)
        return inputs.from_the_data(harms.lineage, harm, hops)
    if harm.mark.tensor == origin.id and origin.sighting and origin.sighting.arrival is Arrival.CARRIED:
        return None  # An infinite loss from a step that was not recorded only looks like a mask.
    return masks.masked_entry_used(trace, origin, hops)


def _through_python(harms: Harms, harm: Harm, detours: int) -> Cause | None:
    """What looks like data or a constant may be a result that the program read out just before."""
    entry = place_of(harms.trace, harms.trace.tensor(harm.blame.origin))
    if entry is None or harm.blame.habitual:
        return None
    for read in harms.reads_before(entry.index, _READS_EXAMINED):
        fits = harm.blame.kind == NAN or harms.trace.tensor(read.mark.tensor).flags & INF
        recent = read.mark.step >= entry.step - 1 or (harm.blame.kind == NAN and entry.site.phase != "data")
        if fits and recent and not read.blame.habitual and (cause := find_cause(harms, read, detours)):
            out, back = line_of(read.mark.stack), line_of(entry.site.stack)
            return cause.adding(f". It leaves as a Python value at {out}, and seems to come back at {back}")
    return None


def _computed(harms: Harms, harm: Harm, hops: list[Hop], emptied: Hop | None, detours: int) -> Cause | None:
    """If the origin turns out to be a mask, `emptied` is the op in which it left a row empty."""
    trace, blame = harms.trace, harm.blame
    culprit, mask = (emptied, blame.origin) if emptied else (hops[0], blame.mask)
    scene = Scene(trace, culprit.execution, culprit.tensor, culprit.kind)
    if blame.mask and (earlier := masks.spread_earlier(harms.lineage, scene, mask)):
        return earlier
    cause = Cause(Place.of(scene.execution), *reason_in_any_phase(scene), scene.elements(), _samples(scene))
    if behind := _failed_factorisation(scene) or _behind_underflow(scene, cause):
        return behind
    if detours and (behind := _behind_vanished_infinity(harms, harm, scene, cause, detours - 1)):
        return behind
    if cause.kind in (*_AT_ZERO, *_BELOW_ZERO) and (behind := wrapped_integer(scene, cause.kind in _BELOW_ZERO)):
        return behind
    if first := first_derivative(scene):  # The ops that it is made of are nothing that the user wrote.
        site = replace(cause.place.site, derivative=first.site.derivative)
        return replace(cause, place=replace(cause.place, site=site), elements=())
    if cause.kind == "overflow":
        cause = _behind_overflow(harms, harm, scene, cause, detours)
        if cause.place.index != scene.execution.index:
            return cause
    if scene.execution.site.graph_id and cause.kind in ("overflow", "undefined") and not is_single_op(scene.name):
        return _inside_graph(scene, cause)
    if scene.execution.site.phase == "forward" and (_works_on_a_gradient(scene) or _rewrites_weights(harm, hops)):
        cause = replace(cause, place=cause.place.in_phase("optimizer"))
    cause = _with_rewrite(scene, cause)
    if mask:
        cause = cause.adding(f"; the mask is written at {line_that_made(trace, trace.tensor(mask))}")
    revival = next((hop for hop in hops if hop.tensor.id == blame.revived and hop.execution.site.derivative), None)
    if revival and not cause.place.site.derivative and _finite_loss_between(trace, scene.execution, revival.execution):
        return _discarded(trace, cause, scene.execution, revival)
    return cause


def _with_rewrite(scene: Scene, cause: Cause) -> Cause:
    from eagerdbg.analysis.lint import suggest_rewrite  # It loads the engine, which a healthy run has no use for.

    found = suggest_rewrite(scene.trace, scene.execution)
    if found is None or is_in_transform(scene.execution.site.stack):
        return cause
    if (found.rule, cause.kind) == ("hypot", "infinite-gradient"):
        return cause  # The gradient of hypot has the same pole.
    # Neither a stable softmax nor expm1 helps where the whole row is masked, or the exponent is exactly 0.
    offers_both = found.kind == "changes" or cause.kind == "fully-masked-row" or found.rule == "log1m-exp"
    other = f"; or {cause.fix}" if offers_both else ""
    return replace(cause, fix=f"write `{found.pattern}` as `{found.fix}`{other}", rule=found.rule)


def _finite_loss_between(trace: Trace, first: Execution, last: Execution) -> bool:
    marks = trace.tables["marks"]
    losses = marks["id"][(marks["role"] == Role.LOSS) & (marks["index"] > first.index) & (marks["index"] <= last.index)]
    return len(losses) > 0 and not flags_of(trace, losses).any()


def _discarded(trace: Trace, cause: Cause, origin: Execution, revival: Hop) -> Cause:
    """The forward pass threw the value away, so the user first sees it in a gradient."""
    backward: Execution | None = revival.execution
    if revival.execution.site.stack.user_frame != origin.site.stack.user_frame:
        backward = spoiled_derivative(trace, origin)
    user = op_phrase(backward.site) if backward else op_at_line(revival.execution.site)
    return replace(
        cause,
        place=Place.of(backward) if backward else cause.place,
        reason=f"{cause.reason}. The forward pass discards or absorbs it, but {user} uses it all the same",
        fix=cause.fix if cause.rule else f"{cause.fix}. {BEFORE_NOT_AFTER}",
    )


def _behind_overflow(harms: Harms, harm: Harm, scene: Scene, cause: Cause, detours: int) -> Cause:
    """What made the operands so large, where the trace shows that."""
    trace, swelling = harms.trace, find_swelling(scene)
    effect = f"{op_at_line(scene.execution.site)} overflows"
    last = swelling.tensors[-1] if swelling.tensors else None
    if last and inputs.allocation_of(trace, last) and (unwritten := inputs.uninitialised(trace, last)):
        return unwritten.adding(f"; then {effect}")
    first = swelling.producers[-1] if swelling.producers else None
    if first and detours and (found := _behind_nan_to_num(harms, harm, first, detours - 1)):
        return found.adding(f". {op_at_line(first.site)} turns inf into the largest number, and {effect}")
    # After an exponential every rise looks sudden, so the growth is judged by what went into it.
    exponential = next((each for each in swelling.producers if each.site.name in EXPONENTIALS), None)
    surge = greatest_surge(trace, [scene.execution, *swelling.producers])
    if runaway := find_runaway(trace, exponential or scene.execution, surge):
        return runaway_cause(trace, runaway, effect, scene.execution.step)
    if surge and surge.is_outlier:
        size = f"{surge.ratio:.3g} times as large as any before"
        cause = cause.adding(f"; in this step the data at {line_of(surge.stack)} is {size}")
        return replace(cause, fix=f"{cause.fix}. If that is a bad sample, clip it or drop it")
    return with_source_of_size(scene, cause, swelling)


def _behind_underflow(scene: Scene, cause: Cause) -> Cause | None:
    """Runaway weights drive an exponential to 0 as readily as to infinity."""
    if cause.kind not in _AT_ZERO or scene.execution.site.phase != "forward":
        return None
    makers = scene.makers(scene.critical, depth=3)
    exponential = next((each for each in makers if each.site.name in EXPONENTIALS), None)
    if exponential and (runaway := find_runaway(scene.trace, exponential, greatest_surge(scene.trace, [exponential]))):
        return runaway_cause(scene.trace, runaway, f"{op_at_line(exponential.site)} underflows to 0", exponential.step)
    return None


def _behind_vanished_infinity(harms: Harms, harm: Harm, scene: Scene, cause: Cause, detours: int) -> Cause | None:
    """Dividing by a norm that has overflowed gives zeros, which are finite until something divides by them."""
    if cause.kind not in (*_AT_ZERO, "infinite-gradient") or not (found := vanished_infinity(harms.lineage, scene)):
        return None
    earlier = find_cause(harms, Harm(harm.mark._replace(tensor=found.tensor.id, name=""), found.blame), detours)
    absorber, failing = op_at_line(found.absorber.site), op_at_line(scene.execution.site)
    return earlier and earlier.adding(f". Then {absorber} turns the infinity into 0, on which {failing} fails")


def _failed_factorisation(scene: Scene) -> Cause | None:
    """`cholesky_ex` does not raise. It leaves finite rubbish, with a diagonal element that is not positive."""
    if scene.name not in LOGARITHMS | {"cholesky_solve", "cholesky_inverse", "solve_triangular"}:
        return None
    for maker in (*scene.makers(0, depth=1), *scene.makers(1, depth=1)):
        row = row_from(scene.trace, maker.index)
        if maker.site.name == "cholesky_ex" and not len(rows_named(scene.trace, ("check_errors",), row, row + 2)):
            text = (
                "the matrix is not positive definite. cholesky_ex says so only in its `info` result, "
                f"and {op_at_line(scene.execution.site)} fails on the factor that it leaves"
            )
            return Cause(Place.of(maker), "singular-matrix", text, SINGULAR_MATRIX_FIX)
    return None


def _behind_nan_to_num(harms: Harms, harm: Harm, execution: Execution, detours: int) -> Cause | None:
    """The cause of the infinity that this op replaced, if it is one that does so."""
    if execution.site.name != "nan_to_num" or not execution.inputs:
        return None
    given = execution.inputs[0]
    blames = harms.lineage.blames(given)
    infinity = most_suspect(each for kind, each in blames.items() if kind & INF and each.source > Source.MASK)
    return infinity and find_cause(harms, Harm(harm.mark._replace(tensor=given, name=""), infinity), detours)


def _rewrites_weights(harm: Harm, hops: list[Hop]) -> bool:
    """As a projection after the optimizer's step does."""
    direct = all(hop.execution.site.phase == "forward" and not hop.execution.site.stack.module for hop in hops)
    return direct and harm.mark.role is Role.PARAMETER and hops[0].execution.step == harm.mark.step > 0


def _works_on_a_gradient(scene: Scene) -> bool:
    """As clipping or normalising by hand does, between the backward pass and the optimizer's step."""
    makers = [maker for argument in range(2) for maker in scene.makers(argument)]
    tensors = [*scene.operands, *(scene.trace.tensor(each) for maker in makers for each in maker.inputs[:2])]
    return any(scene.trace.name_of(tensor).endswith(".grad") for tensor in tensors)


def _inside_graph(scene: Scene, cause: Cause) -> Cause:
    text = (
        f"{scene.result.spec} comes out of compiled code ({scene.execution.site.graph_id}) holding "
        f"{scene.result.health}. That code ran as one execution, so the ops inside it are not in the trace"
    )
    return replace(cause, kind="inside-compiled-code", reason=text, fix="record with `run --eager` to see the op")


def _samples(scene: Scene) -> tuple[int, ...]:
    """Rows are samples only if the result is as long as the batch that the model was given in that step."""
    trace, execution = scene.trace, scene.execution
    rows, marks = scene.bad_rows(), trace.tables["marks"]
    if not rows or execution.site.phase == "optimizer":
        return ()
    given = marks["id"][(marks["role"] == Role.INPUT) & (marks["step"] == execution.step)]
    batches = {trace.tensor(each).spec.shape[:1] for each in np.unique(given)[:_INPUTS_EXAMINED].tolist()}
    return rows if scene.result.spec.shape[:1] in batches and not trace.name_of(scene.result) else ()
