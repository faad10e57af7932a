"""An infinity that was written on purpose is never the cause: the op that made it harmful is."""

import math

from eagerdbg.analysis.explain.findings import Cause
from eagerdbg.analysis.explain.lineage import Lineage
from eagerdbg.analysis.explain.route import Hop, hops_to, until_mixed
from eagerdbg.analysis.explain.scene import Scene
from eagerdbg.analysis.explain.sources import holds_truth_values, is_made_from_constants, line_that_made, maker_of
from eagerdbg.analysis.places import Place, place_of
from eagerdbg.analysis.wording import op_phrase
from eagerdbg.families import LOG_SUMS, LOGARITHMS, PRODUCTS, SOFTMAXES
from eagerdbg.log.layout import NAN, NEG_INF, NONFINITE
from eagerdbg.trace.model import Execution, Tensor
from eagerdbg.trace.trace import Trace


def masked_entry_used(trace: Trace, mask: Tensor, hops: list[Hop]) -> Cause | None:
    """The mask has reached a result while still an infinity."""
    hops = until_mixed(hops)
    if not hops:
        place = place_of(trace, mask)
        text = "an infinity that the program wrote is used as a result"
        return Cause(place, "masked-entry-used", text, "use a large finite number") if place else None
    culprit = next((hop for hop in reversed(hops) if _picks_entries(trace, hop)), hops[-1])
    site, written = culprit.execution.site, f"the infinity written at {line_that_made(trace, mask)}"
    if site.name in ("gather", "cross_entropy"):
        text = f"{op_phrase(site)} picks a masked entry, so {written} reaches its result"
        fix = "make sure that the target or the chosen index is never masked, or leave those samples out"
    elif site.name in PRODUCTS:
        text = f"{op_phrase(site)} is given {written}, and spreads it over whole rows"
        fix = "replace the infinities before this op"
        if any(hop.execution.site.name in ("max", "min") for hop in hops):
            fix += ": pooling over a fully masked row leaves one"
    else:
        text = f"{op_phrase(site)} takes in the masked entries too, so {written} reaches its result"
        fix = "leave the masked entries out of this op (label smoothing takes in every class), or mask with -1e4"
    return Cause(Place.of(culprit.execution), "masked-entry-used", text, fix)


def _picks_entries(trace: Trace, hop: Hop) -> bool:
    """As against picking whole rows, such as a batch out of a table."""
    if hop.execution.site.name == "cross_entropy":
        return True
    if hop.execution.site.name != "gather" or not hop.execution.inputs:
        return False
    table, picked = trace.tensor(hop.execution.inputs[0]).spec.shape, hop.tensor.spec.shape
    return len(table) > 1 and picked[-1:] != table[-1:]


def spread_earlier(lineage: Lineage, scene: Scene, mask: int) -> Cause | None:
    """An op that makes a NaN from a mask is not the culprit if a product had smeared that mask before."""
    for operand in scene.operands:
        for blame in lineage.blames(operand.id).values() if operand.nonfinite else ():
            hops = hops_to(lineage, operand.id, blame) if blame.origin == mask and blame.spread else []
            if hops and until_mixed(hops)[-1].execution.site.name in PRODUCTS:
                return masked_entry_used(scene.trace, scene.trace.tensor(mask), hops)
    return None


def _first_nan(hops: list[Hop]) -> Hop | None:
    return next((hop for hop in hops if hop.kind == NAN), None)


def row_masked_by_bias(data: Tensor, hops: list[Hop]) -> Hop | None:
    """Data whose -inf, among ordinary numbers, did nothing but empty a row of a softmax is a mask. This is that op."""
    turn = _first_nan(hops)
    if turn is None or data.flags & NONFINITE != NEG_INF or turn.execution.site.name not in SOFTMAXES:
        return None
    return turn if all(hop.kind == NEG_INF and not hop.blame.spread for hop in hops[: hops.index(turn)]) else None


def row_masked_by_logarithm(trace: Trace, hops: list[Hop]) -> Hop | None:
    """The log of a table that holds zeros is a way to write a mask. This is the op in which it left a row empty."""
    origin, turn = hops[0], _first_nan(hops)
    if turn is None or origin.kind != NEG_INF or origin.execution.site.name not in LOGARITHMS:
        return None
    if not is_made_from_constants(trace, origin.tensor):
        return None
    added = any(hop.execution.site.name == "add" for hop in hops[: hops.index(turn)])
    if added and _subtracts_the_maximum(trace, turn.execution):
        return turn
    keep = trace.tensor(origin.execution.inputs[0])
    only_ones = math.isclose(keep.norm * keep.norm, keep.spec.size - origin.tensor.counts.neg_inf, rel_tol=1e-5)
    return turn if turn.execution.site.name in SOFTMAXES and (only_ones or holds_truth_values(trace, keep)) else None


def _subtracts_the_maximum(trace: Trace, execution: Execution) -> bool:
    """As a hand-written logsumexp or softmax does, and the derivative of the framework's own."""
    if execution.site.name != "sub" or len(execution.inputs) < 2:
        return False
    maker = maker_of(trace, trace.tensor(execution.inputs[1]))
    return maker is not None and maker.site.name in LOG_SUMS | {"max", "maximum"}
