"""Whether a fault that survives float64 may come from rounding that took place before the earliest kept values.

`log(p)` is infinite in any dtype if `p` was kept as 0, but the softmax that made it would have given 1e-87. So each
value that the step computed is moved by as much as rounding could have moved it, to see whether that cures the fault.
"""

import zlib
from collections.abc import Callable

import numpy as np

from eagerdbg.analysis.lifting import Lifting
from eagerdbg.analysis.lifting.graph import FLOATS
from eagerdbg.analysis.replay.running import Arrays
from eagerdbg.engine.shapes import Array
from eagerdbg.families import MOVES
from eagerdbg.log.dtypes import LARGEST_FINITE
from eagerdbg.log.layout import INF
from eagerdbg.trace.model import Execution, Tensor
from eagerdbg.trace.trace import Trace

EPSILON = {"float16": 2.0**-11, "bfloat16": 2.0**-8, "float32": 2.0**-24, "float64": 2.0**-53}
_TINY = 1e-60
_LOOKBACK = 64
_ROW = 2  # Elements.
# Their results are exact, or are the program's data.
_EXACT = {"arange", "bernoulli", "ceil", "enter", "eye", "fill", "floor", "linspace", "normal", "one_hot", "round"}
_EXACT |= {"sign", "uniform", "zero", "ones", "ones_like", "new_ones", "zeros", "zeros_like", "new_zeros"}
_CHOOSING = MOVES | {"abs", "clip", "max", "maximum", "min", "minimum", "neg", "relu"}
# Outside float16, they give 0 only for a 0.
_KEEP_ZEROS = {
    "addmm",
    "conv",
    "conv2d",
    "div",
    "matmul",
    "mean",
    "mul",
    "norm",
    "pow",
    "sqrt",
    "square",
    "sum",
    "tanh",
}
_MAKE_ZEROS = {"relu", "threshold_backward", "native_dropout"}


def doubtful_leaves(lifting: Lifting, leaves: Arrays, step: int, is_cured: Callable[[Arrays], bool]) -> list[int]:
    """The leaves that were rounded, if their rounding can account for the fault. Otherwise none."""
    moves = {at: move for at, array in leaves.items() if (move := _uncertainty(lifting, at, array, step)) is not None}
    for direction in (1, -1) if moves else ():
        if is_cured(leaves | {at: move(direction) for at, move in moves.items()}):
            return list(moves)
    return []


def _uncertainty(lifting: Lifting, at: int, array: Array, step: int) -> Callable[[int], Array] | None:
    dtype, tensors = lifting.graph.nodes[at].dtype, lifting.tensors.get(at)
    if dtype not in FLOATS or dtype == "float64" or not tensors:
        return None
    trace = lifting.trace
    makers = _rounding_ops(trace, tensors[0], step, _chooses)
    if not makers:
        return None
    wide = array.astype("float64")
    # Equal numbers from one op most likely had equal operands, so they move together.
    salt = zlib.crc32(_kind_of(makers[0]).encode())
    hashes = (wide.view(np.uint64) >> np.uint64(20)) * np.uint64(2 * salt + 1) % np.uint64(1009)
    relative = EPSILON[dtype] * (1 + hashes / 1009) / 4
    zero_makers = _rounding_ops(trace, tensors[0], step, _keeps_zeros(trace), _MAKE_ZEROS)
    doubtful_zeros = (wide == 0) & bool(zero_makers)
    if wide.shape[-1:] >= (_ROW,) and all(_subtracts_twins(trace, each) for each in zero_makers):
        doubtful_zeros &= wide.any(axis=-1, keepdims=True)
    overflowed = any(_overflowed(each) for each in _rounding_ops(trace, tensors[0], step, _inherits(trace)))

    def moved(direction: int) -> Array:
        result = np.where(doubtful_zeros, direction * _TINY, wide * (1 + direction * relative))
        return np.where(np.isinf(wide), np.sign(wide) * 2 * LARGEST_FINITE[dtype], result) if overflowed else result

    return moved


def _subtracts_twins(trace: Trace, execution: Execution) -> bool:
    """Two rows from the same layer that are equal in every element are the same sample, not an accident of rounding."""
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
        return name in _CHOOSING or (not is_half and (name in _KEEP_ZEROS or name == "cast"))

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
    exact: frozenset[str] | set[str] = frozenset(),
) -> list[Execution]:
    """The nearest ops of this step behind the tensor, looking past those that `passes` accepts."""
    found, pending, seen = [], [tensor], {tensor.id}
    while pending and len(seen) < _LOOKBACK:
        tensor = pending.pop(0)
        producer = trace.producer(tensor)
        earlier = tensor.sighting.parents if tensor.sighting else ()
        if producer and not _is_given(trace, producer, step) and producer.site.name not in exact:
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
