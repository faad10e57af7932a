"""Runs that have stopped learning, because a loss scaler or the program's own guard skips step after step."""

from typing import NamedTuple

import numpy as np

from eagerdbg.analysis.explain.derivatives import reason_in_any_phase
from eagerdbg.analysis.explain.harm import Harm, Harms
from eagerdbg.analysis.explain.scans import first_operands, flags_of, row_from, rows_named
from eagerdbg.analysis.explain.scene import Scene
from eagerdbg.analysis.wording import line_of, number
from eagerdbg.blame import Source
from eagerdbg.families import FINITENESS_TESTS
from eagerdbg.log.layout import SKIPPED, Role
from eagerdbg.text import plural
from eagerdbg.trace.columns import Column
from eagerdbg.trace.model import Mark, Site
from eagerdbg.trace.trace import Trace

# A scaler that is finding its range halves the scale at each skip, and soon gets a step through.
LONG_STREAK = 8
COLLAPSED_SCALE = 2.0**-10
_STREAKS_EXAMINED = 20


class Stall(NamedTuple):
    harm: Harm
    first_step: int
    summary: str


class _Scaling(NamedTuple):
    """One row for each step that had a loss scale."""

    steps: Column
    scales: Column
    skipped: Column


def scaler_stall(harms: Harms) -> Stall | None:
    table = harms.trace.tables["steps"]
    rows = np.flatnonzero(~np.isnan(table["loss_scale"]))
    run = _Scaling(table["step"][rows], table["loss_scale"][rows], table["flags"][rows] & SKIPPED != 0)
    starts, ends = np.flatnonzero(np.diff(run.skipped, prepend=False, append=False)).reshape(-1, 2).T
    long, unscaled, latest = ends - starts >= LONG_STREAK, run.scales[ends - 1] <= 1, ends == ends.max(initial=0)
    suspect = np.flatnonzero(long | unscaled | latest)
    for streak in np.union1d(suspect[:_STREAKS_EXAMINED], suspect[-_STREAKS_EXAMINED:]).tolist():
        if stall := _judge_streak(harms, run, int(starts[streak]), int(ends[streak])):
            return stall
    return None


def _judge_streak(harms: Harms, run: _Scaling, start: int, end: int) -> Stall | None:
    # The lower the scale, the surer that what overflows is not its doing.
    unscaled = np.flatnonzero(run.scales[start:end] <= 1)
    witness = start + int(unscaled[0]) if len(unscaled) else end - 1
    harm = _rejection(harms, int(run.steps[witness]))
    if harm is None:
        return None
    long = end - start >= LONG_STREAK
    first = start if long else int(np.argmax(run.skipped))
    last, skips = len(run.steps) - 1, int(run.skipped[first:].sum())
    crippled = skips >= LONG_STREAK and (run.scales[-1] <= 1 or 2 * skips > last + 1 - first)
    incurable = crippled and not _is_overflow_of_a_gradient(harms.trace, harm)
    if not ((long and end > last) or incurable or run.scales[end - 1] <= COLLAPSED_SCALE):
        return None
    summary = (
        f"training has stalled: from step {run.steps[first]} the loss scaler skipped "
        f"{skips:,} of {plural(last + 1 - first, 'update')}, "
        f"and its scale went from {number(run.scales[first])} to {number(run.scales[last])}"
    )
    earlier = run.steps[first:witness][run.skipped[first:witness]]
    return Stall(_first_alike(harms, harm, earlier), int(run.steps[first]), summary)


def _rejection(harms: Harms, step: int) -> Harm | None:
    """The earliest suspect that is no mask."""
    rejections = harms.rejections(step)
    return min(rejections, key=lambda harm: (harm.blame.source is Source.MASK, harm.blame.origin), default=None)


def _first_alike(harms: Harms, harm: Harm, steps: Column) -> Harm:
    """The same fault in the step in which it first appeared, as that is the one whose values are kept."""
    site = _site_of_origin(harms.trace, harm)
    earlier = filter(None, (_rejection(harms, step) for step in steps[: 4 * LONG_STREAK].tolist()))
    return next((other for other in earlier if site and _site_of_origin(harms.trace, other) is site), harm)


def _site_of_origin(trace: Trace, harm: Harm) -> Site | None:
    producer = trace.producer(trace.tensor(harm.blame.origin))
    return producer.site if producer else None


def _is_overflow_of_a_gradient(trace: Trace, harm: Harm) -> bool:
    """That is all that a lower scale can cure."""
    origin = trace.tensor(harm.blame.origin)
    producer = trace.producer(origin)
    if producer is None or producer.site.phase != "backward":
        return harm.blame.source in (Source.UNKNOWN, Source.MASK)  # A mask may only have been a bystander.
    scene = Scene(trace, producer, origin, harm.blame.kind)
    return reason_in_any_phase(scene.with_kept_values()).kind in ("overflow", "undefined")


def guard_stall(harms: Harms) -> Stall | None:
    """The program tests its loss or its gradients, and from some step to the end that test has always failed."""
    trace, marks = harms.trace, harms.trace.tables["marks"]
    if not len(harms.lineage.habits.novelties):
        return None
    last_update = int(marks["index"][marks["role"] == Role.GRADIENT].max(initial=0))
    rows, tested = first_operands(trace, rows_named(trace, FINITENESS_TESTS, row_from(trace, last_update)))
    failed, sites = flags_of(trace, tested) != 0, trace.ops["site"][rows]
    for site in np.unique(sites[failed])[:_STREAKS_EXAMINED].tolist():
        tests = np.flatnonzero(sites == site)
        streak = tests[tests > tests[~failed[tests]].max(initial=-1)]
        if len(streak) >= LONG_STREAK and (stall := _judge_guard(harms, rows[streak], int(tested[streak[0]]))):
            return stall
    return None


def _judge_guard(harms: Harms, rows: Column, tested: int) -> Stall | None:
    trace, marks = harms.trace, harms.trace.tables["marks"]
    test = trace.execution_at(int(rows[0]))
    harm = harms.judge(Mark(tested, Role.READ, test.index, test.step, "", test.site.stack))
    if harm is None or not harm.blame.spread:
        return None
    skips = len(rows) if trace.tensor(tested).spec.size == 1 else 0
    if harm.blame.backward:  # Gradients are tested one by one, so count the backward passes.
        skips = 1 + int(((marks["role"] == Role.LOSS) & (marks["index"] > test.index)).sum())
    summary = f"training has stalled: the test at {line_of(test.site.stack)} failed the last {skips:,} times"
    return Stall(harm, test.step, summary) if skips >= LONG_STREAK else None
