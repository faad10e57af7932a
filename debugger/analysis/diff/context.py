"""What else sets two runs apart: settings, extra ops, and code that has moved."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from eagerdbg.analysis.diff.comparison import Comparison
from eagerdbg.analysis.diff.evidence import Match
from eagerdbg.analysis.diff.findings import Parting, Setting
from eagerdbg.analysis.diff.flow import Flow, module_path
from eagerdbg.analysis.diff.keys import distinct
from eagerdbg.analysis.diff.outcomes import paired_updates
from eagerdbg.analysis.wording import line_of_frame, listing
from eagerdbg.log.layout import Owner
from eagerdbg.text import plural
from eagerdbg.trace.trace import Trace


def changed_settings(a: Trace, b: Trace) -> list[Setting]:
    """A setting that only one run has, such as the version of a library that only it imports, is no change."""
    ours, theirs = a.notes.settings, b.notes.settings
    names = sorted(name for name in ours if name in theirs and name != "rank")
    return [Setting(name, ours[name], theirs[name]) for name in names if ours[name] != theirs[name]]


def notes_on(both: Comparison, parting: Parting | None) -> list[str]:
    notes = list(_steps(both))
    if parting is None or parting.kind != "tied":
        notes += _tied(both)
    for flow, end in zip(both.flows, (parting.a, parting.b) if parting else (None, None), strict=True):
        notes += _extra_ops(both, flow, end)
    notes += _moved_code(both)
    if parting is not None:
        notes += _first_update(both)
    notes += [f"{flow.label} is incomplete: {loss}" for flow in both.flows for loss in flow.trace.losses]
    return notes


def _steps(both: Comparison) -> Iterator[str]:
    offset = both.alignment.offset
    if offset:
        later, earlier = (both.b, both.a) if offset > 0 else (both.a, both.b)
        first = int(later.step[0])
        weights = f"the weights of step {first + abs(offset)} of {earlier.label}"
        yield f"{later.label} starts, in its step {first}, with {weights}"
    for flow in both.flows:
        if skipped := len(np.setdiff1d(distinct(both.side(flow).step), both.alignment.steps)):
            yield f"{plural(skipped, 'step')} that only {flow.label} holds could not be compared"


def _tied(both: Comparison) -> Iterator[str]:
    for flow in both.flows:
        other = both.other(flow)
        for names in sorted(set(flow.ties.values()) - set(other.ties.values()))[:3]:
            yield f"{' and '.join(names)} are tied in {flow.label}, and not in {other.label}"


def _extra_ops(both: Comparison, flow: Flow, end: int | None) -> Iterator[str]:
    nodes = np.flatnonzero((both.single(flow) & (flow.row >= 0))[:end])
    numbers, counts = np.unique(flow.site_number[nodes], return_counts=True)
    lines: Counter[str] = Counter()
    for number, count in zip(numbers.tolist(), counts.tolist(), strict=True):
        lines[line_of_frame(flow.sites[number].own_stack.user_frame)] += count
    if lines:
        where = listing(line for line, _ in lines.most_common())
        effect = ", with no effect on what both compute" if end is None else " before the runs part"
        yield f"{flow.label} runs {plural(len(nodes), 'op')} of its own{effect} ({where})"


def _moved_code(both: Comparison) -> Iterator[str]:
    a, b = both.flows
    numbers: set[int] = set()
    for nodes, partners in both.pairs():
        numbers.update(distinct(a.site_number[nodes].astype(int) * len(b.sites) + b.site_number[partners]).tolist())
    sites = [(a.sites[number // len(b.sites)], b.sites[number % len(b.sites)]) for number in sorted(numbers)]
    frames = dict.fromkeys((ours.stack.user_frame, theirs.stack.user_frame) for ours, theirs in sites)
    alike = [(ours, theirs) for ours, theirs in frames if ours.code == theirs.code and ours.owner is Owner.USER]
    if files := [f"{ours.file} is {theirs.file}" for ours, theirs in alike if ours.file != theirs.file]:
        yield f"the code is in another place: {files[0]} in B"
    if moved := [f"{ours.line} -> {theirs.line}" for ours, theirs in alike if ours.line != theirs.line]:
        yield f"source lines have moved: {listing(moved)}"
    known = {frame for pair in alike for frame in pair}
    edited = [f"{ours.line} -> {theirs.line}" for ours, theirs in frames if not {ours, theirs} & known]
    if edited:
        yield f"source lines were rewritten and run the same ops: {listing(edited)}"
    modules = [(module_path(ours), module_path(theirs)) for ours, theirs in sites]
    kept = {ours for ours, theirs in modules if ours == theirs}
    if renamed := [f"{ours} -> {theirs}" for ours, theirs in modules if ours and theirs and ours not in kept]:
        yield f"modules were renamed: {listing(renamed)}"


def _first_update(both: Comparison) -> Iterator[str]:
    ours, theirs = paired_updates(both)
    unequal = ours[both.evidence.match(ours, theirs) == Match.DIFFERENT]
    if len(unequal):
        tensor = int(unequal[0])
        step = both.a.step[both.a.producer[tensor]]
        yield f"the first update to differ is that of {both.a.name_of(tensor)}, in step {step}"
    elif len(ours):
        yield "the optimizer's updates agree in every step"
