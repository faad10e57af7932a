"""Records the op or the function that raises. TensorFlow calls no callback for it, and has three ways to run one."""

import re
import sys
from typing import Any

import tensorflow as tf

from eagerdbg.recorder.adapters.tensorflow.eager import EagerOps
from eagerdbg.recorder.adapters.tensorflow.functions import Functions
from eagerdbg.recorder.adapters.tensorflow.ops import describe_op
from eagerdbg.recorder.stacks import is_ours


class Failures:
    def __init__(self, eager: EagerOps, functions: Functions) -> None:
        self._eager = eager
        self._functions = functions

    def in_function(self, error: Exception, *args: Any) -> None:
        if not _ends_a_data_set(error):
            self._functions.failed(_without_node_names(error))

    def on_slow_path(
        self, error: Exception, op_name: str, num_outputs: int, inputs: Any, *args: Any, **kwargs: Any
    ) -> None:
        if not _ends_a_data_set(error) and (op := describe_op(op_name)):
            self._eager.failed(op, inputs, sys._getframe(), _without_node_names(error))

    def on_fast_path(self, error: Exception, *args: Any, **kwargs: Any) -> None:
        """The op's generated function is raising the error, and has the op's name among its constants."""
        frame: Any = sys._getframe()
        while is_ours(frame):
            frame = frame.f_back
        names = (each for each in frame.f_code.co_consts if type(each) is str and each.isidentifier())
        if not _ends_a_data_set(error) and (op := next(filter(None, map(describe_op, names)), None)):
            inputs = [each.handle if isinstance(each, tf.Variable) else each for each in op.inputs_in(frame)]
            self._eager.failed(op, inputs, frame, _without_node_names(error))


def _ends_a_data_set(error: Exception) -> bool:
    return isinstance(error, tf.errors.OutOfRangeError)


def _without_node_names(error: Exception) -> Exception:
    """The same error, without the internal names that TensorFlow puts in front of the message."""
    message = re.sub(r"\{\{\w+ .*?\}\} ?", "", getattr(error, "message", "")).removesuffix(" name: ")
    namesake: type[Exception] = type(type(error).__name__, (Exception,), {})
    return namesake(message)
