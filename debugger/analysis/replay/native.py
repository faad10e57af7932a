"""Runs an op that the engine lacks through its own framework, or writes that call as source.

A trace is untrusted, so it cannot name just any function: only the listed ops, which compute on the numbers that they
are given and do nothing else, and only with tensors, numbers and a few known words as arguments.
"""

import functools
import importlib
import importlib.util
import keyword
import math
import re
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from eagerdbg.analysis.lifting import Expr
from eagerdbg.analysis.lifting.calls import Call
from eagerdbg.analysis.lifting.graph import FLOATS, Unsupported
from eagerdbg.analysis.lifting.spelling import literal
from eagerdbg.engine.shapes import Array
from eagerdbg.errors import describe_error
from eagerdbg.families import ELEMENTWISE

# By common name.
_PURE_NAMES = """
    adaptive_avg_pool2d adaptive_avg_pool3d addmm addmv angle asinh atan attention average avg_pool1d avg_pool2d
    avg_pool3d baddbmm batch_norm binary_cross_entropy binary_cross_entropy_backward binary_cross_entropy_with_logits
    cdist cdist_backward cdist_forward ceil celu cholesky cholesky_ex cholesky_solve conv copysign corrcoef cov cross
    cross_entropy ctc_loss cummax cummin cumprod cumsum det diag diag_embed diagonal diff dist div_no_nan eigh eigvalsh
    elu_backward entr erfc erfcx euclidean_dist exp2 flip float_power floor floor_divide fmax fmin fused_rms_norm
    gammaln gelu_backward glu group_norm hardsigmoid hardswish hardtanh hardtanh_backward huber_loss huber_loss_backward
    i0 i1 igamma igammac index_add inner inv inv_ex kl_div kron l1_loss layer_norm ldexp leaky_relu leaky_relu_backward
    log_ndtr log_sigmoid log_sigmoid_backward log_sigmoid_forward log_softmax log_softmax_backward_data logaddexp2
    logcumsumexp logdet logit_backward logsumexp lstsq matmul matrix_exp matrix_inverse max mean median min mish
    mish_backward mse_loss mse_loss_backward multi_margin_loss multilabel_margin_loss_forward nan_to_num nanmax nanmean
    nanmedian nanmin nanstd nansum nanvar native_batch_norm_backward native_group_norm_backward
    native_layer_norm_backward ndtri nll_loss_backward norm outer pdist_forward percentile pinv polygamma prelu_kernel
    prod qr quantile renorm repeat rms_norm roll round scaled_dot_product_flash_attention_for_cpu_backward scatter_add
    scatter_reduce sgn sign silu_backward sinc slogdet smooth_l1_loss smooth_l1_loss_backward soft_margin_loss softmax
    softmax_backward_data softplus_backward solve solve_ex solve_triangular std std_mean sum svd tensordot tile trace
    tril triu upsample_bicubic2d upsample_bilinear2d upsample_linear1d var var_mean vdot weight_norm_interface
    weight_norm_interface_backward xdivy xlog1py zeta
"""
_PURE = ELEMENTWISE - {"cast", "unscale"} | set(_PURE_NAMES.split())
_WORDS = {"none", "mean", "sum", "tanh", "floor", "trunc", "fro", "nuc", "L", "U", "reduced", "NHWC", "NCHW"}
_DTYPES = (*FLOATS, "bool", "int32", "int64")
_SMALL = 1 << 12  # Elements that a list of sizes may always ask for.
_OMITTED = {"out", "device", "layout", "pin_memory", "memory_format", "name", "T"}


class _Framework(NamedTuple):
    op_type: str  # A pattern whose one group is the function's name.
    module: str
    namespace: str  # Within the module.
    alias: str  # Of the module, in a script.
    to_tensor: Callable[[Any, Array, str], Any] = lambda module, array, dtype: array
    to_array: Callable[[Any], Any] = np.asarray
    takes_positions: bool = True


_FRAMEWORKS = [
    _Framework(
        r"aten\.(_?[a-z0-9]\w*?)_?\.\w+",
        "torch",
        "ops.aten",
        "torch",
        to_tensor=lambda torch, array, dtype: torch.tensor(array).to(getattr(torch, dtype)),
        to_array=lambda tensor: (tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor).numpy(),
    ),
    _Framework(r"numpy\.(?:ndarray\.)?((?:linalg\.)?[a-z]\w*)", "numpy", "", "np"),
    _Framework(r"scipy\.([a-z]\w*)", "scipy.special", "", "scipy.special"),
    _Framework(
        r"([A-Z]\w*)",
        "tensorflow",
        "raw_ops",
        "tf",
        to_tensor=lambda tf, array, dtype: tf.cast(array, dtype),
        to_array=lambda tensor: tensor.numpy().astype("float32") if tensor.dtype.name == "bfloat16" else tensor.numpy(),
        takes_positions=False,
    ),
]


class _Plan(NamedTuple):
    framework: _Framework
    path: list[str]
    positional: list[Any]
    named: dict[str, Any]


def refusal(call: Call) -> str | None:
    """Why its framework cannot be asked to run this op."""
    try:
        module = _plan(call).framework.module.partition(".")[0]
        source(call, lambda _: "")
    except Unsupported as error:
        return str(error)
    return None if importlib.util.find_spec(module) else f"{module} is not installed"


def run(call: Call, arrays: dict[int, Array], wide: bool) -> Array:
    """`arrays` are by node. With `wide`, every float is float64."""
    framework, path, positional, named = _plan(call)
    module = importlib.import_module(framework.module)

    def dtype_of(name: str) -> str:
        return "float64" if wide and name in FLOATS else name

    def convert(argument: Any) -> Any:
        if isinstance(argument, Expr):
            return framework.to_tensor(module, arrays[argument.at], dtype_of(argument.node.dtype))
        if isinstance(argument, list):
            return [convert(each) for each in argument]
        return getattr(module, dtype_of(argument)) if argument in _DTYPES else argument

    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            function = functools.reduce(getattr, path, module)
            results = function(*map(convert, positional), **{name: convert(each) for name, each in named.items()})  # type: ignore[operator]
            return np.asarray(framework.to_array(results[call.slot] if isinstance(results, list | tuple) else results))
    except Exception as error:  # Each framework has its own kinds.
        raise Unsupported(f"{framework.module} could not run it: {describe_error(error)}") from None


def source(call: Call, name_of: Callable[[Expr], str]) -> str:
    framework, path, positional, named = _plan(call)

    def spelled(argument: Any) -> str:
        if isinstance(argument, Expr):
            return name_of(argument)
        if isinstance(argument, list):
            return f"[{', '.join(map(spelled, argument))}]"
        if isinstance(argument, str) and argument in (*_DTYPES, *_WORDS):
            return f'"{argument}"' if argument in _WORDS else f"{framework.alias}.{argument}"
        return literal(argument)

    arguments = [*map(spelled, positional), *(f"{name}={spelled(each)}" for name, each in named.items())]
    slot = f"[{call.slot}]" if len(call.execution.outputs) > 1 else ""
    return f"{'.'.join([framework.alias, *path])}({', '.join(arguments)}){slot}"


def _plan(call: Call) -> _Plan:
    op_type = call.execution.site.op_type
    found = [(each, match[1]) for each in _FRAMEWORKS if (match := re.fullmatch(each.op_type, op_type, re.ASCII))]
    if not found or call.name not in _PURE or "_foreach_" in op_type:
        raise Unsupported("it is not among the ops that are safe to run for a trace")
    if any(each.node.dtype not in (*_DTYPES, "uint8") for each in call.operands):
        raise Unsupported("its dtype is not supported")
    largest = max(_SMALL, call.result.size, *(each.size for each in call.operands))
    for sizes in (each for each in call.arguments.values() if isinstance(each, list)):
        if math.prod(abs(size) or 1 for size in sizes if isinstance(size, int)) > largest:
            raise Unsupported("its sizes are out of proportion to its tensors")
    framework, name = found[0]
    named = {name: each for name, each in call.arguments.items() if name not in _OMITTED}
    positional = []
    for key in list(named) if framework.takes_positions else ():
        if not (isinstance(named[key], Expr) or key.isdecimal() or key in ("x1", "x2")):
            break
        positional.append(named.pop(key))
    if not all(re.fullmatch(r"[A-Za-z]\w*", key, re.ASCII) and not keyword.iskeyword(key) for key in named):
        raise Unsupported("an argument has no name")
    return _Plan(framework, [*filter(None, framework.namespace.split(".")), *name.split(".")], positional, named)
