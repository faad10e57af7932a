"""Names the line that made a NaN or an infinity, the reason and the fix."""

from eagerdbg.analysis.explain.findings import Cause, Damage, Explanation, Link
from eagerdbg.analysis.explain.ranks import explain_run
from eagerdbg.analysis.explain.verdict import explain

__all__ = ["Cause", "Damage", "Explanation", "Link", "explain", "explain_run"]
