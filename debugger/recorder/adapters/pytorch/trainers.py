"""Training libraries: the global step of a resumed run, and the ranks that Lightning starts by itself."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from eagerdbg.recorder.adapters.pytorch.guards import observe_calls
from eagerdbg.recorder.imports import when_imported
from eagerdbg.recorder.patches import replace_attribute
from eagerdbg.recorder.recorder import Recorder

# A module, its class, the method called as training begins, and the global step from that method's arguments.
_TRAINERS: list[tuple[str, str, str, Callable[..., int]]] = [
    ("transformers.trainer_callback", "CallbackHandler", "on_train_begin", lambda *args: args[2].global_step),
    ("lightning.pytorch.loops.fit_loop", "_FitLoop", "on_run_start", lambda loop: loop.trainer.global_step),
    ("pytorch_lightning.loops.fit_loop", "_FitLoop", "on_run_start", lambda loop: loop.trainer.global_step),
]
_SCRIPT_LAUNCHERS = [
    f"{package}.strategies.launchers.subprocess_script"
    for package in ("lightning.fabric", "lightning.pytorch", "lightning_fabric", "pytorch_lightning")
]


def follow_trainers(recorder: Recorder, undo: ExitStack) -> None:
    for module, kind, method, global_step in _TRAINERS:
        when_imported(module, functools.partial(_follow_resumption, recorder, undo, kind, method, global_step), undo)
    for module in _SCRIPT_LAUNCHERS:
        when_imported(module, functools.partial(_follow_launches, recorder, undo), undo)


def _follow_resumption(
    recorder: Recorder, undo: ExitStack, kind: str, method: str, global_step: Callable[..., int], module: ModuleType
) -> None:
    def resume(*args: Any) -> None:
        if global_step(*args) > recorder.steps.current:
            recorder.steps.set(global_step(*args))

    if hasattr(getattr(module, kind, None), method):
        observe_calls(recorder, getattr(module, kind), method, undo, before=resume)


def _follow_launches(recorder: Recorder, undo: ExitStack, module: ModuleType) -> None:
    """Lightning starts the other ranks as `python SCRIPT ARGS`."""
    original = getattr(module, "_basic_subprocess_cmd", None)
    if original is None or hasattr(original, "__wrapped__"):
        return

    @functools.wraps(original)
    def command() -> list[str]:
        python, *program = original()
        return [python, *recorder.child_launcher, *program]

    replace_attribute(module, "_basic_subprocess_cmd", command, undo)
