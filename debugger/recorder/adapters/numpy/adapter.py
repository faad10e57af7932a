"""Connects instrumented code to the recorder, once the program has imported NumPy."""

import sys
from contextlib import ExitStack

from eagerdbg.recorder.adapters.numpy.backend import NumpyBackend
from eagerdbg.recorder.adapters.numpy.gates import Switchboard
from eagerdbg.recorder.adapters.numpy.knowledge import Knowledge
from eagerdbg.recorder.adapters.numpy.observer import Observer
from eagerdbg.recorder.adapters.numpy.ops import Ops
from eagerdbg.recorder.adapters.numpy.training import Training
from eagerdbg.recorder.imports import when_imported
from eagerdbg.recorder.recorder import Recorder
from eagerdbg.recorder.tensors import Tensors
from eagerdbg.text import warn

_LIBRARIES = ("scipy", "sklearn", "pandas", "numba")


def attach(recorder: Recorder, undo: ExitStack) -> None:
    board = Switchboard.current
    assert board is not None, "only instrumented code attaches this adapter"
    backend = NumpyBackend()
    tensors = Tensors(recorder, backend)
    training = Training(tensors, board.outlines)
    ops = Ops(tensors, Knowledge(tensors, backend), training)
    recorder.find_origins = ops.known.find_origins
    recorder.on_discontinuity.append(board.wake)  # Gates fall asleep while the recorder is paused.
    for framework in ("torch", "tensorflow"):
        when_imported(framework, lambda _: setattr(training, "counts_steps", False), undo)
    if training.counts_steps and any(condition.module for condition in recorder.options.break_on):
        warn("--break-on finds no module in NumPy code: use op=, step= or magnitude=")

    def close() -> None:
        ops.report_failures(getattr(sys, "last_value", None))
        training.close()
        recorder.settings(
            {name: getattr(sys.modules[name], "__version__", "") for name in _LIBRARIES if name in sys.modules}
        )

    recorder.on_close.append(close)
    board.observer = Observer(ops)
