"""Finds the first op at which two runs part, and why."""

from eagerdbg.analysis.diff.evidence import Match
from eagerdbg.analysis.diff.findings import Difference, Growth
from eagerdbg.analysis.diff.rows import Rows, side_by_side
from eagerdbg.analysis.diff.verdict import diff, diff_ranks, diff_runs

__all__ = ["Difference", "Growth", "Match", "Rows", "diff", "diff_ranks", "diff_runs", "side_by_side"]
