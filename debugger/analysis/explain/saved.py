"""A file also holds what the program has no use for, or uses with care: state, tables, markers and spare room."""

import math

from eagerdbg.analysis.explain.lineage import Lineage
from eagerdbg.analysis.explain.markers import is_looked_for, stays_a_marker
from eagerdbg.analysis.explain.route import Hop, hops_to, until_mixed
from eagerdbg.blame import Blame, Source
from eagerdbg.families import EXPONENTIALS, SINGULAR
from eagerdbg.log.layout import NAN
from eagerdbg.trace.model import Mark, Tensor
from eagerdbg.trace.trace import Trace


def is_damaged(lineage: Lineage, saved: Mark, blame: Blame) -> bool | None:
    """Of a saved tensor that would be damage if it were printed. None if it cannot be told."""
    trace = lineage.trace
    tensor, origin = trace.tensor(saved.tensor), trace.tensor(blame.origin)
    maker = trace.producer(origin)
    if maker and maker.site.phase in ("backward", "optimizer"):
        return False  # Had it reached the weights, there would be lasting harm.
    if blame.spread:
        hops = hops_to(lineage, tensor.id, blame)
        if not hops or not stays_a_marker(blame, hops) or tensor.counts.nan == tensor.spec.size:
            return True
        return False if _keeps_the_share_of_nans(trace, until_mixed(hops)[-1]) else None
    if blame.source is Source.UNWRITTEN or blame.masklike:
        return False
    if lineage.blames(tensor.id).get(NAN) is blame:
        return not is_looked_for(lineage, origin, saved.index_)
    # The infinity at a pole, such as 1/0 at the end of a noise schedule, is exact. An overflow has lost a number.
    return maker is None or maker.site.name not in SINGULAR - EXPONENTIALS


def _keeps_the_share_of_nans(trace: Trace, mixer: Hop) -> bool:
    """As a mean over time does, of a map on which the same places are always missing."""
    given = mixer.blame.parent and trace.tensor(mixer.blame.parent[0])
    if given is None or given.uncounted or mixer.tensor.uncounted:
        return False
    return math.isclose(_share_of_nans(given), _share_of_nans(mixer.tensor))


def _share_of_nans(tensor: Tensor) -> float:
    return tensor.counts.nan / tensor.spec.size
