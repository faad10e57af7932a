"""Attaches the recorder to TensorFlow, and takes every trace of it away afterwards."""

import sys
import warnings
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context, execute
from tensorflow.python.eager.polymorphic_function.atomic_function import AtomicFunction
from tensorflow.python.framework import constant_op, op_callbacks, ops

from eagerdbg.log.layout import Role
from eagerdbg.recorder.adapters.tensorflow.backend import TensorflowBackend, is_tensor
from eagerdbg.recorder.adapters.tensorflow.eager import EagerOps
from eagerdbg.recorder.adapters.tensorflow.failures import Failures
from eagerdbg.recorder.adapters.tensorflow.functions import Functions
from eagerdbg.recorder.adapters.tensorflow.hooks import Afterwards, surround
from eagerdbg.recorder.adapters.tensorflow.tape import Tape
from eagerdbg.recorder.adapters.tensorflow.training import Training
from eagerdbg.recorder.recorder import Recorder
from eagerdbg.recorder.tensors import Tensors

_READOUTS = ("numpy", "__array__", "__float__", "__int__", "__str__", "__repr__", "__format__")


def attach(recorder: Recorder, undo: ExitStack) -> None:
    backend = TensorflowBackend()
    tensors = Tensors(recorder, backend)
    training, tape = Training(tensors), Tape()
    eager, functions = EagerOps(tensors, backend, training, tape), Functions(tensors, backend, training)
    training.attach(undo)
    tape.attach(undo)
    op_callbacks.add_op_callback(eager.callback)
    undo.callback(_remove_callback, eager.callback)
    failures = Failures(eager, functions)
    surround(AtomicFunction, "call_flat", functions.before, recorder, undo, failures.in_function)
    surround(execute, "quick_execute", None, recorder, undo, failures.on_slow_path)
    surround(ops, "raise_from_not_ok_status", None, recorder, undo, failures.on_fast_path)
    _watch_the_border(tensors, backend, undo)
    if recorder.options.eager:
        undo.callback(tf.config.run_functions_eagerly, tf.config.functions_run_eagerly())
        tf.config.run_functions_eagerly(True)
        # This is about a setting that the program did not choose, and would end one that runs under `-W error`.
        warnings.filterwarnings("ignore", r"Even though the `tf\.config\.experimental_run_functions_eagerly`")
    recorder.on_close.append(lambda: recorder.settings(_settings()))


def _remove_callback(callback: Any) -> None:
    with suppress(KeyError):  # The program has cleared the callbacks, or this is another thread.
        op_callbacks.remove_op_callback(callback)


def _watch_the_border(tensors: Tensors, backend: TensorflowBackend, undo: ExitStack) -> None:
    """Numbers come in from NumPy, and go out to Python, without an op."""
    recorder = tensors.recorder

    def entered(tensor: Any) -> None:
        if is_tensor(tensor):
            stack = recorder.stacks.capture(sys._getframe())
            recorder.steps.before_op(stack)
            if recorder.recording:
                tensors.enter(tensor, stack)

    def converting(value: Any, *args: Any, **kwargs: Any) -> Afterwards | None:
        return entered if type(value) is np.ndarray and value.dtype.kind == "f" and value.ndim else None

    def reading(tensor: Any, *args: Any, **kwargs: Any) -> None:
        if recorder.recording and backend.knows(tensor) and tensor.dtype.is_floating:
            stack = recorder.stacks.capture(sys._getframe())
            recorder.mark(tensors.operand(tensor, stack), Role.READ, stack)

    surround(constant_op, "convert_to_eager_tensor", converting, recorder, undo)
    for name in _READOUTS:
        surround(ops._EagerTensorBase, name, reading, recorder, undo)


def _settings() -> dict[str, object]:
    """At the end, since asking any earlier could fix what the program has yet to choose."""
    runtime = context.context()
    if not runtime._initialized:  # It was only imported, as by TensorBoard, and asking would make it look for devices.
        return {}
    return {
        **{name: sys.modules[name].__version__ for name in ("tensorflow", "keras") if name in sys.modules},
        "threads": runtime.intra_op_parallelism_threads or "all",
        "tf32": tf.config.experimental.tensor_float_32_execution_enabled(),
    }
