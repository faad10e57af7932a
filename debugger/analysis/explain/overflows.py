"""Why a number left its type's range, and where the large values came from."""

import math
from collections import Counter
from dataclasses import replace
from itertools import pairwise
from operator import itemgetter
from typing import NamedTuple

from eagerdbg.analysis.explain.findings import Cause, Reason
from eagerdbg.analysis.explain.scans import operand_norms_before
from eagerdbg.analysis.explain.scene import Scene
from eagerdbg.analysis.explain.sources import last_write, source_of
from eagerdbg.analysis.places import place_of
from eagerdbg.analysis.wording import line_of, number, op_at_line, spoken
from eagerdbg.families import ELEMENTWISE, EXPONENTIALS
from eagerdbg.log.dtypes import LARGEST_FINITE, is_inexact
from eagerdbg.log.layout import NAN, NEG_INF, VIEW
from eagerdbg.trace.model import Execution, Tensor
from eagerdbg.trace.trace import Trace

_MAX_HOPS = 400
_MANY_PASSES = 5
_MODEST = 30  # A norm that calls for no explanation.
_LOOP_FIX = "make each pass of the loop amplify less (a smaller step size or weights), or bound its state (a clamp)"
_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**"}


def overflow(scene: Scene) -> Reason | None:
    dtype = scene.result.spec.dtype
    limit = LARGEST_FINITE.get(dtype, math.inf)
    elements = [abs(each) for each in map(scene.largest, scene.operands) if each is not None]
    norms = [abs(each.norm) for each in scene.operands if math.isfinite(each.norm)]
    if scene.kind == NAN and max(elements + norms, default=0) < math.sqrt(limit) / 100:
        return None
    what = _formula(scene)
    if not what and (elements or norms):
        size = f"as large as {number(max(elements))}" if elements else f"of norm up to {number(max(norms))}"
        what = f"the result of {spoken(scene.name)}, on operands {size},"
    what = what or f"the result of {spoken(scene.name)}"
    bound = f"the largest {dtype}, {limit:.5g}" if math.isfinite(limit) else "the range of its type"
    return Reason("overflow", f"{dtype} overflow{scene.where}: {what} is beyond {bound}", _fix(scene, dtype, limit))


def _formula(scene: Scene) -> str:
    if scene.name not in ELEMENTWISE or (first := scene.number(0)) is None:
        return ""
    if scene.name == "cast":
        return number(first)
    if scene.name in _SYMBOLS and (second := scene.number(1)) is not None:
        return f"{number(first)} {_SYMBOLS[scene.name]} {number(second)}"
    return f"{scene.name}({number(first)})" if len(scene.operands) == 1 else ""


def _fix(scene: Scene, dtype: str, limit: float) -> str:
    if scene.name in EXPONENTIALS:
        bound = math.floor(math.log(limit)) if math.isfinite(limit) else 80
        return f"clamp the exponent to well below {bound}, or use a stable form such as softmax, logsumexp or softplus"
    values = [each for each in (scene.number(0), scene.number(1)) if each is not None]
    if scene.kind == NEG_INF and scene.name == "add" and min(values, default=0) < -limit / 2:
        return "this adds to a mask that is already the lowest number: combine masks as booleans, and fill once"
    if scene.kind == NEG_INF and scene.name in ("cast", "mul") and any(map(_is_power_of_ten, values)):
        return "mask with finfo(dtype).min of the narrow type, or half of it, in place of a fixed large number"
    if dtype != "float16":
        return "normalise or clamp the large input, or work with logarithms"
    if scene.name == "cast":
        return "rescale or clip these values before the cast, or keep this layer in float32 or bfloat16"
    return "run this op in float32 or bfloat16, or scale its input down first"


def _is_power_of_ten(value: float) -> bool:
    """A large round number, such as -1e9, is a mask's stand-in for -inf."""
    return 1e4 < abs(value) < math.inf and abs(math.remainder(math.log10(abs(value)), 1)) < 1e-6


class Swelling(NamedTuple):
    """The tensors that the largest operand of an op took its size from, nearest first."""

    tensors: list[Tensor]
    producers: list[Execution]  # Of those that an op made.


def find_swelling(scene: Scene) -> Swelling:
    """Follows the largest operand back, until the values are of a modest size or come from outside."""
    trace, swelling = scene.trace, Swelling([], [])
    size, tensor = _largest(trace, scene.execution)
    modest = max(math.sqrt(size), _MODEST) if math.isfinite(size) else 1e4
    while tensor is not None and size > modest and len(swelling.tensors) < _MAX_HOPS:
        swelling.tensors.append(tensor)
        producer = trace.producer(tensor)
        if producer is None:
            tensor = None if trace.name_of(tensor) else last_write(trace, tensor)
            continue
        swelling.producers.append(producer)
        if producer.site.name == "nan_to_num" or trace.name_of(tensor):
            break
        size, tensor = _largest(trace, producer)
    return swelling


def _largest(trace: Trace, execution: Execution) -> tuple[float, Tensor | None]:
    sized = [(_size(trace, operand), operand) for operand in map(trace.tensor, execution.inputs)]
    return max(sized, key=itemgetter(0), default=(0.0, None))


def _size(trace: Trace, tensor: Tensor) -> float:
    """A part of a tensor has no norm of its own, and may hold all the large values of the whole."""
    while math.isnan(tensor.norm) and tensor.flags & VIEW and is_inexact(tensor.spec.dtype):
        whole = source_of(trace, tensor)
        if whole is None:
            return math.inf
        tensor = whole
    return 0.0 if tensor.nonfinite or math.isnan(tensor.norm) else abs(tensor.norm)


def _snowball(scene: Scene) -> list[float]:
    """The last few norms of the op's first operand, if they soar as in a loop that feeds on its own result."""
    if not scene.operands or scene.execution.site.derivative:
        return []
    before = operand_norms_before(scene.trace, scene.execution, 0, in_own_step=True)
    norms = [*before[-3:].tolist(), abs(scene.operands[0].norm)]
    return norms if len(norms) > 3 and all(0 < 10 * a < b for a, b in pairwise(norms)) else []


def with_source_of_size(scene: Scene, cause: Cause, swelling: Swelling) -> Cause:
    trace = scene.trace
    for site, passes in Counter(each.site for each in swelling.producers).most_common(1):
        if passes >= _MANY_PASSES:
            cause = cause.adding(f"; the values grew over {passes} or more passes through {line_of(site.stack)}")
            return replace(cause, fix=_LOOP_FIX)
    if norms := _snowball(scene):
        growth = f"; the norm of its operand has soared from call to call: {', '.join(map(number, norms))}"
        return replace(cause.adding(growth), fix=_LOOP_FIX)
    last = swelling.tensors[-1] if swelling.tensors else None
    place = place_of(trace, last) if last else None
    if last is None or place is None or math.isnan(last.norm):
        return cause
    if name := trace.name_of(last):
        return cause.adding(f"; {name} has a norm of {number(abs(last.norm))}")
    only_many = abs(last.norm) < _MODEST * math.sqrt(last.spec.size)  # Its norm comes from its number of elements.
    if only_many or place.site.stack.user_frame == cause.place.site.stack.user_frame:
        return cause
    if place.site.phase == "data":
        return cause.adding(f"; the large values enter at {line_of(place.site.stack)}")
    return cause.adding(f"; the large values come from {op_at_line(place.site)}")
