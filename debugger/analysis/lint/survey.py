"""Matches a whole trace, and makes one finding of all the matches of a rule on a line."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from eagerdbg.analysis.bulk import blocks, differentiated
from eagerdbg.analysis.computations import has_compiled_regions
from eagerdbg.analysis.lifting import Lifting, lift
from eagerdbg.analysis.lifting.calls import Call
from eagerdbg.analysis.lint import risk
from eagerdbg.analysis.lint.findings import Finding, LintReport
from eagerdbg.analysis.lint.forms import NormalGraph
from eagerdbg.analysis.lint.fused import find_chains
from eagerdbg.analysis.lint.matches import Match, find_matches, unstable_rules
from eagerdbg.analysis.lint.poles import find_poles, needs_gradient, operand_calls
from eagerdbg.analysis.lint.ranges import Ranges
from eagerdbg.analysis.lint.safety import is_harmless
from eagerdbg.analysis.lint.sampling import Sample
from eagerdbg.engine.patterns import Rule
from eagerdbg.log.layout import NAN
from eagerdbg.text import plural
from eagerdbg.trace.columns import Column
from eagerdbg.trace.model import Site
from eagerdbg.trace.processes import working_processes
from eagerdbg.trace.trace import Trace

# They fail only in the backward pass, or far later in the forward one.
_OF_GRADIENTS = {"sigmoid", "masked-sqrt", "norm"}
_WITHOUT_GRADIENT = 0.25  # What is left of their risk when nothing differentiates them.
_ONLY_OF_GRADIENTS = {"edge-sqrt", "masked-div", "masked-log"}  # Without one, these are the right way to write it.


class _Hit(NamedTuple):
    match: Match
    calls: list[Call]  # The outermost last.

    @property
    def head(self) -> Call:
        return self.calls[-1]

    @property
    def line(self) -> tuple[str, int]:
        return _line(self.head.execution.site)

    @property
    def inner_sites(self) -> set[Site]:
        return {call.execution.site for call in self.calls} - {self.head.execution.site}


class _Gradients:
    """Which ops a backward pass differentiates. That takes a pass over the trace, so it waits until it is needed."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    @functools.cached_property
    def rows(self) -> Column:
        return differentiated(self._trace)

    @functools.cached_property
    def _sites(self) -> Column:
        sites, rows = self._trace.ops["site"], self.rows
        return np.unique(np.concatenate([np.unique(sites[block][rows[block]]) for block in blocks(len(sites))]))

    def reach(self, calls: Sequence[Call]) -> bool:
        """Whether any op at the site of one of these is differentiated."""
        return bool(np.isin(self._trace.ops["site"][_rows(self._trace, calls)], self._sites).any())


def lint_run(traces: Sequence[Trace], rules: Sequence[Rule] = ()) -> LintReport:
    """A formula that several processes run is listed once, as it is in the one where it came nearest to failing."""
    working = working_processes(traces)
    lines: defaultdict[object, list[Finding]] = defaultdict(list)
    for finding in (finding for trace in working for finding in _findings(trace, rules)):
        lines[finding.rule, _line(finding.execution.site)].append(finding)
    findings = [replace(min(alike, key=_urgency), count=sum(each.count for each in alike)) for alike in lines.values()]
    notes = [note for trace in working for note in (*trace.labelled_losses, *_blind_spots(trace))]
    notes, ops = list(dict.fromkeys(notes)), plural(sum(map(len, working)), "op")
    if findings:
        summary = f"{plural(len(findings), 'unstable formula')} in {ops}"
        return LintReport("unstable", summary, sorted(findings, key=_urgency), [*notes, *_advice(working[0])])
    if not any(working):
        return LintReport("unknown", "no op was recorded", notes=notes)
    if notes:
        return LintReport("unknown", "no unstable formula in what the trace shows", notes=notes)
    return LintReport("stable", f"no unstable formula in {ops}")


def lint(trace: Trace, rules: Sequence[Rule] = ()) -> LintReport:
    """`rules` are tried as well as the built-in ones, and win among matches of one size."""
    return lint_run([trace], rules)


def _urgency(finding: Finding) -> tuple[float, int]:
    return -(finding.risk or 0), finding.execution.index


def _findings(trace: Trace, rules: Sequence[Rule]) -> list[Finding]:
    sample, gradients = Sample(trace), _Gradients(trace)
    firsts = sample.firsts()
    lifting = lift(trace, trace.ops["index"][sample.with_ancestors(firsts)].tolist(), NormalGraph())
    lines: defaultdict[object, list[_Hit]] = defaultdict(list)
    for hit in _unsafe_hits(lifting, set(trace.ops["index"][firsts].tolist()), rules, gradients):
        lines[hit.match.rule.name, hit.line].append(hit)
    runs = [(hits, sample.alike(_rows(trace, [hit.head for hit in hits]))) for hits in lines.values()]
    return [_finding(trace, *run, gradients) for run in runs if _can_fail(trace, *run, gradients)]


def _rows(trace: Trace, calls: Sequence[Call]) -> Column:
    return trace.rows_of(np.array([call.execution.index for call in calls], np.int64))


def _unsafe_hits(lifting: Lifting, firsts: set[int], rules: Sequence[Rule], gradients: _Gradients) -> list[_Hit]:
    """Those of the rules and chains, and then the poles on lines about which they say nothing."""
    ranges = Ranges(lifting)
    hits = _hits([*find_matches(lifting, [*rules, *unstable_rules()]), *find_chains(lifting)], firsts)
    # The largest match wins, even a harmless one: `log(1 + exp(-abs(x)))` is no case of `log(1 + x)`.
    # But one that only adds a factor to a match of the same rule says nothing new.
    heads = {(hit.match.rule.name, hit.head.execution.site) for hit in hits}
    hits = [hit for hit in hits if not any((hit.match.rule.name, site) in heads for site in hit.inner_sites)]
    covered = {site for hit in hits for site in hit.inner_sites}
    hits = [hit for hit in hits if hit.head.execution.site not in covered and not is_harmless(hit.match, ranges)]
    listed = {hit.line for hit in hits}
    poles = _hits(find_poles(lifting, ranges), firsts)
    poles = [hit for hit in poles if hit.line not in listed and hit.head.execution.site not in covered]
    return [*hits, *(hit for hit in poles if _is_moving(hit.match, ranges, gradients))]


def _hits(matches: Iterable[Match], firsts: set[int]) -> list[_Hit]:
    return [
        _Hit(match, match.calls(call))
        for match in matches
        for call in match.lifting.calls.get(match.head.at, ())
        if call.execution.index in firsts
    ]


def _is_moving(pole: Match, ranges: Ranges, gradients: _Gradients) -> bool:
    """Whether the operand is one that training moves, as opposed to a constant or a metric."""
    if gradients.rows.any():
        return gradients.reach(operand_calls(pole, ranges))
    return not needs_gradient(pole, ranges)


def _can_fail(trace: Trace, hits: list[_Hit], rows: Column, gradients: _Gradients) -> bool:
    match = hits[0].match
    if match.rule.name in _ONLY_OF_GRADIENTS:
        return bool(gradients.rows[rows].any())
    if match.rule.name != "masked-softmax" or (trace.ops["flags"][rows] & NAN).any():
        return True
    # Sampling fills in -inf too, but always leaves a candidate, and has no backward pass.
    is_sampling = match.head.operands[0].node.op == "where" and not gradients.rows[rows].any()
    return not is_sampling and not _is_causal(trace, hits[0], rows)


def _is_causal(trace: Trace, hit: _Hit, rows: Column) -> bool:
    """Where the masked entries were not counted, one square mask for the whole batch is taken to be."""
    if not trace.tensor(trace.execution_at(int(rows[0])).inputs[0]).uncounted:
        return risk.is_causal(trace, rows)
    mask = hit.match.symbols.get("y")
    return mask is not None and mask.ndim > 1 and mask.size == mask.shape[-1] ** 2 == mask.shape[-2] ** 2


def _line(site: Site) -> tuple[str, int]:
    frame = site.own_stack.telling_frame
    return frame.file, frame.line


def _finding(trace: Trace, hits: list[_Hit], rows: Column, gradients: _Gradients) -> Finding:
    rule = hits[0].match.rule
    worst = _risk(trace, hits, rows, gradients) if trace.mode.checks_health else None
    nearest = rows.take(rows.searchsorted(worst.row) if worst else 0, mode="clip")  # The outermost op comes last.
    execution = trace.execution_at(int(nearest))
    hit = next((hit for hit in hits if hit.head.execution.site is execution.site), hits[0])
    lines = dict.fromkeys(_line(call.execution.site) for call in hit.calls)
    seen = f"{worst.evidence} (step {trace.ops['step'][worst.row]})" if worst else ""
    return Finding(
        execution,
        rule.name,
        rule.kind,
        *hit.match.texts(hit.head.framework),
        count=len(rows),
        risk=worst and round(worst.closeness, 3),
        evidence="; ".join(filter(None, [hit.match.reason, seen])),
        nonfinite=worst is not None and worst.closeness == 1,
        other_lines=tuple(line for line in lines if line != _line(execution.site)),
        rank=trace.rank,
    )


def _risk(trace: Trace, hits: list[_Hit], heads: Column, gradients: _Gradients) -> risk.Risk | None:
    rule, parts = hits[0].match.rule.name, _parts(trace, hits)
    operands = [symbol for hit in hits for symbol in hit.match.symbols.values()]
    has_mask = rule == "masked-softmax" or any(each.node.is_mask for each in operands)
    rows = np.concatenate([part.rows for part in parts])
    if failed := risk.failure(trace, rows, has_mask, only_gradients=rule in _ONLY_OF_GRADIENTS):
        return failed
    if rule == "masked-softmax":
        return risk.masked_share(trace, heads)
    worst = max(filter(None, (risk.closeness(trace, part) for part in parts)), default=None)
    if worst and rule in _OF_GRADIENTS and not gradients.rows[heads].any():
        return risk.Risk(worst.closeness * _WITHOUT_GRADIENT, worst.row, f"it has no gradient here; {worst.evidence}")
    return worst


def _parts(trace: Trace, hits: list[_Hit]) -> list[risk.Part]:
    """One for each site that the hits pass through."""
    sites = trace.ops["site"]
    parts: dict[Site, risk.Part] = {}
    for match, calls in hits:
        inside = [match.head.graph[at] for at in match.inside]
        around_one = {each.node.op for each in inside if any(operand.node.scalar == 1 for operand in each.operands)}
        for call in (call for call in calls if call.execution.site not in parts):
            result = match.head.graph[match.lifting.node_of[call.execution.outputs[call.slot]]]
            rows = np.flatnonzero(sites == sites[trace.row_of(call.execution.index)])
            parts[call.execution.site] = risk.Part(
                match.rule.name, call, match.lifting.name_of(result), rows, around_one
            )
    return list(parts.values())


def _blind_spots(trace: Trace) -> Iterator[str]:
    if trace.translated:
        yield "this trace lacks the ops' constants and axes, which most patterns need: record with `eagerdbg run`"
    if has_compiled_regions(trace):
        yield "compiled regions hide their ops: record with --eager to check them"


def _advice(trace: Trace) -> Iterator[str]:
    if not trace.mode.checks_health:
        yield f"a {trace.mode.value} trace has no magnitudes to rank by: record with --mode concise-health or above"
    elif not trace.mode.profiles:
        yield "extremes are estimated from each tensor's norm: --mode full-health keeps the true ones"
