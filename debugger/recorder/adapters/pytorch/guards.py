"""Keeps our callbacks from disturbing the program."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame

from eagerdbg.recorder.patches import replace_attribute
from eagerdbg.recorder.recorder import Recorder

Function = TypeVar("Function", bound=Callable[..., Any])


def never_compiled(function: Function) -> Function:
    """Dynamo would otherwise compile our code, and what it calls, when it is reached from compiled code."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def never_compiled_itself(function: Function) -> Function:
    """For a wrapper around the program's code, which may well be meant to be compiled."""
    skip, default = eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, default))
    return function


class unobserved:
    """Our own ops must reach neither a mode, a subclass nor autograd."""

    def __enter__(self) -> None:
        self._guards = (
            torch._C._DisableTorchDispatch(),
            torch._C.DisableTorchFunction(),
            torch._C._AutoDispatchBelowAutograd(),
        )
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *error: object) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(None, None, None)


def shielded(recorder: Recorder, callback: Callable[..., Any]) -> Callable[..., Any]:
    """The callback, made unable to raise into the program, and left out of compiled graphs."""

    @never_compiled
    def call(*args: Any) -> Any:
        if torch.compiler.is_compiling():
            return None
        with torch._C.DisableTorchFunction():
            return recorder.attempt(callback, *args)

    return call


def observe_calls(
    recorder: Recorder,
    owner: object,
    name: str,
    undo: ExitStack,
    before: Callable[..., None] | None = None,
    after: Callable[..., None] | None = None,
) -> None:
    """Have these called with the positional arguments of each call of `owner.name`."""
    original = getattr(owner, name)
    first, last = (callback and shielded(recorder, callback) for callback in (before, after))

    @functools.wraps(original)
    @never_compiled_itself
    def observed(*args: Any, **kwargs: Any) -> Any:
        if first:
            first(*args)
        result = original(*args, **kwargs)
        if last:
            last(*args)
        return result

    replace_attribute(owner, name, observed, undo)
