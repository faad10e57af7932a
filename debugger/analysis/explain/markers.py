"""Whether a program treats the NaNs from some line as markers of missing values."""

from eagerdbg.analysis.explain.lineage import Lineage
from eagerdbg.analysis.explain.route import Hop
from eagerdbg.analysis.explain.scans import operands_with_nans, rows_named
from eagerdbg.analysis.explain.sources import line_that_made
from eagerdbg.blame import Blame, Source
from eagerdbg.families import FINITENESS_TESTS, IGNORES_NAN, PRODUCTS
from eagerdbg.log.layout import NAN
from eagerdbg.trace.model import Tensor
from eagerdbg.trace.trace import Trace

_TESTS_EXAMINED = 24


def is_looked_for(lineage: Lineage, origin: Tensor, near: int) -> bool:
    """Whether ops near that index find these NaNs one by one, which a mere check for any of them does not."""
    trace, made = lineage.trace, line_that_made(lineage.trace, origin)
    rows, tested = operands_with_nans(trace, FINITENESS_TESTS | IGNORES_NAN)
    middle = int(trace.ops["index"][rows].searchsorted(near))
    nearby = slice(max(middle - _TESTS_EXAMINED, 0), middle + 2)
    for row, tensor in zip(rows[nearby].tolist(), tested[nearby].tolist(), strict=True):
        blame = lineage.blames(tensor)[NAN]
        if (
            not blame.spread
            and line_that_made(trace, trace.tensor(blame.origin)) == made
            and not _only_checks(trace, row)
        ):
            return True
    return False


def stays_a_marker(blame: Blame, hops: list[Hop]) -> bool:
    """Whether it came with the data and met no weights. A mean or a window over a missing value is missing too."""
    is_missing = blame.source is Source.DATA and blame.kind == NAN
    return is_missing and not any(hop.execution.site.name in PRODUCTS for hop in hops)


def _only_checks(trace: Trace, row: int) -> bool:
    """As `isnan(x).any()` does."""
    verdicts = trace.ops["first_output"][rows_named(trace, ("any", "all"), row, row + 6)].tolist()
    return any(trace.tensor(verdict).spec.size == 1 for verdict in verdicts)
