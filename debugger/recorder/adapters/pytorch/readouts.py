"""Notices numbers leaving PyTorch by the ways that dispatch no op: printing, `tolist` and `numpy`."""

import functools
import sys
from contextlib import ExitStack
from typing import Any

import torch

from eagerdbg.log.layout import Role
from eagerdbg.recorder.adapters.pytorch.guards import never_compiled, shielded
from eagerdbg.recorder.adapters.pytorch.modules import local_tensor
from eagerdbg.recorder.patches import replace_attribute
from eagerdbg.recorder.tensors import Tensors


def watch_readouts(tensors: Tensors, undo: ExitStack) -> None:
    def note(tensor: Any, shares_memory: bool) -> None:
        # While a tensor is being printed, PyTorch has turned modes off and reads pieces of it.
        if not torch._C._len_torch_dispatch_stack() or (tensor := local_tensor(tensor)) is None:
            return
        stack = tensors.recorder.stacks.capture(sys._getframe())
        value = tensors.operand(tensor, stack, reads=not shares_memory)
        tensors.recorder.mark(value, Role.READ, stack)
        if shares_memory:
            value.home.exposed = stack

    for owner, name in [(torch.Tensor, "tolist"), (torch.Tensor, "numpy"), (torch._tensor_str, "_str")]:
        wrapper = _noting(getattr(owner, name), shielded(tensors.recorder, note), shares_memory=name == "numpy")
        replace_attribute(owner, name, wrapper, undo)


def _noting(original: Any, note: Any, shares_memory: bool) -> Any:
    @never_compiled
    def read(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(tensor, *args, **kwargs)
        note(tensor, shares_memory)
        return result

    return functools.wraps(original)(read)
