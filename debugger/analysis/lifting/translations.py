"""What each recorded op is in the engine's terms, by its common name.

Frameworks agree on the order of an op's operands but not on its parameters' names, so `call.get` lists them all.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from eagerdbg.analysis.lifting.calls import Call
from eagerdbg.analysis.lifting.graph import Expr, Unsupported
from eagerdbg.engine.ops import find_op
from eagerdbg.engine.shapes import Dims

_AXIS = "dim axis reduction_indices"
_MAX_GUESSED_AXES = 8


def translate(call: Call) -> Expr:
    if call.framework == "engine":
        return _engine_op(call)
    if call.name not in _TRANSLATIONS or (call.slot and call.name != "split"):
        raise Unsupported("the engine lacks this op")
    call.refuse("where initial rounding_mode weights")
    return _TRANSLATIONS[call.name](call)


def _engine_op(call: Call) -> Expr:
    if call.execution.site.op_type == "engine.constant":
        return _filled(call, call.get("value"))
    op = find_op(call.execution.site.op_type.removeprefix("engine."))
    operands = [each for name, each in call.arguments.items() if name not in (*op.attributes, "operands")]
    attrs = {name: each for name, each in call.arguments.items() if name in op.attributes}
    if op.name == "seed":
        return _filled(call, 1)
    if op.name in ("identity", "detach"):
        return call.x
    return call.apply(op.name, *operands, *call.get("operands", []), **attrs)


def _same(op: str, arity: int) -> Callable[[Call], Expr]:
    return lambda call: call.apply(op, *(call[position] for position in range(arity)))


def _scaled(x: Expr, factor: Any) -> Expr:
    return x if not isinstance(factor, Expr) and factor == 1 else x * factor


def _add(call: Call) -> Expr:
    if isinstance(call[0], list):
        return sum(call[0][1:], call.graph.operand(call[0][0]))
    return call.x + _scaled(call.y, call.get("alpha", 1))


def _clip(call: Call) -> Expr:
    low, high = call.get("min a_min clip_value_min 1", None), call.get("max a_max clip_value_max 2", None)
    if low is None and high is None:  # PyTorch's ops over lists call the one bound `scalar`.
        low, high = (call[1], None) if call.is_called("min") else (None, call[1])
    return call.x.clip(low, high)


def _filled(call: Call, number: Any) -> Expr:
    if not isinstance(number, Expr) and call.result.dtype == "float16":
        with np.errstate(over="ignore"):
            number = float(np.float16(number))
    elif not isinstance(number, Expr) and "float" in call.result.dtype:
        number = float(number)
    return _stretched(call, call.graph.operand(number))


def _stretched(call: Call, x: Expr) -> Expr:
    return x if x.shape == call.result.shape else x.broadcast(call.result.shape)


def _over_axes(call: Call) -> dict[str, Any]:
    before, after = call.x.shape, call.result.shape
    axis = call.get(f"{_AXIS} 1", 0 if call.is_called("reduce") else None) if after else None
    if isinstance(axis, Expr):
        axis = _reduced_axes(before, after)
    return {"axis": None if axis == [] else axis, "keepdims": len(before) == len(after)}


def _reduced_axes(before: Dims, after: Dims) -> tuple[int, ...]:
    """TensorFlow passes the axes as a tensor, but the shapes mostly tell."""
    keepdims, candidates = len(before) == len(after), range(min(len(before), _MAX_GUESSED_AXES))
    fitting = [
        axes
        for count in range(len(candidates) + 1)
        for axes in itertools.combinations(candidates, count)
        if after == tuple(1 if at in axes else size for at, size in enumerate(before) if keepdims or at not in axes)
    ]
    if len({tuple(at for at in axes if before[at] > 1) for axes in fitting}) != 1:
        raise Unsupported("the trace lacks the axes")
    return fitting[0]


def _reduction(op: str) -> Callable[[Call], Expr]:
    return lambda call: call.apply(op, call.x, **_over_axes(call))


def _extreme(op: str, of_two: str) -> Callable[[Call], Expr]:
    return lambda call: call.apply(of_two, call.x, call.y) if "other" in call.arguments else _reduction(op)(call)


def _variance(call: Call) -> Expr:
    ddof = call.get("correction ddof unbiased", int(call.framework == "torch"))
    if isinstance(ddof, Expr) or ddof != int(ddof):
        raise Unsupported("the correction is not a whole number")
    return call.x.var(**_over_axes(call), ddof=int(ddof))


def _norm(call: Call) -> Expr:
    order, axes = call.get("ord p", "fro"), _over_axes(call)
    is_matrix = call.framework == "numpy" and call.x.ndim - len(call.result.shape) > 1
    if order == "fro" or (order == 2 and not is_matrix):
        return call.apply("norm", call.x, **axes)
    if order in (1, math.inf) and not is_matrix:
        return call.apply("sum" if order == 1 else "max", abs(call.x), **axes)
    raise Unsupported("the engine lacks this order of norm")


def _softmax(op: str) -> Callable[[Call], Expr]:
    def translation(call: Call) -> Expr:
        if call.is_called("safe", "masked"):
            raise Unsupported("the engine lacks this op")
        return call.apply(op, call.x, axis=call.get(_AXIS, None if call.framework == "numpy" else -1))

    return translation


def _softplus(call: Call) -> Expr:
    beta = call.get("beta", 1)
    return call.apply("softplus", call.x) if beta == 1 else call.apply("softplus", call.x * beta) / beta


def _matmul(call: Call) -> Expr:
    x = call.x.swapaxes(-1, -2) if call.get("transpose_a adj_x", False) else call.x
    return x @ (call.y.swapaxes(-1, -2) if call.get("transpose_b adj_y", False) else call.y)


def _add_product(call: Call) -> Expr:
    product = _scaled(call.y @ call[2], call.get("alpha", 1))
    return product if call.get("beta", 1) == 0 else _scaled(call.x, call.get("beta", 1)) + product


def _conv(call: Call) -> Expr:
    if call.get("transposed") or call.get("groups") != 1 or set(call.get("dilation")) != {1}:
        raise Unsupported("the engine lacks this kind of convolution")
    result = call.apply("conv2d", call.x, call.y, stride=call.get("stride"), padding=call.get("padding"))
    bias = call.get("bias", None)
    return result if bias is None else result + call.graph.operand(bias).reshape(-1, 1, 1)


def _layer_norm(call: Call) -> Expr:
    x, axes = call.x, tuple(range(-len(call.get("normalized_shape")), 0))
    normal = (x - x.mean(axes, True)) * call.apply("rsqrt", x.var(axes, True) + call.get("eps"))
    scaled = _scaled(normal, call.get("weight", 1))
    return scaled if call.get("bias", None) is None else scaled + call.get("bias")


def _mse(call: Call) -> Expr:
    errors, reduction = (call.x - call.y) ** 2, call.get("reduction", 1)
    return call.apply({1: "mean", 2: "sum"}[reduction], errors) if reduction else errors


def _transpose(call: Call) -> Expr:
    if call.is_called("moveaxis"):
        raise Unsupported("the engine lacks this op")
    if call.is_called("mt"):
        return call.x.swapaxes(-1, -2)
    if call.get("dim0 axis1", None) is not None:
        return call.x.swapaxes(call.get("dim0 axis1"), call.get("dim1 axis2"))
    return call.apply("transpose", call.x, axes=call.get("dims axes perm", None))


def _along(call: Call, axis: int, part: Any) -> Expr:
    return call.x[(*[slice(None)] * (axis % max(call.x.ndim, 1)), part)]


def _indexed(call: Call) -> Expr:
    """`x[key]`. A mask makes the result's shape depend on the values, which a graph cannot say."""
    key = call.get("indices") if call.is_called("index") else call.arguments["key"]
    parts = [
        slice(*each["slice"]) if isinstance(each, dict) else ... if isinstance(each, str) else each
        for each in (key if isinstance(key, list) else [key])
    ]
    if any(isinstance(each, list) or (isinstance(each, Expr) and each.dtype == "bool") for each in parts):
        raise Unsupported("the engine cannot read this index")
    return call.x[tuple(slice(None) if each is None and call.is_called("index") else each for each in parts)]


def _slice(call: Call) -> Expr:
    if call.is_called("select"):
        return _along(call, call.get("dim"), call.get("index"))
    if call.framework != "torch":
        return _indexed(call)
    return _along(call, call.get("dim", 0), slice(call.get("start", None), call.get("end", None), call.get("step", 1)))


def _split(call: Call) -> Expr:
    axis = call.get("dim", 0)
    if call.is_called("unbind"):
        return _along(call, axis, call.slot)
    sizes = call.get("split_size split_sizes")
    start = sum(sizes[: call.slot]) if isinstance(sizes, list) else sizes * call.slot
    return _along(call, axis, slice(start, start + call.result.shape[axis]))


def _gather(call: Call) -> Expr:
    if call.is_called("embedding"):
        return call.apply("take", call.x, call.y, axis=0)
    if call.is_called("along") or (call.is_called("gather") and call.framework == "torch"):
        return call.apply("gather", call.x, call.get("index indices"), axis=call.get(_AXIS))
    if call.is_called("select"):
        return call.apply("take", call.x, call.get("index"), axis=call.get(_AXIS))
    return _indexed(call)


def _stack(call: Call) -> Expr:
    axis = call.get(_AXIS, 0) % len(call.result.shape)
    parts = [each.reshape((*each.shape[:axis], 1, *each.shape[axis:])) for each in call.operands]
    return call.apply("concat", *parts, axis=axis)


def _logical(op: str) -> Callable[[Call], Expr]:
    return lambda call: call.apply(op, *call.operands)


_UNARY = "abs acos asin atanh cos erf exp expm1 floor isfinite log log1p neg relu rsqrt sigmoid sign silu sin sqrt tanh"
_BINARY = "div eq ge gt hypot le logaddexp lt maximum minimum mul ne pow"

_TRANSLATIONS: dict[str, Callable[[Call], Expr]] = {
    **{op: _same(op, 1) for op in _UNARY.split()},
    **{op: _same(op, 2) for op in _BINARY.split()},
    **{op: _reduction(op) for op in ("sum", "mean", "prod", "logsumexp")},
    **{f"{kind}_{op}": _logical(f"logical_{op}") for kind in ("logical", "bitwise") for op in ("and", "or", "not")},
    "add": _add,
    "sub": lambda call: call.x - _scaled(call.y, call.get("alpha", 1)),
    "rsub": lambda call: call.y - _scaled(call.x, call.get("alpha", 1)),
    "reciprocal": lambda call: 1 / call.x,
    "square": lambda call: call.x**2,
    "squared_difference": lambda call: (call.x - call.y) ** 2,
    "exp2": lambda call: 2**call.x,
    "log2": lambda call: call.x.log() * (1 / math.log(2)),
    "log10": lambda call: call.x.log() * (1 / math.log(10)),
    "softplus": _softplus,
    "log_sigmoid_forward": lambda call: -call.apply("softplus", -call.x),
    "gelu": lambda call: call.apply("gelu", call.x, approximate=call.get("approximate", None) in ("tanh", True)),
    "isnan": lambda call: call.x != call.x,
    "addcmul": lambda call: call.x + _scaled(call.y, call.get("value scalars", 1)) * call[2],
    "addcdiv": lambda call: call.x + _scaled(call.y, call.get("value scalars", 1)) / call[2],
    "lerp": lambda call: call.x + (call.y - call.x) * call[2],
    "clip": _clip,
    "where": _same("where", 3),
    "masked_fill": lambda call: call.apply("where", call.y, call[2], call.x),
    "max": _extreme("max", "maximum"),
    "min": _extreme("min", "minimum"),
    "var": _variance,
    "std": lambda call: _variance(call).sqrt(),
    "norm": _norm,
    "softmax": _softmax("softmax"),
    "log_softmax": _softmax("log_softmax"),
    "matmul": _matmul,
    **dict.fromkeys(("addmm", "addmv", "baddbmm"), _add_product),
    "conv": _conv,
    "layer_norm": _layer_norm,
    "mse_loss": _mse,
    # Every translation ends in a cast to the recorded dtype, so only the shape is left to these.
    **dict.fromkeys(("broadcast", "cast", "copy", "identity"), lambda call: _stretched(call, call.x)),
    "reshape": lambda call: call.x if call.x.shape == call.result.shape else call.x.reshape(call.result.shape),
    "transpose": _transpose,
    "slice": _slice,
    "split": _split,
    "gather": _gather,
    "concat": lambda call: call.apply("concat", *(each for each in call[0] if each.size), axis=call.get(_AXIS, 0)),
    "stack": _stack,
    "fill": lambda call: _filled(call, call.get("fill_value value s")),
    **dict.fromkeys(("zero", "zeros", "zeros_like", "new_zeros"), lambda call: _filled(call, 0)),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), lambda call: _filled(call, 1)),
    # Fused derivatives. Most of a backward pass is made of the ordinary ops above.
    "sigmoid_backward": lambda call: call.x * (1 - call.y) * call.y,
    "tanh_backward": lambda call: call.x * (1 - call.y * call.y),
    "threshold_backward": lambda call: call.apply("where", call.y <= call[2], 0.0, call.x),
    "softmax_backward_data": lambda call: call.y * (call.x - (call.x * call.y).sum(call.get("dim"), True)),
    "log_softmax_backward_data": lambda call: call.x - call.y.exp() * call.x.sum(call.get("dim"), True),
    "sqrt_grad": lambda call: 0.5 * call.y / call.x,
    "rsqrt_grad": lambda call: -0.5 * call.y * call.x**3,
    "reciprocal_grad": lambda call: -call.y * call.x * call.x,
    "sigmoid_grad": lambda call: call.y * call.x * (1 - call.x),
    "tanh_grad": lambda call: call.y * (1 - call.x * call.x),
}
