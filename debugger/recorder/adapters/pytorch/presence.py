"""Puts the mode on a thread's stack of dispatch modes, and takes it off."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch._library import simple_registry

from eagerdbg.recorder.adapters.pytorch.guards import never_compiled
from eagerdbg.recorder.adapters.pytorch.mode import RecordingMode
from eagerdbg.recorder.patches import replace_attribute

_PYTHON = torch._C.DispatchKey.Python


def skip_search_for_rules(undo: ExitStack) -> None:
    """Before each op, PyTorch looks for a rule registered for the mode, in three calls of Python. Ours has none."""
    find_rule = simple_registry.find_torch_dispatch_rule

    @never_compiled
    def find_rule_unless_ours(op: Any, kind: type) -> Any:
        return None if kind is RecordingMode else find_rule(op, kind)

    replace_attribute(simple_registry, "find_torch_dispatch_rule", find_rule_unless_ours, undo)


def _modes() -> list[Any]:
    return [torch._C._get_dispatch_stack_at(at) for at in range(torch._C._len_torch_dispatch_stack())]


def active_mode() -> RecordingMode | None:
    """Ours, if ops reach it now. They do not inside its own handler, or while a compiler is tracing."""
    if torch._C._dispatch_tls_is_dispatch_key_excluded(_PYTHON) or torch.compiler.is_compiling():
        return None
    return next((mode for mode in _modes() if isinstance(mode, RecordingMode)), None)


def install(mode: RecordingMode) -> None:
    """Beneath the program's own modes, which it will pop in its own order."""
    _rebuild([mode])


def remove(mode: RecordingMode) -> None:
    _rebuild([], without=mode)


@contextmanager
def mode_removed(mode: RecordingMode | None) -> Iterator[None]:
    if mode is None:
        yield
        return
    remove(mode)
    try:
        yield
    finally:
        install(mode)


def _rebuild(bottom: list[Any], without: Any = None) -> None:
    # PyTorch's own modes, such as the fake one, have slots of their own and stay where they are.
    count = sum(getattr(mode, "_mode_key", None) is None for mode in _modes())
    popped = [torch._C._pop_torch_dispatch_stack(None) for _ in range(count)]
    for mode in [*bottom, *reversed(popped)]:
        if mode is not without:
            torch._C._push_on_torch_dispatch_stack(mode)
