"""What `lint` returns."""

from dataclasses import dataclass, field
from typing import Literal

from eagerdbg.trace.model import Execution, Json


@dataclass(frozen=True)
class Finding:
    execution: Execution  # Of the pattern's outermost op: the one that came closest to failing.
    rule: str
    kind: str  # How the rewrite relates to the pattern: exact, widen, edge or changes.
    pattern: str  # These two are source in the user's framework.
    fix: str
    count: int  # How often the formula ran.
    risk: float | None  # From 0 to 1, which is a failure. None when the trace has no magnitudes.
    evidence: str
    nonfinite: bool
    other_lines: tuple[tuple[str, int], ...]  # The files and lines of the pattern's other ops.
    rank: int | None

    def as_json(self) -> Json:
        fields = {name: value for name, value in vars(self).items() if name != "execution"}
        other_lines = [{"file": file, "line": line} for file, line in self.other_lines]
        return {**self.execution.as_json(), **fields, "other_lines": other_lines}


@dataclass(frozen=True)
class LintReport:
    verdict: Literal["unstable", "stable", "unknown"]
    summary: str
    findings: list[Finding] = field(default_factory=list)  # The riskiest first.
    notes: list[str] = field(default_factory=list)

    def as_json(self) -> Json:
        return {**vars(self), "findings": [finding.as_json() for finding in self.findings]}
