"""Notices numbers leaving PyTorch by the ways that dispatch no op: printing, `tolist` and `numpy`."""

import sys
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from eagerdbg.log.layout import Role
from eagerdbg.recorder.adapters.pytorch.guards import observe_calls
from eagerdbg.recorder.adapters.pytorch.members import local_tensor
from eagerdbg.recorder.adapters.pytorch.presence import active_mode
from eagerdbg.recorder.tensors import Tensors


def watch_readouts(tensors: Tensors, undo: ExitStack) -> None:
    recorder = tensors.recorder

    def note(shares_memory: bool, tensor: Any, *rest: Any) -> None:
        # While a tensor is being printed, PyTorch has turned modes off and reads pieces of it.
        if not recorder.recording or active_mode() is None or (tensor := local_tensor(tensor)) is None:
            return
        stack = recorder.stacks.capture(sys._getframe())
        value = tensors.operand(tensor, stack, reads=not shares_memory)
        recorder.mark(value, Role.READ, stack)
        if shares_memory:
            value.home.exposed = stack

    for owner, name in [(torch.Tensor, "tolist"), (torch.Tensor, "numpy"), (torch._tensor_str, "_str")]:
        observe_calls(recorder, owner, name, undo, after=partial(note, name == "numpy"))
