"""Matches a whole trace, and makes one finding of all the matches of a rule on a line."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from eagerdbg.analysis.bulk import differentiated
from eagerdbg.analysis.computations import has_compiled_regions
from eagerdbg.analysis.lifting import lift
from eagerdbg.analysis.lifting.calls import Call
from eagerdbg.analysis.lint import risk
from eagerdbg.analysis.lint.findings import Finding, LintReport
from eagerdbg.analysis.lint.forms import NormalGraph
from eagerdbg.analysis.lint.matches import Match, find_matches, is_harmless, unstable_rules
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
    def inner_sites(self) -> set[Site]:
        return {call.execution.site for call in self.calls} - {self.head.execution.site}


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
    sample = Sample(trace)
    lines: defaultdict[object, list[_Hit]] = defaultdict(list)
    for hit in _hits(trace, sample, [*rules, *unstable_rules()]):
        lines[hit.match.rule.name, _line(hit.head.execution.site)].append(hit)
    runs = [(hits, sample.alike(_head_rows(trace, hits))) for hits in lines.values()]
    return [_finding(trace, hits, rows) for hits, rows in runs if _can_fail(trace, hits[0].match, rows)]


def _head_rows(trace: Trace, hits: list[_Hit]) -> Column:
    return trace.rows_of(np.array([hit.head.execution.index for hit in hits]))


def _can_fail(trace: Trace, match: Match, rows: Column) -> bool:
    if match.rule.name in _ONLY_OF_GRADIENTS:
        return bool(differentiated(trace)[rows].any())
    if match.rule.name == "masked-softmax" and match.head.operands[0].node.op == "where":
        # Sampling fills in -inf too, but always leaves a candidate, and has no backward pass.
        has_failed = (trace.ops["flags"][rows] & NAN).any()
        return bool(has_failed or (differentiated(trace)[rows].any() and not risk.is_causal(trace, rows)))
    return True


def _hits(trace: Trace, sample: Sample, rules: Sequence[Rule]) -> list[_Hit]:
    rows = sample.firsts()
    lifting = lift(trace, trace.ops["index"][sample.with_ancestors(rows)].tolist(), NormalGraph())
    firsts = set(trace.ops["index"][rows].tolist())
    hits = [
        _Hit(match, match.calls(call))
        for match in find_matches(lifting, rules)
        for call in lifting.calls.get(match.head.at, ())
        if call.execution.index in firsts
    ]
    # The largest match wins, even a harmless one: `log(1 + exp(-abs(x)))` is no case of `log(1 + x)`.
    # But one that only adds a factor to a match of the same rule says nothing new.
    heads = {(hit.match.rule.name, hit.head.execution.site) for hit in hits}
    hits = [hit for hit in hits if not any((hit.match.rule.name, site) in heads for site in hit.inner_sites)]
    covered = {site for hit in hits for site in hit.inner_sites}
    return [hit for hit in hits if hit.head.execution.site not in covered and not is_harmless(hit.match)]


def _line(site: Site) -> tuple[str, int]:
    frame = site.own_stack.telling_frame
    return frame.file, frame.line


def _finding(trace: Trace, hits: list[_Hit], rows: Column) -> Finding:
    rule = hits[0].match.rule
    worst = _risk(trace, hits, rows) if trace.mode.checks_health else None
    nearest = rows.take(rows.searchsorted(worst.row) if worst else 0, mode="clip")  # The outermost op comes last.
    execution = trace.execution_at(int(nearest))
    hit = next((hit for hit in hits if hit.head.execution.site is execution.site), hits[0])
    lines = dict.fromkeys(_line(call.execution.site) for call in hit.calls)
    return Finding(
        execution,
        rule.name,
        rule.kind,
        *hit.match.texts(hit.head.framework),
        count=len(rows),
        risk=worst and round(worst.closeness, 3),
        evidence=f"{worst.evidence} (step {trace.ops['step'][worst.row]})" if worst else "",
        nonfinite=worst is not None and worst.closeness == 1,
        other_lines=tuple(line for line in lines if line != _line(execution.site)),
        rank=trace.rank,
    )


def _risk(trace: Trace, hits: list[_Hit], heads: Column) -> risk.Risk | None:
    rule, parts = hits[0].match.rule.name, _parts(trace, hits)
    has_mask = rule == "masked-softmax" or any(
        symbol.node.is_mask for hit in hits for symbol in hit.match.symbols.values()
    )
    if failed := risk.failure(
        trace, np.concatenate([part.rows for part in parts]), has_mask, rule in _ONLY_OF_GRADIENTS
    ):
        return failed
    if rule == "masked-softmax":
        return risk.masked_share(trace, heads)
    worst = max(filter(None, (risk.closeness(trace, part) for part in parts)), default=None)
    if worst and rule in _OF_GRADIENTS and not differentiated(trace)[heads].any():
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
            node = match.head.graph.nodes[match.lifting.node_of[call.execution.outputs[call.slot]]]
            rows = np.flatnonzero(sites == sites[trace.row_of(call.execution.index)])
            parts[call.execution.site] = risk.Part(call, node.op, rows, around_one)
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
