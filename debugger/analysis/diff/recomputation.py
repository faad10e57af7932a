"""Activation checkpointing runs a part of the forward pass again, and relies on it doing just the same."""

from collections.abc import Callable
from itertools import takewhile

import numpy as np

from eagerdbg.analysis.diff.comparison import Comparison
from eagerdbg.analysis.diff.draws import is_draw
from eagerdbg.analysis.diff.evidence import Match
from eagerdbg.analysis.diff.findings import Parting
from eagerdbg.analysis.diff.flow import Flow
from eagerdbg.analysis.diff.keys import take_or
from eagerdbg.analysis.diff.phrases import op_at
from eagerdbg.log.layout import VIEW, WRITTEN
from eagerdbg.trace.columns import Column
from eagerdbg.trace.model import Frame, Site

_DRAW_FIX = "leave preserve_rng_state on, and draw from a generator of your own only outside the checkpoint"
_WRITE_FIX = "keep layers that update a buffer, such as BatchNorm, outside the checkpoint"
_OPERAND_FIX = "hand the function all that changes as arguments: a lambda made in a loop sees only the last turn"


def unfaithful_recomputation(both: Comparison, parting: Parting) -> Parting | None:
    """For runs that part during a backward pass. It names the op's first run, whose stack leads to the checkpoint."""
    for flow, node in ((both.a, parting.a), (both.b, parting.b)):
        is_inside = _is_recomputed(flow.site(node))
        if flow.site(node).phase != "backward" and not is_inside:
            continue
        first, again = (_computing(flow, test, flow.step[node]) for test in (_is_first_run, _is_recomputed))
        again = again if is_inside else again[again < node]  # Ops that one run has to itself part at their first.
        if (departure := _first_departure(both, flow, first, again)) is None:
            continue
        # Two dropout masks may have the same norm, so that only the op which applies them shows it.
        same_call = (each for each in again.tolist() if flow.site(each).stack is flow.site(departure).stack)
        departure = next((each for each in same_call if each <= departure and is_draw(flow.site(each))), departure)
        if (twin := _first_run_of(flow, departure, first)) is not None:
            return Parting(*both.in_order(flow, twin, both.counterpart(flow, twin)), *_why(flow, twin, departure))
    return None


def _is_checkpoints(frame: Frame) -> bool:
    return frame.file.endswith("torch/utils/checkpoint.py")


def _is_recomputed(site: Site) -> bool:
    functions = {frame.function for frame in site.stack.frames if _is_checkpoints(frame)}
    return site.phase == "forward" and not functions.isdisjoint({"backward", "recompute_fn"})


def _is_first_run(site: Site) -> bool:
    return site.phase == "forward" and any(map(_is_checkpoints, site.stack.frames)) and not _is_recomputed(site)


def _computing(flow: Flow, test: Callable[[Site], bool], step: int) -> Column:
    nodes = np.flatnonzero(flow.by_site(test) & (flow.step == step) & (flow.result_count > 0))
    results = flow.first_result[nodes]
    return nodes[(flow.flags[results] & VIEW == 0) & ~flow.blank[results]]  # type: ignore[no-any-return]


def _first_departure(both: Comparison, flow: Flow, first: Column, again: Column) -> int | None:
    """The first recomputed value that neither the forward pass nor the other run's recomputation has."""
    before, now = (both.content(flow)[flow.first_result[nodes]] for nodes in (first, again))
    in_a = again if flow is both.a else both.side(flow).partner[again]
    is_shared = take_or(both.match <= Match.ALIKE, in_a, False)
    departures = again[(now > 0) & ~np.isin(now, before) & ~is_shared]
    return int(departures[0]) if len(departures) else None


def _first_run_of(flow: Flow, node: int, first: Column) -> int | None:
    """None where the first run took other kernels, as it may with gradients off."""
    site = flow.site(node)
    call = _call_in_checkpoint(site)
    twins = [each for each in first[first < node].tolist() if _call_in_checkpoint(flow.site(each)) == call]
    return max(twins, key=lambda each: (flow.site(each).stack.module == site.stack.module, each), default=None)


def _call_in_checkpoint(site: Site) -> tuple[object, ...]:
    return site.op_type, *takewhile(lambda frame: not _is_checkpoints(frame), reversed(site.stack.frames))


def _why(flow: Flow, twin: int, departure: int) -> tuple[str, str, str]:
    """The kind, the reason and the fix."""
    repeats = f"in the backward pass of {flow.label}, checkpoint runs {op_at(flow, twin)} again"
    result = int(flow.first_result[departure])
    if is_draw(flow.site(twin)):
        return "random-state", f"another random state: {repeats}, and it draws other numbers", _DRAW_FIX
    if flow.is_state[result] and flow.flags[result] & WRITTEN:
        return "update", f"another update: {repeats}, and so changes {flow.name_of(result)} twice", _WRITE_FIX
    return "operand", f"another operand: {repeats}, on other values than the first time", _OPERAND_FIX
