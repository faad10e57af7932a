"""Finds out what has failed. TensorFlow calls no callback for that, but its frames tell as it makes the exception."""

import re
import sys
from types import FrameType
from typing import Any

import tensorflow as tf

from eagerdbg.recorder.adapters.tensorflow.eager import EagerOps
from eagerdbg.recorder.adapters.tensorflow.functions import Functions
from eagerdbg.recorder.adapters.tensorflow.ops import describe_op

_SLOW_PATH, _FAST_PATH = "quick_execute", "raise_from_not_ok_status"  # The functions that raise on each.


def record_failure(eager: EagerOps, functions: Functions, error: Exception) -> None:
    frame = _raising_frame()
    if frame is None or isinstance(error, tf.errors.OutOfRangeError):  # That is how a data set ends.
        return
    error, caller = _without_node_names(error), frame.f_back
    if frame.f_code.co_name == _FAST_PATH:
        # The caller is the op's generated function, which has the op's name among its constants.
        names = (each for each in caller.f_code.co_consts if type(each) is str and each.isidentifier())
        if op := next(filter(None, map(describe_op, names)), None):
            inputs = [each.handle if isinstance(each, tf.Variable) else each for each in op.inputs_in(caller)]
            eager.failed(op, inputs, caller, error)
    elif caller.f_back.f_code.co_name == "call_function":
        functions.failed(error)
    elif op := describe_op(frame.f_locals["op_name"]):
        eager.failed(op, frame.f_locals["inputs"], frame, error)


def _raising_frame() -> Any:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name not in (_SLOW_PATH, _FAST_PATH):
        frame = frame.f_back
    return frame


def _without_node_names(error: Exception) -> Exception:
    """The same error, without the internal names that TensorFlow puts in front of the message."""
    message = re.sub(r"\{\{\w+ .*?\}\} ?", "", getattr(error, "message", "")).removesuffix(" name: ")
    namesake: type[Exception] = type(type(error).__name__, (Exception,), {})
    return namesake(message)
