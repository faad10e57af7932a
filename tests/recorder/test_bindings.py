"""A compiled binding runs the very overload that it stands in for."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from eagerdbg.recorder.adapters.pytorch.bindings import BINDINGS, binding_for

X = torch.ones(2, 2)
# Arguments as a mode is given them: a Python number may stand for a tensor, on either side.
CASES = {
    "add.Tensor sub.Tensor mul.Tensor div.Tensor": [(X, X), (X, 2), (2.5, X), (X, 1j)],
    "add_.Tensor sub_.Tensor mul_.Tensor div_.Tensor": [(X, X), (X, 2), (X, torch.tensor(2.0))],
    "neg sqrt rsqrt tanh sigmoid relu clone t detach exp log abs sigmoid_ tanh_ relu_": [(X,)],
    "pow.Tensor_Scalar": [(X, 2), (X, 0.5)],
    "mm": [(X, X)],
    "bmm": [(X[None], X[None])],
    "addmm addcmul_ addcdiv_": [(X, X, X)],
    "lerp_.Scalar": [(X, X, 0.5)],
    "transpose.int select.int": [(X, 0, 1)],
    "unsqueeze squeeze.dim unbind.int": [(X, 0)],
    "permute": [(X, [1, 0])],
    "view expand": [(X, [2, -1]), (torch.tensor(1.0), [])],
    "sum.dim_IntList mean.dim": [(X, [0]), (X, []), (X, None), (X, [1], True)],
    "cat stack": [([X, X],), ([X], -1)],
    "split.Tensor unsafe_split.Tensor": [(X, 1), (X, 1, 1)],
    "embedding": [(X, torch.tensor([0])), (X, torch.tensor([0]), 1, True)],
    "native_layer_norm": [(X, [2], None, None, 1e-5), (X, [2], X[0], X[1], 1e-5)],
    "native_batch_norm": [(X, None, None, None, None, True, 0.1, 1e-5), (X, *X, *X, False, 0.1, 1e-5)],
    "_softmax _log_softmax": [(X, -1, False)],
    "_softmax_backward_data _log_softmax_backward_data": [(X, X, 1, torch.float32)],
}
BY_NAME = {f"aten::{name}": cases for names, cases in CASES.items() for name in names.split()}


class Dispatched(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.call = func, repr(args), kwargs
        return func(*args, **kwargs)


@pytest.mark.parametrize("name", BINDINGS)
def test_a_binding_dispatches_what_its_overload_does(name):
    packet, _, overload = name.removeprefix("aten::").partition(".")
    func = getattr(getattr(torch.ops.aten, packet), overload or "default")
    for args in BY_NAME[name]:
        calls = []
        for run in (func, binding_for(func)):
            copies = [each.clone() if torch.is_tensor(each) else each for each in args]
            with Dispatched() as mode:
                run(*copies)
            calls.append(mode.call)
        assert calls[0] == calls[1]
