"""Attaches the recorder to PyTorch, and takes every trace of it away afterwards."""

from contextlib import ExitStack

import torch

from eagerdbg.recorder.adapters.pytorch.backend import TorchBackend
from eagerdbg.recorder.adapters.pytorch.mode import RecordingMode
from eagerdbg.recorder.adapters.pytorch.modules import MODULE_CALL, Modules
from eagerdbg.recorder.adapters.pytorch.readouts import watch_readouts
from eagerdbg.recorder.adapters.pytorch.settings import watch_settings
from eagerdbg.recorder.adapters.pytorch.trainers import follow_trainers
from eagerdbg.recorder.adapters.pytorch.training import Training
from eagerdbg.recorder.recorder import Recorder
from eagerdbg.recorder.tensors import Tensors


def attach(recorder: Recorder, undo: ExitStack) -> None:
    tensors = Tensors(recorder, TorchBackend())
    recorder.stacks.module_call, recorder.stacks.enter_module = MODULE_CALL, Modules(tensors).enter
    training = Training(tensors)
    training.attach(undo)
    watch_readouts(tensors, undo)
    watch_settings(recorder, undo)
    follow_trainers(recorder, undo)
    mode = RecordingMode(tensors, training)
    torch._C._push_on_torch_dispatch_stack(mode)
    undo.callback(_remove_mode, mode)


def _remove_mode(mode: RecordingMode) -> None:
    """The program may have entered modes of its own since."""
    stack = [torch._C._pop_torch_dispatch_stack(None) for _ in range(torch._C._len_torch_dispatch_stack())]
    for other in reversed(stack):
        if other is not mode:
            torch._C._push_on_torch_dispatch_stack(other)
