"""Keeps the global step of a training library that has resumed from a checkpoint."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from eagerdbg.recorder.adapters.pytorch.guards import shielded
from eagerdbg.recorder.imports import when_imported
from eagerdbg.recorder.patches import replace_attribute
from eagerdbg.recorder.recorder import Recorder

# A module, its class, the method called as training begins, and the global step from that method's arguments.
_TRAINERS: list[tuple[str, str, str, Callable[..., int]]] = [
    (
        "transformers.trainer_callback",
        "CallbackHandler",
        "on_train_begin",
        lambda _, args, state, *rest: state.global_step,
    ),
    ("lightning.pytorch.loops.fit_loop", "_FitLoop", "on_run_start", lambda loop: loop.trainer.global_step),
    ("pytorch_lightning.loops.fit_loop", "_FitLoop", "on_run_start", lambda loop: loop.trainer.global_step),
]


def follow_trainers(recorder: Recorder, undo: ExitStack) -> None:
    for module, kind, method, global_step in _TRAINERS:
        when_imported(module, functools.partial(_follow, recorder, undo, kind, method, global_step), undo)


def _follow(
    recorder: Recorder, undo: ExitStack, kind: str, method: str, global_step: Callable[..., int], module: ModuleType
) -> None:
    original = getattr(getattr(module, kind, None), method, None)
    if original is None:
        return

    def resume(*args: Any) -> None:
        if global_step(*args) > recorder.steps.current:
            recorder.steps.set(global_step(*args))

    @functools.wraps(original)
    def begin(*args: Any, **kwargs: Any) -> Any:
        shielded(recorder, resume)(*args)
        return original(*args, **kwargs)

    replace_attribute(getattr(module, kind), method, begin, undo)
