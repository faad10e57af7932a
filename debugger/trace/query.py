"""Selects executions. Each filter is decided once for each site or spec, then applied to whole columns."""

import fnmatch
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import PurePath

import numpy as np

from eagerdbg.errors import EagerdbgError
from eagerdbg.log.layout import PHASES
from eagerdbg.trace.columns import Column
from eagerdbg.trace.model import Execution, Json, Site
from eagerdbg.trace.trace import Trace
from eagerdbg.vocabulary import common_name


@dataclass(frozen=True)
class Filters:
    op: str | None = None
    device: str | None = None
    graph: str | None = None
    module: str | None = None
    file: str | None = None
    step: str | int | None = None
    phase: str | None = None
    nonfinite: bool = False


def select(trace: Trace, filters: Filters) -> Column:
    """The rows of `trace.ops` that pass every filter."""
    keep = np.ones(len(trace), bool)
    if tests := list(_site_tests(filters)):
        keep &= rows_at_sites(trace, lambda site: all(test(site) for test in tests))
    if filters.step is not None:
        first, end = parse_steps(str(filters.step))
        keep &= (trace.ops["step"] >= first) & (trace.ops["step"] < end)
    if filters.nonfinite:
        keep &= trace.ops["flags"] != 0
    if filters.device is not None:
        keep &= _on_device(trace, filters.device.lower())
    return np.flatnonzero(keep)


def rows_at_sites(trace: Trace, test: Callable[[Site], bool]) -> Column:
    """A mask over `trace.ops`."""
    return np.isin(
        trace.ops["site"], [number for number in trace.catalog.site_messages if test(trace.catalog.site(number))]
    )


def parse_steps(text: str) -> tuple[int, int]:
    """`7`, or `A:B` with B excluded and either side optional."""
    match = re.fullmatch(r"(\d{1,9})|(\d{0,9}):(\d{0,9})", re.sub(r"\s", "", text))
    if not match:
        raise EagerdbgError(f"{text!r} is not a step or a range of steps such as 10:20")
    if match[1]:
        return int(match[1]), int(match[1]) + 1
    return int(match[2] or 0), int(match[3] or 2**32 - 1)


def _site_tests(filters: Filters) -> Iterable[Callable[[Site], bool]]:
    if op := filters.op:
        yield lambda site: site.name == common_name(op)
    if graph := filters.graph:
        yield lambda site: site.graph_id == graph
    if module := filters.module:
        yield lambda site: any(fnmatch.fnmatchcase(site.stack.module, form) for form in (module, f"{module}.*"))
    if file := filters.file:
        yield lambda site: any(
            frame and PurePath(frame.file).match(file) for frame in (site.stack.user_frame, site.stack.model_frame)
        )
    if filters.phase:
        phase = filters.phase.lower()
        if phase not in PHASES:
            raise EagerdbgError(f"unknown phase {filters.phase!r}: choose from {', '.join(PHASES)}")
        yield lambda site: site.phase == phase


def _on_device(trace: Trace, device: str) -> Column:
    specs = [
        number
        for number, spec in trace.catalog.specs.items()
        if device in (spec.device.lower(), spec.device.lower().partition(":")[0], str(spec.device_id))
    ]
    return np.isin(trace.ops["index"], trace.tensors["producer"][np.isin(trace.tensors["spec"], specs)])


def execution_json(trace: Trace, execution: Execution) -> Json:
    """A row of `query --json`."""
    outputs = [trace.tensor(number) for number in execution.outputs]
    return {
        **execution.as_json(),
        "graph_id": execution.site.graph_id,
        "input_tensor_ids": list(execution.inputs),
        "output_tensor_ids": list(execution.outputs),
        "output_tensor_device_ids": [tensor.spec.device_id for tensor in outputs],
        "forward_index": execution.forward,
        "nonfinite": bool(execution.flags),
    }
