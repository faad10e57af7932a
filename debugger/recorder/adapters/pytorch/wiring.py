"""Connects the parts of the adapter to PyTorch, so that `undo` takes every trace of them away again."""

import threading
from contextlib import ExitStack
from functools import partial

from torch.overrides import handle_torch_function
from torch.utils._device import DeviceContext

from eagerdbg.recorder.adapters.pytorch import presence, remedies, workers
from eagerdbg.recorder.adapters.pytorch.accelerator import DeviceSummaries
from eagerdbg.recorder.adapters.pytorch.backend import TorchBackend
from eagerdbg.recorder.adapters.pytorch.compiled import follow_compilation
from eagerdbg.recorder.adapters.pytorch.mode import RecordingMode
from eagerdbg.recorder.adapters.pytorch.modules import MODULE_CALL, Modules
from eagerdbg.recorder.adapters.pytorch.ops import Ops
from eagerdbg.recorder.adapters.pytorch.readouts import watch_readouts
from eagerdbg.recorder.adapters.pytorch.settings import watch_settings
from eagerdbg.recorder.adapters.pytorch.trainers import follow_trainers
from eagerdbg.recorder.adapters.pytorch.training import Training
from eagerdbg.recorder.adapters.pytorch.watch import ModelWatcher
from eagerdbg.recorder.recorder import Recorder
from eagerdbg.recorder.tensors import Tensors

_RELAYS = DeviceContext.__torch_function__, handle_torch_function  # Under a default device, every call goes this way.


def connect(recorder: Recorder, undo: ExitStack) -> None:
    ops, summaries = Ops(), DeviceSummaries(include_cpu=recorder.options.defer_on_cpu)
    # A watch records one call, for which it is worth waiting for the device at every op.
    deferral = None if recorder.options.watch else summaries
    tensors = Tensors(recorder, TorchBackend(on_complex=ops.expect_complex), deferral)
    modules = Modules(tensors)
    modules.learn_parents(undo)
    recorder.stacks.module_calls[id(MODULE_CALL)] = modules.enter
    recorder.stacks.relays |= {id(relay.__code__) for relay in _RELAYS}
    training = Training(tensors)
    new_mode = partial(RecordingMode, tensors, training, ops)
    mode = new_mode(threading.current_thread().name)

    recorder.forward_history = mode.forward_ops.history
    training.attach(undo)
    watch_settings(recorder)
    follow_trainers(recorder, undo)
    follow_compilation(recorder.options.eager, undo)
    summaries.stand_aside_for_graph_capture(undo)
    workers.check_batches_from_workers(tensors, undo)
    presence.skip_search_for_rules(undo)
    undo.callback(presence.remove, mode)
    if recorder.options.watch:
        watcher = training.watcher = ModelWatcher(mode)
        watcher.attach(undo)
    else:
        workers.follow_threads(new_mode, undo)
        remedies.keep_subclass_constructors(undo)
        remedies.stand_aside_for_tracing(undo)
        _stay_while_needed(mode, undo)


def _stay_while_needed(mode: RecordingMode, undo: ExitStack) -> None:
    """Outside the chosen steps the mode is gone, and so is all that slows ops down, so training runs at full speed.

    It comes back after the update before a chosen step, since it takes an op to show where that step begins.
    """
    recorder, thread = mode.recorder, threading.get_ident()
    while_present = undo.enter_context(ExitStack())

    present = False

    def adjust() -> None:
        nonlocal present
        steps = recorder.steps
        needed = recorder.recording or (steps.updated_at is not None and recorder.options.records(steps.current + 1))
        if needed == present or threading.get_ident() != thread:
            return
        if needed:
            present = True
            presence.install(mode)
            remedies.keep_plain_code_paths(while_present)
            watch_readouts(mode.tensors, while_present)
        elif presence.active_mode() is mode:  # Its own handler cannot remove it.
            present = False
            presence.remove(mode)
            while_present.close()

    mode.training.after_update = adjust
    recorder.on_step.append(adjust)
    adjust()
