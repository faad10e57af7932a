"""A trace at a glance."""

from collections import Counter

import numpy as np

from eagerdbg.trace.model import Json
from eagerdbg.trace.trace import Trace


def overview(trace: Trace) -> Json:
    """What `info --json` prints."""
    times = trace.ops["time"]
    return {
        "executions": len(trace),
        "steps": count_steps(trace),
        "complete": trace.complete,
        "op_types": dict(count_op_types(trace).most_common()),
        "nonfinite_executions": int(np.count_nonzero(trace.ops["flags"])),
        "path": str(trace.folder),
        "program": trace.header.program,
        "mode": trace.mode.value,
        "format_version": trace.header.format_version,
        "seconds": float(times[-1] - times[0]) if len(trace) else 0.0,
        "error": trace.notes.end.error or None,
        "losses": trace.losses,
        "settings": dict(sorted(trace.notes.settings.items())),
    }


def count_op_types(trace: Trace) -> Counter[str]:
    counts: Counter[str] = Counter()
    for number, count in zip(*np.unique(trace.ops["site"], return_counts=True), strict=True):
        site = trace.catalog.site_messages.get(number)
        counts[site.op_type if site else "<unknown>"] += int(count)
    return counts


def count_steps(trace: Trace) -> int:
    """The steps that have executions. What runs after the last update of a training run is not another step."""
    steps = trace.ops["step"]
    if not len(steps):
        return 0
    starts = np.concatenate([[0], np.flatnonzero(steps[1:] != steps[:-1]) + 1])
    training = {site.id for site in trace.notes.sites if site.phase in ("backward", "optimizer")}
    trailing = training and len(starts) > 1 and training.isdisjoint(np.unique(trace.ops["site"][starts[-1] :]).tolist())
    return len(np.unique(steps[starts[:-1] if trailing else starts]))
