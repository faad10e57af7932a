"""One execution in full: its operands and where they came from, its results and who used them."""

import math
from collections.abc import Sequence

from eagerdbg.log.layout import CHECKED, KIND_NAMES, NAN, NEG_INF, NONFINITE, POS_INF, VIEW, WRITTEN, Arrival
from eagerdbg.trace.model import Json, Tensor
from eagerdbg.trace.rows import execution_json
from eagerdbg.trace.trace import Trace

LISTED_CONSUMERS = 20
SOURCE_CONTEXT = 3

ARRIVALS = {
    Arrival.ENTERED: "came from outside the recording",
    Arrival.DERIVED: "another view of a storage, or one that was written through a view",
    Arrival.CHANGED: "written by something that is not an op",
    Arrival.UNWRITTEN: "allocated and never written",
    Arrival.CARRIED: "made in a part of the run that is not in the trace",
    Arrival.RECEIVED: "filled by a collective",
}


def inspect(trace: Trace, index: int) -> Json:
    """What `show --json` prints."""
    execution = trace.execution(index)
    site, forward = execution.site, trace.forward_of(execution)
    frame = site.stack.user_frame
    lines = list(enumerate(trace.catalog.source(frame.file), 1))
    nearby = lines[max(frame.line - 1 - SOURCE_CONTEXT, 0) : frame.line + SOURCE_CONTEXT]
    return {
        **execution_json(trace, execution),
        "thread": site.thread,
        "arguments": trace.arguments(execution),
        "error": trace.failure(index),
        "forward": forward and forward.as_json(),
        "operands": [_with_origin(trace, trace.tensor(number)) for number in execution.inputs],
        "results": [_with_consumers(trace, trace.tensor(number)) for number in execution.outputs],
        "stack": [frame.as_json() for frame in site.stack.frames],
        "backward_stack": [frame.as_json() for frame in site.own_stack.frames] if forward else None,
        "source": [{"line": number, "text": text} for number, text in nearby],
    }


def inspect_in_run(traces: Sequence[Trace], index: int) -> Json:
    """Each process counts its own executions. This is that of the first one that has the index."""
    holders = [trace for trace in traces if trace.row_of(index) is not None] or [max(traces, key=len)]
    return inspect(holders[0], index) | {"also_in": [trace.labels for trace in holders[1:]]}


def tensor_json(trace: Trace, tensor: Tensor) -> Json:
    known, lone = math.isfinite(tensor.norm), tensor.spec.size == 1
    profile, digest = trace.profile(tensor.id), trace.digest(tensor.id)
    return {
        "id": tensor.id,
        "name": trace.name_of(tensor) or None,
        "dtype": tensor.spec.dtype,
        "shape": list(tensor.spec.shape) if tensor.spec.shape_known else None,
        "type": str(tensor.spec),
        "device": tensor.spec.device,
        "health": tensor.health or None,
        **_counts(tensor),
        "norm": abs(tensor.norm) if known else None,
        "value": _lone_value(tensor) if lone else None,
        **{name: each for name, each in (profile._asdict() if profile else {}).items() if not math.isnan(each)},
        "digest": None if digest is None else f"{digest:016x}",
        "nonfinite": tensor.nonfinite,
        "storage": tensor.storage,
        "view": bool(tensor.flags & VIEW),
        "in_place": bool(tensor.flags & WRITTEN),
        "kept": trace.value(tensor.id) is not None,
    }


def _counts(tensor: Tensor) -> Json:
    """None where the trace does not tell: the tensor was not checked, or holds that kind but it was not counted."""
    counts: Json = {}
    for name, count, kind in zip(tensor.counts._fields, tensor.counts, KIND_NAMES, strict=True):
        known_absent = tensor.flags & (CHECKED | kind) == CHECKED
        counts[name] = count if count or known_absent else None
    return counts


def _lone_value(tensor: Tensor) -> float | None:
    by_kind = {NAN: math.nan, POS_INF: math.inf, NEG_INF: -math.inf}
    return by_kind.get(tensor.flags & NONFINITE, tensor.norm if math.isfinite(tensor.norm) else None)


def _with_origin(trace: Trace, tensor: Tensor) -> Json:
    producer, seen = trace.producer(tensor), tensor.sighting
    first_seen = seen and {
        "how": ARRIVALS[seen.arrival],
        "file": seen.stack.user_frame.file,
        "line": seen.stack.user_frame.line,
        "model_frame": seen.stack.model_frame and seen.stack.model_frame.as_json(),
        "step": seen.step,
        "parents": list(seen.parents),
    }
    return {**tensor_json(trace, tensor), "producer": producer and producer.as_json(), "first_seen": first_seen}


def _with_consumers(trace: Trace, tensor: Tensor) -> Json:
    rows = trace.consumers(tensor.id)
    consumers = [trace.execution_at(row).as_json() for row in rows[:LISTED_CONSUMERS]]
    return {**tensor_json(trace, tensor), "consumers": consumers, "consumer_count": len(rows)}
