"""The findings of `lint`, for people."""

from collections.abc import Iterator
from dataclasses import replace

from rich.console import Group, RenderableType
from rich.text import Text

from eagerdbg.analysis.lint import Finding, LintReport
from eagerdbg.render.console import file_line, labelled, plain
from eagerdbg.render.explanation import render_site
from eagerdbg.text import plural

KINDS = {
    "exact": "the same function",
    "widen": "the same formula in float32",
    "edge": "the same but for one singular point",
    "changes": "this changes the maths slightly",
}
_STYLES = {"unstable": "bold red", "unknown": "bold yellow", "stable": "bold green"}
_LEVELS = [(0.6, "high", "red"), (0.25, "medium", "yellow"), (0.0, "low", "dim")]  # Each from this risk up.


def render_lint(report: LintReport) -> RenderableType:
    verdict = "unknown: " if report.verdict == "unknown" else ""
    parts: list[RenderableType] = [plain(verdict + report.summary, _STYLES[report.verdict])]
    for finding in report.findings:
        parts += [Text(), _headline(finding), labelled(_rows(finding))]
    if report.findings and report.notes:
        parts.append(Text())
    return Group(*parts, *(plain(note, "dim") for note in report.notes))


def _headline(finding: Finding) -> Text:
    if finding.risk is None:
        level = plain("risk unknown", "dim")
    elif finding.nonfinite:
        level = plain("has failed", "bold red")
    else:
        word, style = next((word, style) for least, word, style in _LEVELS if finding.risk >= least)
        level = plain(f"{word} risk ({finding.risk:.2f})", style)
    return Text.assemble(plain(finding.rule, "bold"), "  ", level)


def _rows(finding: Finding) -> Iterator[tuple[str, RenderableType]]:
    site = finding.execution.site
    yield "line", render_site(replace(site, stack=site.own_stack))  # In a hand-written derivative, the line to change.
    others = ", ".join(file_line(*line) for line in finding.other_lines)
    yield "found", Text.assemble(plain(finding.pattern), plain(f"  (with {others})" if others else "", "dim"))
    kind = KINDS.get(finding.kind, finding.kind)
    yield "fix", Text.assemble(plain(finding.fix, "green"), plain(f"  ({kind})" if kind else "", "dim"))
    rank = "" if finding.rank is None else f" on rank {finding.rank}"
    ran = f"ran {plural(finding.count, 'time')}; see #{finding.execution.index}{rank}"
    yield "seen", plain(f"{finding.evidence}; {ran}" if finding.evidence else ran)
