"""The way that a NaN or an infinity took from its origin to the damage."""

from typing import NamedTuple

from eagerdbg.analysis.explain.lineage import Lineage
from eagerdbg.blame import Blame
from eagerdbg.trace.model import Execution, Tensor


class Hop(NamedTuple):
    tensor: Tensor
    kind: int
    blame: Blame
    execution: Execution


def hops_to(lineage: Lineage, tensor: int, blame: Blame) -> list[Hop]:
    """Those that a recorded op made, from the origin on."""
    hops = []
    for carrier in lineage.path(tensor, blame):
        carried = lineage.trace.tensor(carrier.tensor)
        if execution := lineage.trace.producer(carried):
            hops.append(Hop(carried, carrier.kind, lineage.blame_of(carrier), execution))
    return hops


def until_mixed(hops: list[Hop]) -> list[Hop]:
    """Up to and including the op that first mixes it with other elements."""
    return hops[: next((position + 1 for position, hop in enumerate(hops) if hop.blame.spread), len(hops))]
