"""Puts our code around TensorFlow's and Keras's functions without disturbing the program."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from tensorflow.python.eager.context import executing_eagerly
from tensorflow.python.framework.errors_impl import OpError

from eagerdbg.recorder.patches import replace_attribute
from eagerdbg.recorder.recorder import Recorder

Afterwards = Callable[[Any], object]
Before = Callable[..., Afterwards | None]
Failed = Callable[..., None]


def surround(
    owner: Any, name: str, before: Before | None, recorder: Recorder, undo: ExitStack, failed: Failed | None = None
) -> None:
    """`before` gets the arguments of each eager call of `owner.name`. What it returns, if anything, gets the result.

    If the call raises one of TensorFlow's errors, `failed` gets that error and then the arguments.
    """
    original = getattr(owner, name)

    def guarded(callback: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return callback(*args, **kwargs) if recorder.active else None
        except Exception as error:
            recorder.fail(error)
            return None

    @functools.wraps(original)  # With the original's `__module__`, AutoGraph leaves it alone.
    def call(*args: Any, **kwargs: Any) -> Any:
        afterwards = guarded(before, *args, **kwargs) if before and executing_eagerly() else None
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            if failed and isinstance(error, OpError):
                guarded(failed, error, *args, **kwargs)
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # Without this frame.
            raise
        if afterwards is not None:
            guarded(afterwards, result)
        return result

    replace_attribute(owner, name, call, undo)
