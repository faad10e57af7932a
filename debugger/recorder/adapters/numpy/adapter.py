"""Connects instrumented code to the recorder, once the program has imported NumPy."""

import sys
from contextlib import ExitStack
from functools import partial

from eagerdbg.recorder.adapters.numpy.backend import NumpyBackend
from eagerdbg.recorder.adapters.numpy.gates import Switchboard
from eagerdbg.recorder.adapters.numpy.observer import Observer
from eagerdbg.recorder.adapters.numpy.ops import Ops
from eagerdbg.recorder.adapters.numpy.origins import find_origins
from eagerdbg.recorder.adapters.numpy.training import Training
from eagerdbg.recorder.imports import when_imported
from eagerdbg.recorder.recorder import Recorder
from eagerdbg.recorder.tensors import Tensors

_LIBRARIES = ("scipy", "sklearn", "pandas", "numba")


def attach(recorder: Recorder, undo: ExitStack) -> None:
    board = Switchboard.current
    assert board is not None, "only instrumented code attaches this adapter"
    backend = NumpyBackend()
    tensors = Tensors(recorder, backend)
    training = Training(tensors, board.outlines)
    ops = Ops(tensors, backend, training)
    recorder.find_origins = partial(find_origins, tensors, backend)
    recorder.on_discontinuity.append(board.wake)  # Gates fall asleep while the recorder is paused.
    for framework in ("torch", "tensorflow"):
        when_imported(framework, lambda _: setattr(training, "counts_steps", False), undo)

    def close() -> None:
        ops.report_failures(getattr(sys, "last_value", None))
        training.close()
        recorder.settings(
            {name: getattr(sys.modules[name], "__version__", "") for name in _LIBRARIES if name in sys.modules}
        )

    recorder.on_close.append(close)
    board.observer = Observer(ops)
