"""From the blame for some damage to the line that the user should change."""

from dataclasses import replace

import numpy as np

from eagerdbg.analysis.explain.derivatives import backward_reason
from eagerdbg.analysis.explain.findings import Cause, Place
from eagerdbg.analysis.explain.growth import Runaway, find_runaway
from eagerdbg.analysis.explain.harm import Harm
from eagerdbg.analysis.explain.reasons import Reason, reason_for
from eagerdbg.analysis.explain.scene import Scene
from eagerdbg.analysis.explain.wording import line_of, number, op_phrase
from eagerdbg.blame import Blame, Source
from eagerdbg.log.layout import KIND_NAMES, Arrival, Role
from eagerdbg.trace.model import Execution, Tensor
from eagerdbg.trace.trace import Trace


def find_cause(trace: Trace, harm: Harm) -> Cause | None:
    """None when it lies in a part of the run that the trace lacks."""
    blame = harm.blame
    origin = trace.tensor(blame.origin)
    if blame.source is Source.UNKNOWN:
        return None
    if blame.source is Source.UNWRITTEN:
        return _unwritten(trace, origin)
    if blame.source is Source.MASK:
        return _mask_reached_result(trace, origin, trace.tensor(blame.picked or harm.mark.tensor))
    revival = trace.producer(trace.tensor(blame.revived)) if blame.revived else None
    if blame.source is Source.DATA:
        return _marker_leaked(trace, origin, revival) if revival else _bad_data(trace, origin, blame)
    producer = trace.producer(origin)
    return _computed(trace, Scene(trace, producer, origin, blame.kind), blame, revival) if producer else None


def place_of(trace: Trace, tensor: Tensor) -> Place | None:
    where = trace.producer(tensor) or tensor.sighting
    return Place.of(where) if where else None


def _line(trace: Trace, tensor: Tensor) -> str:
    place = place_of(trace, tensor)
    return line_of(place.site.stack) if place else "an unknown line"


def _cause(trace: Trace, tensor: Tensor, reason: Reason) -> Cause | None:
    place = place_of(trace, tensor)
    return Cause(place, *reason) if place else None


def _computed(trace: Trace, scene: Scene, blame: Blame, revival: Execution | None) -> Cause:
    execution = scene.execution
    reason = backward_reason(scene) if execution.site.phase == "backward" else reason_for(scene)
    if reason.kind == "overflow" and (runaway := find_runaway(trace, execution)):
        return _runaway(runaway, execution)
    if blame.mask:
        reason = reason._replace(text=f"{reason.text}; the mask is written at {_line(trace, trace.tensor(blame.mask))}")
    cause = Cause(Place.of(execution), *reason, scene.elements(), _samples(trace, scene))
    if revival is None:
        return cause
    # The forward pass threw the value away, so the user sees it first in a gradient.
    same_line = revival.site.stack.user_frame == execution.site.stack.user_frame
    return replace(
        cause,
        place=Place.of(revival) if same_line else cause.place,
        reason=f"{reason.text}. The forward pass discards it, but {op_phrase(revival.site)} uses it all the same",
        fix=f"{reason.fix}. Masking the result is not enough: make the input safe first",
    )


def _samples(trace: Trace, scene: Scene) -> tuple[int, ...]:
    """Rows are samples only if the result is as long as the batch that the model was given in that step."""
    marks, execution = trace.tables["marks"], scene.execution
    inputs = marks["id"][(marks["role"] == Role.INPUT) & (marks["step"] == execution.step)]
    batches = {trace.tensor(each).spec.shape[:1] for each in np.unique(inputs)[:16].tolist()}
    is_batch = scene.result.spec.shape[:1] in batches and not trace.name_of(scene.result)
    return scene.bad_rows() if is_batch and execution.site.phase != "optimizer" else ()


def _runaway(runaway: Runaway, overflow: Execution) -> Cause:
    text = (
        f"the parameters ran away: from this update to step {runaway.last_step} the norm of {runaway.name} grew from "
        f"{number(runaway.first_norm)} to {number(runaway.last_norm)}, until {op_phrase(overflow.site)} "
        f"overflowed at {line_of(overflow.site.stack)} in step {overflow.step}"
    )
    fix = "lower the learning rate; clipping the gradients and normalising the inputs help too"
    return Cause(Place.of(runaway.update), "runaway-growth", text, fix)


def _unwritten(trace: Trace, origin: Tensor) -> Cause | None:
    allocation = trace.tensor(origin.sighting.parents[0]) if origin.sighting and origin.sighting.parents else origin
    name = trace.name_of(origin) or f"this {allocation.spec} tensor"
    text = f"uninitialised memory: {name} is allocated here and not fully written, and holds {origin.health} when read at {_line(trace, origin)}"
    return _cause(trace, allocation, Reason("uninitialised", text, "initialise all of it, or allocate it with zeros"))


def _mask_reached_result(trace: Trace, mask: Tensor, picked: Tensor) -> Cause | None:
    producer = trace.producer(picked)
    op = op_phrase(producer.site) if producer else "the program"
    text = (
        f"{op} takes in a masked entry, so the infinity written on purpose at {_line(trace, mask)} reaches its result"
    )
    fix = "leave masked entries out of this op: check that no target is masked, or mask with a large finite number"
    return _cause(trace, picked, Reason("masked-entry-used", text, fix))


def _marker_leaked(trace: Trace, origin: Tensor, revival: Execution) -> Cause:
    text = (
        f"0 * NaN: the data from {_line(trace, origin)} holds {origin.health}. The forward pass masks that out only "
        f"afterwards, and {op_phrase(revival.site)} multiplies it by the masked gradient"
    )
    fix = "replace or drop the missing values before this op (nan_to_num, or index with the mask), not after it"
    return Cause(Place.of(revival), "masked-too-late", text, fix)


def _bad_data(trace: Trace, origin: Tensor, blame: Blame) -> Cause | None:
    producer, kind = trace.producer(origin), KIND_NAMES[blame.kind]
    what = f"{trace.name_of(origin) or origin.spec} holds {origin.health}"
    if origin.sighting and origin.sighting.arrival is Arrival.CHANGED:
        text = f"{what}, written by code that dispatches no op, such as a custom kernel or NumPy through shared memory"
        return _cause(
            trace, origin, Reason("unseen-write", text, f"look for the {kind} in the code that fills this buffer")
        )
    if producer and producer.site.name != "enter":
        text = f"{producer.site.name} is given a Python number that is NaN, and nothing removes it later"
        fix = "if it marks missing values, replace or drop them before they are used; if not, check how the number is computed"
        return _cause(trace, origin, Reason("nan-argument", text, fix))
    text = f"the data is already bad when it enters: {what}"
    fix = f"fix the code or the file that makes this data (a 0/0 in scaling, a missing value), or drop or replace the {kind}s"
    return _cause(trace, origin, Reason("bad-data", text, fix))
