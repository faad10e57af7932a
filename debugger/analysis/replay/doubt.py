"""Whether a fault that survives float64 may come from rounding that took place before the earliest kept values.

`log(p)` is infinite in any dtype if `p` was kept as 0, but the softmax that made it would have given 1e-87. So each
value that the step computed is moved by as much as rounding could have moved it, to see whether that cures the fault.
"""

import itertools
import zlib
from collections.abc import Callable, Container

import numpy as np

from eagerdbg.analysis.lifting import Lifting
from eagerdbg.analysis.lifting.graph import EPSILON, FLOATS
from eagerdbg.analysis.replay.recovery import Recovery
from eagerdbg.analysis.replay.running import Arrays, Runner
from eagerdbg.engine.shapes import Array
from eagerdbg.families import MOVES
from eagerdbg.log.dtypes import LARGEST_FINITE
from eagerdbg.log.layout import INF
from eagerdbg.trace.model import Execution, Tensor
from eagerdbg.trace.trace import Trace

_TINY = 1e-60  # What a 0 may have been.
_NOISE = 64  # Times the effect of moving the leaves, which is by a third of one rounding.
_LOOKBACK = 64  # Tensors.
_TRIED_ALONE = 4  # Leaves, to name the one that matters.
# Their results are exact, or are the program's data.
_EXACT = {"arange", "bernoulli", "ceil", "enter", "eye", "fill", "floor", "linspace", "normal", "one_hot", "round"}
_EXACT |= {"sign", "uniform", "zero", "ones", "ones_like", "new_ones", "zeros", "zeros_like", "new_zeros"}
_CHOOSING = MOVES | {"abs", "clip", "max", "maximum", "min", "minimum", "neg", "relu"}
# Outside float16, they give 0 only for a 0.
_KEEP_ZEROS = {"addmm", "cast", "conv", "conv2d", "matmul", "mean", "norm", "sum"}
_KEEP_ZEROS |= {"div", "mul", "pow", "sqrt", "square", "tanh"}
_LINEAR = {"addmm", "cast", "conv", "linear", "matmul"}
_MAKE_ZEROS = {"relu", "threshold_backward", "native_dropout"}


def doubtful_leaves(lifting: Lifting, leaves: Arrays, step: int, is_cured: Callable[[Arrays], bool]) -> list[int]:
    """The leaves that were rounded, if their rounding can account for the fault. Otherwise none."""
    moves = _moves(lifting, leaves, step)
    for direction in (1, -1) if moves else ():
        if is_cured(leaves | {at: move(direction) for at, move in moves.items()}):
            alone = (at for at in list(moves)[::-1][:_TRIED_ALONE] if is_cured(leaves | {at: moves[at](direction)}))
            return list(itertools.islice(alone, 1)) or list(moves)
    return []


def spurious_differences(recovery: Recovery, target: int, step: int) -> list[int]:
    """The subtractions that gave 0, and in float64 give only the rounding of a leaf that just one side depends on.

    That happens when two branches did the same work, and the kept values reach further back in one of them.
    """
    lifting, graph, leaves = recovery.lifting, recovery.graph, recovery.leaves([target])
    moves = _moves(lifting, leaves, step)
    suspects = []
    for at in graph.reach([target], leaves) if moves else ():
        node = graph.nodes[at]
        if node.op in ("add", "sub") and at not in leaves and not recovery.values[at].all():
            sides = [set(graph.reach([each], leaves)) for each in node.operands]
            has_constant = any(graph.nodes[each].scalar is not None for each in node.operands)
            if not has_constant and not (sides[0] ^ sides[1]).isdisjoint(moves):
                suspects.append(at)
    runner = Runner(lifting, wide=True, dims=recovery.dims)
    wide = runner.run(suspects, leaves)
    moved = runner.run(suspects, leaves | {at: move(1) for at, move in moves.items()})
    spurious = []
    for at in suspects:
        lost = (recovery.values[at] == 0) & (wide[at] != 0) & np.isfinite(wide[at])
        if lost.any() and np.mean(np.abs(wide[at][lost]) <= _NOISE * np.abs(moved[at][lost] - wide[at][lost])) >= 0.5:
            spurious.append(at)
    return spurious


def _moves(lifting: Lifting, leaves: Arrays, step: int) -> dict[int, Callable[[int], Array]]:
    """For each leaf that was rounded, what it might have been: further from 0, given 1, or nearer, given -1."""
    return {at: move for at, array in leaves.items() if (move := _uncertainty(lifting, at, array, step)) is not None}


def _uncertainty(lifting: Lifting, at: int, array: Array, step: int) -> Callable[[int], Array] | None:
    dtype, tensors = lifting.graph.nodes[at].dtype, lifting.tensors.get(at)
    if dtype not in FLOATS or dtype == "float64" or not tensors:
        return None
    trace = lifting.trace
    makers = _rounding_ops(trace, tensors[0], step, _chooses)
    if not makers:
        return None
    wide = array.astype("float64")
    relative = EPSILON[dtype] * (1 + _scattered(wide, makers[0])) / 4
    zero_makers = _rounding_ops(trace, tensors[0], step, _keeps_zeros(trace), _MAKE_ZEROS)
    doubtful_zeros = (wide == 0) & bool(zero_makers)
    has_rows = wide.ndim > 0 and wide.shape[-1] > 1
    if has_rows and all(_zero_rows_are_exact(trace, each) for each in zero_makers):
        doubtful_zeros &= wide.any(axis=-1, keepdims=True)
    overflowed = any(_overflowed(each) for each in _rounding_ops(trace, tensors[0], step, _inherits(trace)))

    def moved(direction: int) -> Array:
        result = np.where(doubtful_zeros, direction * _TINY, wide * (1 + direction * relative))
        return np.where(np.isinf(wide), np.sign(wide) * 2 * LARGEST_FINITE[dtype], result) if overflowed else result

    return moved


def _scattered(wide: Array, maker: Execution) -> Array:
    """A hash from 0 to 1. Equal numbers from one op most likely had equal operands, so they get the same."""
    salt = np.uint64(zlib.crc32(_kind_of(maker).encode()))
    return np.asarray(wide.view(np.uint64) % np.uint64(1_000_003) * salt % np.uint64(1009) / 1009)


def _zero_rows_are_exact(trace: Trace, execution: Execution) -> bool:
    """A whole row of zeros is no accident of rounding if it is a blank sample, or one sample taken from itself."""
    if execution.site.name in _LINEAR and execution.site.phase == "forward":
        return True
    if execution.site.name != "sub" or len(execution.inputs) != 2:
        return False
    sides = [_rounding_ops(trace, trace.tensor(each), execution.step, _chooses) for each in execution.inputs]
    return len({tuple(_kind_of(maker) for maker in side[:1]) for side in sides}) == 1


def _kind_of(execution: Execution) -> str:
    return f"{execution.site.name} {execution.site.stack.module}"


def _chooses(execution: Execution) -> bool:
    return execution.site.name in _CHOOSING


def _keeps_zeros(trace: Trace) -> Callable[[Execution], bool]:
    def passes(execution: Execution) -> bool:
        name, is_half = execution.site.name, trace.tensor(execution.outputs[0]).spec.dtype == "float16"
        return name in _CHOOSING or (name in _KEEP_ZEROS and not is_half)

    return passes


def _inherits(trace: Trace) -> Callable[[Execution], bool]:
    return lambda execution: any(trace.tensor(each).flags & INF for each in execution.inputs)


def _overflowed(execution: Execution) -> bool:
    """As opposed to writing a mask."""
    return bool(execution.flags & INF) and execution.site.name not in MOVES


def _rounding_ops(
    trace: Trace,
    tensor: Tensor,
    step: int,
    passes: Callable[[Execution], bool],
    exact: Container[str] = (),
) -> list[Execution]:
    """The nearest ops of this step behind the tensor, looking past those that `passes` accepts."""
    found, pending, seen = [], [tensor], {tensor.id}
    while pending and len(seen) < _LOOKBACK:
        tensor = pending.pop(0)
        producer = trace.producer(tensor)
        earlier = tensor.sighting.parents if tensor.sighting else ()
        is_weight = (name := trace.name_of(tensor)) and not name.endswith(".grad")
        if producer and not is_weight and not _is_given(trace, producer, step) and producer.site.name not in exact:
            if passes(producer):
                earlier = producer.inputs
            else:
                found.append(producer)
        pending += [each for each in map(trace.tensor, set(earlier) - seen) if each.spec.dtype in FLOATS]
        seen.update(earlier)
    return found


def _is_given(trace: Trace, producer: Execution, step: int) -> bool:
    site = producer.site
    is_exact = site.name in _EXACT or site.name.startswith("rand")
    from_integers = not any(trace.tensor(each).spec.dtype in FLOATS for each in producer.inputs)
    return is_exact or from_integers or site.phase == "data" or producer.step != step
