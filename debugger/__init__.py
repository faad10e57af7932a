"""An eager-execution debugger and trace recorder. Importing it loads neither NumPy nor a framework."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from eagerdbg.errors import EagerdbgError, StoppedAtFault

if TYPE_CHECKING:
    from eagerdbg.api import Run
    from eagerdbg.recorder.recording import Recording

__version__ = "0.1.0"
__all__ = ["EagerdbgError", "StoppedAtFault", "open", "record", "start", "step", "stop"]


def record(path: str | os.PathLike[str] | None = None, **options: Any) -> Recording:
    """Record a `with` block. The trace goes to `path`, or to a new folder in `eagerdbg-traces`.

    The options are those of `eagerdbg run`: `mode="full-health"`, `steps="10:20"`, `stop_on_fault=True` and so on.
    """
    from eagerdbg.cli.report import examine_fault
    from eagerdbg.recorder.options import parse_options
    from eagerdbg.recorder.recording import Recording

    recording = Recording(path, parse_options(**options))
    recording.examine_fault = examine_fault
    return recording


def start(path: str | os.PathLike[str] | None = None, **options: Any) -> Recording:
    """Record until `stop`, which may be in a later notebook cell."""
    return record(path, **options).start()


def stop() -> Run:
    """End the recording that `start` began, and open its trace."""
    from eagerdbg.recorder.recording import Recording

    recording = Recording.current
    if recording is None:
        raise EagerdbgError("nothing is being recorded")
    recording.stop()
    return open(recording.path)


def step(number: int) -> None:
    """Say which step begins now. From then on only such calls change the step. It does nothing unless recording."""
    from eagerdbg.recorder.recording import Recording

    if not 0 <= int(number) < 2**32:
        raise EagerdbgError(f"a step is a number from 0 to {2**32 - 1}, not {number}")
    if Recording.current is not None:
        Recording.current.recorder.steps.set(int(number), by_hand=True)


def open(path: str | os.PathLike[str] | None = None, *, rank: int | None = None) -> Run:
    """Open a trace; by default, the newest in `eagerdbg-traces`."""
    from eagerdbg.api import Run

    return Run(path, rank)
