"""A trace at a glance."""

import os
from collections import Counter

import numpy as np

from eagerdbg.trace.model import Json
from eagerdbg.trace.trace import Trace

_SUMMED = ("executions", "nonfinite_executions")
_LISTED = ("process", "rank", *_SUMMED, "steps", "complete", "error", "path")


def overview(*traces: Trace) -> Json:
    """What `info --json` prints. Of several processes, the executions are summed and the steps are the longest's."""
    processes = [_of_process(trace) for trace in traces]
    if len(traces) == 1:
        return processes[0]
    op_types: Counter[str] = sum((Counter(each["op_types"]) for each in processes), Counter())
    busiest = max(processes, key=lambda each: each["executions"])
    return {
        **{key: value for key, value in busiest.items() if key not in ("rank", "process")},
        **{key: sum(each[key] for each in processes) for key in _SUMMED},
        **{key: max(each[key] for each in processes) for key in ("steps", "seconds")},
        "has_gaps": any(trace.has_gaps for trace in traces),
        "complete": all(trace.complete for trace in traces),
        "op_types": dict(op_types.most_common()),
        "path": os.path.commonpath([trace.folder for trace in traces]),
        "error": next((each["error"] for each in processes if each["error"]), None),
        "losses": [loss for trace in traces for loss in trace.labelled_losses],
        "processes": [{key: each[key] for key in _LISTED if key in each} for each in processes],
    }


def _of_process(trace: Trace) -> Json:
    times = trace.ops["time"]
    return {
        "executions": len(trace),
        "steps": count_steps(trace),
        "complete": trace.complete,
        "op_types": dict(count_op_types(trace).most_common()),
        "nonfinite_executions": int(np.count_nonzero(trace.ops["flags"])),
        **trace.labels,
        "path": str(trace.folder),
        "program": trace.header.program,
        "mode": trace.mode.value,
        "format_version": None if trace.translated else trace.header.format_version,
        "seconds": float(times[-1]) - float(times[0]) if len(trace) else 0.0,
        "error": trace.notes.end.error or None,
        "losses": trace.losses,
        "has_gaps": trace.has_gaps,
        "graphs": {graph.graph_id: graph.name for graph in trace.notes.graphs},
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
    starts = trace.step_starts
    if len(starts) > 1 and _ends_after_training(trace, int(starts[-1])):
        starts = starts[:-1]
    return len(np.unique(trace.ops["step"][starts]))


def _ends_after_training(trace: Trace, last_start: int) -> bool:
    """Whether the run trains, but not in its last step. A step that ran as one graph shows it only by its loss."""
    noted = trace.tables["steps"]
    steps = set(noted["step"][noted["flags"] != 0].tolist())
    sites = {site.id for site in trace.notes.sites if site.phase in ("backward", "optimizer")}
    last_step, last_sites = int(trace.ops["step"][last_start]), np.unique(trace.ops["site"][last_start:]).tolist()
    return bool(steps or sites) and last_step not in steps and sites.isdisjoint(last_sites)
