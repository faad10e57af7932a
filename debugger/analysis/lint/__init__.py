"""Finds numerically unstable formulas in a trace's data flow."""

from eagerdbg.analysis.lint.findings import Finding, LintReport
from eagerdbg.analysis.lint.nearby import Suggestion, suggest_rewrite
from eagerdbg.analysis.lint.survey import lint, lint_run

__all__ = ["Finding", "LintReport", "Suggestion", "lint", "lint_run", "suggest_rewrite"]
