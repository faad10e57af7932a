"""Faults that leave finite numbers, on which a later op fails: an infinity turns into 0, or an integer wraps round."""

from itertools import islice
from typing import NamedTuple

from eagerdbg.analysis.explain.findings import Cause
from eagerdbg.analysis.explain.lineage import Lineage
from eagerdbg.analysis.explain.scene import Scene
from eagerdbg.analysis.places import Place
from eagerdbg.analysis.wording import op_at_line, spoken
from eagerdbg.blame import Blame, Source, most_suspect
from eagerdbg.families import EXPONENTIALS, KEEPS_ZERO, LOGARITHMS
from eagerdbg.log.layout import INF, NEG_INF
from eagerdbg.trace.model import Execution, Tensor
from eagerdbg.trace.trace import Trace

_TENSORS_EXAMINED = 32
# The infinities in their critical argument which these ops turn into 0.
_ABSORBS = {
    **dict.fromkeys(["div", "pow", "reciprocal", "rsqrt"], INF),
    **dict.fromkeys(["exp", "exp2", "sigmoid", "softmax", "softplus"], NEG_INF),
}
_ZERO_IF_ANY_IS = {"matmul", "mul"}
_ADDS_UP = {"add", "mean", "sum"}


class Vanished(NamedTuple):
    """A computed infinity, and the op that made a 0 of it."""

    tensor: Tensor
    blame: Blame
    absorber: Execution


def vanished_infinity(lineage: Lineage, scene: Scene) -> Vanished | None:
    """For an op that fails over zeros, or whose derivative does."""
    trace, failing = scene.trace, scene.forward if scene.execution.site.derivative else scene
    zeros = failing and failing.argument(failing.critical)
    queue = [zeros] if isinstance(zeros, Tensor) else []
    for tensor in islice(queue, _TENSORS_EXAMINED):
        if (producer := trace.producer(tensor)) is None:
            continue
        found = _absorbed(lineage, Scene(trace, producer, tensor, INF))
        if found and _accounts_for_zeros(found.tensor, tensor, scene):
            return found
        if producer.site.name in _ZERO_IF_ANY_IS | KEEPS_ZERO:
            queue += lineage.parents(tensor, producer)[: None if producer.site.name in _ZERO_IF_ANY_IS else 1]
    return None


def _absorbed(lineage: Lineage, scene: Scene) -> Vanished | None:
    kinds, given = _ABSORBS.get(scene.name, 0), scene.argument(scene.critical)
    if not isinstance(given, Tensor) or not given.flags & kinds:
        return None
    blame = most_suspect(each for kind, each in lineage.blames(given.id).items() if kind & kinds)
    if blame is None or blame.source is not Source.COMPUTED or _is_meant_to_vanish(scene, blame):
        return None
    return Vanished(given, blame, scene.execution)


def _is_meant_to_vanish(scene: Scene, blame: Blame) -> bool:
    """As in 1 / (1 + exp(900)) and exp(log(0)): a wider type would give 0 too, or as good as."""
    origin = scene.trace.producer(scene.trace.tensor(blame.origin))
    if origin is None or origin.site.name in EXPONENTIALS | LOGARITHMS:
        return True
    return _ABSORBS[scene.name] == NEG_INF and origin.site.name not in ("div", "reciprocal")


def _accounts_for_zeros(infinite: Tensor, absorbed: Tensor, failing: Scene) -> bool:
    """A few stray infinities are not why whole rows are 0."""
    if absorbed.norm == 0 or infinite.spec.size == 1:
        return True
    infinities = infinite.counts.pos_inf + infinite.counts.neg_inf
    return infinities * failing.result.spec.size >= failing.count * infinite.spec.size > 0


def wrapped_integer(scene: Scene, is_negative: bool) -> Cause | None:
    """For an op that fails over a negative number or a 0, which its maker gives only by wrapping round."""
    for maker in scene.makers(scene.critical):
        dtype = scene.trace.tensor(maker.outputs[0]).spec.dtype
        if "int" in dtype and _stays_clear(scene.trace, maker, dtype, is_negative):
            name, result = spoken(maker.site.name), "a negative number" if is_negative else "0"
            text = (
                f"{dtype} overflow: {name} wraps round to {result}, on which {op_at_line(scene.execution.site)} fails"
            )
            return Cause(Place.of(maker), "overflow", text, f"convert the integers to floating point before {name}")
        if not is_negative or maker.site.name not in _ADDS_UP:
            break
    return None


def _stays_clear(trace: Trace, maker: Execution, dtype: str, of_negatives: bool) -> bool:
    """Whether true arithmetic would: a square is never negative, and neither 2 ** n nor an unsigned n + 1 is 0."""
    first, second, *_ = [*trace.arguments(maker).values(), None, None]
    positive = [isinstance(each, int) and each > 0 for each in (first, second)]
    name, is_own_product = maker.site.name, len(maker.inputs) == 2 and len({*maker.inputs}) == 1
    if name == "pow" and positive[0]:
        return True
    if not of_negatives:
        return name == "add" and dtype.startswith("uint") and any(positive)
    is_square = name == "square" or (name == "mul" and is_own_product) or (name == "pow" and second == 2)
    return is_square and dtype != "int64"  # Beside a square that wide, another term is likelier to be negative.
