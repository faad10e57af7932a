"""Keeps our callbacks from disturbing the program."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame

from eagerdbg.recorder.recorder import Recorder

Function = TypeVar("Function", bound=Callable[..., Any])


def never_compiled(function: Function) -> Function:
    """Dynamo would otherwise compile our code, and what it calls, when it is reached from compiled code."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def shielded(recorder: Recorder, callback: Callable[..., Any]) -> Callable[..., Any]:
    """The callback, made unable to raise into the program, and left out of compiled graphs."""

    @never_compiled
    def call(*args: Any) -> Any:
        if torch.compiler.is_compiling() or not recorder.active:
            return None
        try:
            return callback(*args)
        except Exception as error:
            recorder.fail(error)
            return None

    return functools.wraps(callback)(call)
