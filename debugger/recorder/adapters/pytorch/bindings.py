"""The quickest way to run an op from Python.

An overload's own entry converts its arguments by interpreting its schema. The bindings in `torch` are compiled, but
choose an overload by the arguments. For the common ops listed here they can only choose the same one. An op that is
apt to warn, as a convolution is, stays out: its binding would put the warning on our line, and not on the program's.
"""

from collections.abc import Callable
from typing import Any

import torch

_FUNCTIONS = """
    add.Tensor sub.Tensor mul.Tensor div.Tensor pow.Tensor_Scalar neg sqrt rsqrt tanh sigmoid relu clone exp log abs
    mm bmm addmm t transpose.int permute unsqueeze select.int detach sum.dim_IntList mean.dim cat stack
    split.Tensor unsafe_split.Tensor unbind.int squeeze.dim embedding native_layer_norm native_batch_norm
    _softmax _log_softmax _softmax_backward_data _log_softmax_backward_data
"""
_METHODS = """
    add_.Tensor sub_.Tensor mul_.Tensor div_.Tensor lerp_.Scalar addcmul_ addcdiv_ view expand sigmoid_ tanh_ relu_
"""


def _bindings(owner: object, overloads: str) -> dict[str, Any]:
    return {f"aten::{overload}": getattr(owner, overload.partition(".")[0]) for overload in overloads.split()}


BINDINGS = _bindings(torch._C._VariableFunctions, _FUNCTIONS) | _bindings(torch._C.TensorBase, _METHODS)


def binding_for(func: Any) -> Callable[..., Any]:
    binding: Callable[..., Any] = BINDINGS.get(func.name(), func._op)
    return binding
