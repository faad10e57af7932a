"""NaN scores give finite predictions, and so a finite metric, that mean nothing."""

import math
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import islice

from eagerdbg.analysis.explain.harm import MANY_MARKS, Harm, Harms, first_certain
from eagerdbg.analysis.explain.lineage import Lineage
from eagerdbg.analysis.explain.markers import stays_a_marker
from eagerdbg.analysis.explain.route import hops_to
from eagerdbg.analysis.explain.scans import operands_with_nans
from eagerdbg.analysis.explain.sources import holds_truth_values, maker_of
from eagerdbg.blame import Source
from eagerdbg.families import CHOICES, COMPARISONS, DECISIONS, FINITENESS_TESTS
from eagerdbg.log.dtypes import is_inexact
from eagerdbg.log.layout import NAN, Role
from eagerdbg.trace.model import Execution, Mark, Site, Tensor
from eagerdbg.trace.trace import Trace

_TENSORS_FOLLOWED = 32
_FOLLOWED_PER_SITE = 4
_MAKE_INTEGERS = ("bucketize", "cast", "copy", "digitize", "quantize_per_tensor", "searchsorted")
_ROUNDINGS = {"rint", "round", "sign"}
_COMBINES_MASKS = {"bitwise_and", "logical_and", "bitwise_or", "logical_or", "mul"}
_TAKES_A_MASK = CHOICES | {"gather", "nonzero", "slice"}


def spoiled_predictions(harms: Harms) -> Harm | None:
    trace = harms.trace
    if not (trace.ops["flags"][harms.lineage.habits.novelties] & NAN).any():
        return None
    if any(_looks_for_nans(trace, test) for test in _given_nans(trace, FINITENESS_TESTS)):
        return None  # The program looks for NaNs, and may drop this batch.
    return first_certain(_harms(harms))


def _harms(harms: Harms) -> Iterator[Harm]:
    trace, followed = harms.trace, Counter[Site]()
    for decision in _decisions(trace):
        scores = trace.tensor(decision.inputs[0])
        harm = harms.judge(Mark(scores.id, Role.READ, decision.index, decision.step, "", decision.site.stack))
        if harm is None or harm.blame.backward or scores.spec.size == 1:
            continue
        if scores.counts.nan == scores.spec.size and (harm.blame.spread or decision.site.name in _MAKE_INTEGERS):
            yield harm
        elif followed[decision.site] < _FOLLOWED_PER_SITE:
            followed[decision.site] += 1
            if partial := _harm_to_some(harms.lineage, decision, scores, harm):
                yield partial


def _given_nans(trace: Trace, names: Collection[str]) -> Iterator[Execution]:
    return map(trace.execution_at, operands_with_nans(trace, names)[0][:MANY_MARKS].tolist())


def _looks_for_nans(trace: Trace, test: Execution) -> bool:
    """`x != x` does, and `scores.round() == labels` does not."""
    if not _compares_two(test):
        return True
    maker = maker_of(trace, trace.tensor(test.inputs[0]))
    return maker is None or maker.site.name not in _ROUNDINGS


def _compares_two(execution: Execution) -> bool:
    return execution.site.name in ("eq", "ne") and len({*execution.inputs}) == len(execution.inputs)


def _decisions(trace: Trace) -> Iterator[Execution]:
    """Those that were given NaNs. A cast to an integer counts: it makes an image's NaNs black."""
    yield from _given_nans(trace, DECISIONS)
    for name in _MAKE_INTEGERS:  # One at a time, or copies of floats would crowd out the rest.
        for each in _given_nans(trace, {name}):
            if each.outputs and "int" in trace.tensor(each.outputs[0]).spec.dtype:
                yield each
    for rounding in _given_nans(trace, _ROUNDINGS):
        users = [trace.consumers(each)[:_TENSORS_FOLLOWED].tolist() for each in rounding.outputs]
        if any(_compares_two(trace.execution_at(row)) for rows in users for row in rows):
            yield rounding


def _harm_to_some(lineage: Lineage, decision: Execution, scores: Tensor, harm: Harm) -> Harm | None:
    """Where only some scores are NaN, the program may leave their predictions out, as it would for padding."""
    trace = lineage.trace
    results, rounds = map(trace.tensor, decision.outputs), decision.site.name in _ROUNDINGS
    predictions = next((each for each in results if rounds or not is_inexact(each.spec.dtype)), None)
    if predictions is None or not scores.flags & NAN:
        return None
    # A single NaN fails a comparison and sorts to the end, which programs rely on. But it wins an argmax.
    if not harm.blame.spread and decision.site.name in COMPARISONS | {"argsort", "sort"}:
        return None
    fate = _fate_of(trace, predictions)
    if rounds or decision.site.name in _MAKE_INTEGERS:  # Coordinates, for one, are often masked by other means.
        return harm if fate.is_read_whole else None
    if decision.site.name in COMPARISONS and (
        fate.is_a_mask or stays_a_marker(harm.blame, hops_to(lineage, scores.id, harm.blame))
    ):
        return None
    spoiled = scores.counts.nan / scores.spec.size
    if fate.is_read_whole or not fate.shares_dropped or sum(fate.shares_dropped) < spoiled - 1e-9:
        return harm
    is_padding = harm.blame.source is Source.DATA or harm.blame.mask
    if is_padding or all(math.isclose(share, spoiled) for share in fate.shares_dropped):
        return None
    return harm._replace(doubt="the program leaves out some of the predictions, and those may be the spoiled ones")


@dataclass
class _Fate:
    """What the program does with predictions."""

    is_read_whole: bool = False  # All of them go into a number that is read out.
    is_a_mask: bool = False  # They choose among other elements.
    shares_dropped: list[float] = field(default_factory=list)  # By each op that selects among them.


def _fate_of(trace: Trace, predictions: Tensor) -> _Fate:
    marks, fate = trace.tables["marks"], _Fate()
    read = marks["id"][marks["role"] == Role.READ]
    queue = [(predictions, True)]  # With whether all the predictions went into it.
    for tensor, is_whole in islice(queue, _TENSORS_FOLLOWED):
        fate.is_read_whole |= is_whole and tensor.id in read
        for use in map(trace.execution_at, trace.consumers(tensor.id)[:_TENSORS_FOLLOWED].tolist()):
            fate.is_a_mask |= _is_the_mask(use, tensor)
            if share := _share_dropped(trace, use, tensor):
                fate.shares_dropped.append(share)
            else:
                queue += [(trace.tensor(each), is_whole and use.site.name != "split") for each in use.outputs]
    return fate


def _is_the_mask(use: Execution, tensor: Tensor) -> bool:
    if tensor.spec.dtype != "bool" or use.site.name not in _TAKES_A_MASK:
        return False
    is_first = use.inputs[0] == tensor.id
    return is_first if use.site.name in ("where", "nonzero") else not is_first


def _share_dropped(trace: Trace, use: Execution, tensor: Tensor) -> float:
    """Of the tensor's elements. NaN for a mask, as the trace does not count its true elements."""
    others = [trace.tensor(each) for each in use.inputs if each != tensor.id]
    if use.site.name in CHOICES | _COMBINES_MASKS and any(holds_truth_values(trace, each) for each in others):
        return math.nan
    if use.site.name not in ("gather", "slice") or use.inputs[0] != tensor.id or not use.outputs:
        return 0
    whole, part = tensor.spec, trace.tensor(use.outputs[0]).spec
    is_best_of_top_k = len(whole.shape) > 1 and part.shape == whole.shape[:-1]
    return 0 if is_best_of_top_k or part.size >= whole.size else 1 - part.size / whole.size
