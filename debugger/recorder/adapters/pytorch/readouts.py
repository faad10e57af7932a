"""Notices numbers leaving PyTorch by the ways that dispatch no op: printing, `tolist`, `numpy` and saving."""

import copy
import sys
import traceback
from contextlib import ExitStack
from functools import partial
from types import ModuleType
from typing import Any

import torch

from eagerdbg.blame import SAVED
from eagerdbg.log.layout import Role
from eagerdbg.recorder.adapters.pytorch.guards import observe_calls
from eagerdbg.recorder.adapters.pytorch.members import local_tensor, local_tensors_in
from eagerdbg.recorder.adapters.pytorch.presence import active_mode
from eagerdbg.recorder.imports import when_imported
from eagerdbg.recorder.tensors import Tensors
from eagerdbg.recorder.values import SUSPECT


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
    _watch_saving(tensors, undo)


def _watch_saving(tensors: Tensors, undo: ExitStack) -> None:
    recorder = tensors.recorder

    def note(saved: Any, *rest: Any) -> None:
        if not recorder.recording or active_mode() is None:
            return
        # A checkpoint holds thousands of sound tensors, which need not be in the trace again.
        for tensor in filter(may_be_bad, local_tensors_in(saved)):
            if not _is_only_copied():
                stack = recorder.stacks.capture(sys._getframe())
                recorder.mark(tensors.operand(tensor, stack), Role.READ, stack, recorder.definitions.text(SAVED))

    def may_be_bad(tensor: Any) -> bool:
        home = tensors.storages.home_of(tensor)
        return home is not None and any(value.flags & SUSPECT for value in home.contents)

    def watch_safetensors(module: ModuleType) -> None:
        for name in {"_flatten", "_flatten_as_ptr"} & vars(module).keys():  # By its version. Every save calls it.
            observe_calls(recorder, module, name, undo, after=note)

    # Every pickler comes here, so this finds a tensor however deep it lies in what `torch.save` is given.
    observe_calls(recorder, torch.Tensor, "_reduce_ex_internal", undo, after=note)
    when_imported("safetensors.torch", watch_safetensors, undo)


def _is_only_copied() -> bool:
    """`copy.copy` takes a tensor apart as a pickler does."""
    return any(caller.f_code is copy.copy.__code__ for caller, _ in traceback.walk_stack(sys._getframe()))
