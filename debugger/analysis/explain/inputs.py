"""Causes that no arithmetic made: bad data, markers of missing values that leak, and memory never written."""

import math

from eagerdbg.analysis.explain.findings import Cause, Reason
from eagerdbg.analysis.explain.harm import Harm
from eagerdbg.analysis.explain.lineage import Lineage
from eagerdbg.analysis.explain.markers import is_looked_for
from eagerdbg.analysis.explain.route import Hop, until_mixed
from eagerdbg.analysis.explain.scans import row_from, rows_named, spoiled_derivative
from eagerdbg.analysis.explain.scene import Scene
from eagerdbg.analysis.explain.sources import holds_truth_values, line_that_made
from eagerdbg.analysis.places import Place, place_of
from eagerdbg.analysis.wording import UNINITIALISED_FIX, op_phrase
from eagerdbg.families import ELEMENTWISE, ENTRIES, MOVES
from eagerdbg.log.layout import BLANK, KIND_NAMES, NAN, Arrival
from eagerdbg.trace.model import Execution, Tensor
from eagerdbg.trace.trace import Trace


def _cause_at(trace: Trace, tensor: Tensor, reason: Reason) -> Cause | None:
    place = place_of(trace, tensor)
    return Cause(place, *reason) if place else None


def allocation_of(trace: Trace, tensor: Tensor) -> Tensor | None:
    """If some of the tensor's memory has never been written."""
    if tensor.sighting is None or tensor.sighting.arrival not in (Arrival.UNWRITTEN, Arrival.DERIVED):
        return None
    first = trace.tensor(tensor.sighting.parents[0]) if tensor.sighting.parents else tensor
    return first if first.flags & BLANK or tensor.sighting.arrival is Arrival.UNWRITTEN else None


def uninitialised(trace: Trace, tensor: Tensor) -> Cause | None:
    allocation = allocation_of(trace, tensor) or tensor
    held = tensor.health if tensor.nonfinite else "leftover numbers"
    text = (
        f"uninitialised memory: {trace.name_of(tensor) or f'this {allocation.spec} tensor'} is allocated here and "
        f"not fully written, and holds {held} when it is read at {line_that_made(trace, tensor)}"
    )
    return _cause_at(trace, allocation, Reason("uninitialised", text, UNINITIALISED_FIX))


def from_the_data(lineage: Lineage, harm: Harm, hops: list[Hop]) -> Cause | None:
    trace, origin = lineage.trace, lineage.trace.tensor(harm.blame.origin)
    return (
        _negative_determinant(trace, hops)
        or _marker_leaked(lineage, origin, hops)
        or _bad_data(trace, origin, harm, hops)
    )


def _negative_determinant(trace: Trace, hops: list[Hop]) -> Cause | None:
    """`logdet` is `slogdet` and then a constant NaN, selected where the sign is negative."""
    if not hops:
        return None
    filled = hops[0].execution
    row = row_from(trace, filled.index)
    for execution in map(trace.execution_at, rows_named(trace, ("slogdet",), max(row - 4, 0), row).tolist()):
        if execution.site.stack.frames == filled.site.stack.frames:
            text = "log of a negative number: the determinant is negative"
            fix = "use slogdet for the log of its magnitude, or make the matrix positive definite"
            return Cause(Place.of(execution), "log-of-negative", text, fix)
    return None


def _marker_leaked(lineage: Lineage, origin: Tensor, hops: list[Hop]) -> Cause | None:
    """The program knows that values are missing, and deals with them in a way that does not work."""
    trace, early = lineage.trace, until_mixed(hops)
    missing = f"the data from {line_that_made(trace, origin)} holds {origin.health if origin.spec.size > 1 else 'NaNs'}"
    for hop in early:
        if hop.execution.site.derivative and hop.tensor.id != origin.id:
            return _masked_too_late(hop.execution, missing)
        if hop.execution.site.name == "mul" and hop.kind == NAN and _multiplies_by_mask(trace, hop):
            text = f"0 * NaN is NaN: {missing}, and multiplying by a mask does not remove them"
            fix = "replace the missing values before they are used (nan_to_num or where), or index with the mask"
            return Cause(Place.of(hop.execution), "masked-by-multiplying", text, fix)
    if not early or not early[-1].blame.spread or not is_looked_for(lineage, origin, early[-1].execution.index):
        return None
    mixer = early[-1].execution
    if hops[-1].blame.revived and (backward := spoiled_derivative(trace, mixer)):
        return _masked_too_late(backward, missing)
    text = f"{missing}. The program leaves them out elsewhere, but {op_phrase(mixer.site)} takes them in"
    fix = "replace or drop the missing values before this op, or use a form that skips them, such as nanmean"
    return Cause(Place.of(mixer), "missing-values-mixed", text, fix)


def _masked_too_late(backward: Execution, missing: str) -> Cause:
    text = f"0 * NaN: {missing}. The loss leaves those out, but {op_phrase(backward.site)} multiplies by them"
    fix = "replace or drop the missing values before this op (nan_to_num, or index with the mask), not after it"
    return Cause(Place.of(backward), "masked-too-late", text, fix)


def _multiplies_by_mask(trace: Trace, hop: Hop) -> bool:
    for operand in map(trace.tensor, hop.execution.inputs):
        kept = (hop.tensor.spec.size - hop.tensor.counts.nan) * operand.spec.size / max(hop.tensor.spec.size, 1)
        zero_where_missing = kept > 1 and math.isclose(operand.norm * operand.norm, kept, rel_tol=1e-6)
        if not operand.nonfinite and (zero_where_missing or holds_truth_values(trace, operand)):
            return True
    return False


def _unfilled_on_a_device(trace: Trace, tensor: Tensor) -> Cause | None:
    """Unless it waits for the device, the recorder cannot see whether a custom kernel has filled an allocation."""
    parents = tensor.sighting.parents if tensor.sighting and tensor.sighting.arrival is Arrival.CHANGED else ()
    is_unseen = tensor.uncounted or not ("cpu" in tensor.spec.device.lower() or trace.mode.profiles)
    if not parents or not is_unseen or not (allocation := trace.tensor(parents[0])).flags & BLANK:
        return None
    read = f"holds {tensor.health} when it is read at {line_that_made(trace, tensor)}"
    text = f"this {allocation.spec} tensor is allocated here, no recorded op writes all of it, and it {read}"
    if len(parents) > 1:  # Ops fill it, and have left a part out.
        return _cause_at(trace, allocation, Reason("uninitialised", f"uninitialised memory: {text}", UNINITIALISED_FIX))
    fix = f"if a custom kernel fills it, look for the fault there; if not, {UNINITIALISED_FIX}"
    return _cause_at(trace, allocation, Reason("unseen-write", text, fix))


def _bad_data(trace: Trace, origin: Tensor, harm: Harm, hops: list[Hop]) -> Cause | None:
    producer, kind = trace.producer(origin), KIND_NAMES[harm.blame.kind]
    what = f"{trace.name_of(origin) or (origin.spec if origin.spec.shape_known else 'it')} holds {origin.health}"
    if unfilled := _unfilled_on_a_device(trace, origin):
        return unfilled
    if origin.sighting and origin.sighting.arrival is Arrival.CHANGED:
        text = f"{what}, written by code that dispatches no op, such as a custom kernel or NumPy through shared memory"
        return _cause_at(trace, origin, Reason("unseen-write", text, f"look for the {kind} in the code that fills it"))
    if producer and producer.site.name not in ENTRIES:
        text = f"{op_phrase(producer.site)} is given a Python number that is NaN, and nothing removes it later"
        fix = "check how that number is computed"
        if producer.site.phase == "optimizer":
            fix = "check the learning rate and its schedule, then the optimizer's other settings"
        elif producer.site.name not in ELEMENTWISE:
            fix = "if it marks missing values, replace or drop them before they are used; if not, " + fix
        return _cause_at(trace, origin, Reason("nan-argument", text, fix))
    text = f"the data is already bad when it enters: {what}"
    fix = f"fix the code or the file that makes it (a 0/0 in scaling, a missing value), or drop or replace the {kind}s"
    if harm.mark.name and all(hop.execution.site.name in MOVES | ENTRIES | {"cast"} for hop in hops):
        text = f"{harm.mark.name} is loaded from values that are already bad: {what}"
        fix = "check the checkpoint, or load an earlier one"
    elif producer and not _has_numpy_ops(trace):
        fix += ". If your NumPy code computes it, `run --framework numpy` finds that line"
    place = place_of(trace, origin)
    scene = Scene(trace, producer, origin, harm.blame.kind) if producer else None
    if scene and scene.positions and origin.spec.size > 1:
        text += f", {'the first at' if scene.count > 1 else 'at'} {list(scene.positions[0])}"
    return Cause(place.in_phase("data"), "bad-data", text, fix) if place else None


def _has_numpy_ops(trace: Trace) -> bool:
    return any(site.op_type.startswith(("numpy.", "pandas.")) for site in trace.catalog.site_messages.values())
