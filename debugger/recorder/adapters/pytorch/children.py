"""Notices when a child process begins to train. Importing this module does not import PyTorch."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from eagerdbg.recorder.imports import when_imported
from eagerdbg.recorder.patches import replace_attribute


def when_training_begins(join: Callable[[int | None], None]) -> None:
    """Call `join` with the rank, once the process has joined a process group or made an optimizer."""
    waiting = ExitStack()

    def watch(torch: ModuleType) -> None:
        def begin() -> None:
            waiting.close()
            distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
            join(torch.distributed.get_rank() if distributed else None)

        _call_after(torch.optim.Optimizer, "__init__", begin, waiting)
        if torch.distributed.is_available():
            # Programs import `init_process_group` by name, so watch the last thing that it looks up.
            _call_after(torch.distributed.distributed_c10d, "_update_default_pg", begin, waiting)

    when_imported("torch", watch, waiting)


def _call_after(owner: object, name: str, action: Callable[[], None], undo: ExitStack) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        action()
        return result

    replace_attribute(owner, name, call, undo)
