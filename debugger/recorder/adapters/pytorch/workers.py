"""Work that happens outside the thread that began the recording: other threads, data workers and launched ranks."""

import functools
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.utils.data import dataloader

from eagerdbg.recorder.adapters.pytorch import presence
from eagerdbg.recorder.adapters.pytorch.guards import shielded
from eagerdbg.recorder.adapters.pytorch.members import local_tensors_in
from eagerdbg.recorder.adapters.pytorch.mode import RecordingMode
from eagerdbg.recorder.patches import replace_attribute
from eagerdbg.recorder.tensors import Tensors

_MAX_BATCH_TENSORS = 1024


def follow_threads(new_mode: Callable[[str], RecordingMode], undo: ExitStack) -> None:
    """Each thread has a stack of modes of its own."""
    original = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

    @functools.wraps(original)
    def bootstrap(thread: threading.Thread) -> None:
        mode = new_mode(thread.name)
        presence.install(mode)
        try:
            original(thread)
        finally:
            presence.remove(mode)

    replace_attribute(threading.Thread, "_bootstrap_inner", bootstrap, undo)


def check_batches_from_workers(tensors: Tensors, undo: ExitStack) -> None:
    """So that a bad batch is put down to the loop that fetched it, and not to the first op that used it."""
    recorder, iterator = tensors.recorder, dataloader._MultiProcessingDataLoaderIter
    original = iterator._process_data

    def enter(batch: Any) -> None:
        stack = recorder.stacks.capture(sys._getframe())
        recorder.steps.before_op(stack)
        for tensor in local_tensors_in(batch)[:_MAX_BATCH_TENSORS] if recorder.recording else ():
            tensors.enter(tensor, stack)

    note = shielded(recorder, enter)

    @functools.wraps(original)
    def process_data(*args: Any, **kwargs: Any) -> Any:
        batch = original(*args, **kwargs)
        note(batch)
        return batch

    replace_attribute(iterator, "_process_data", process_data, undo)
