"""How a command opens a trace, and prints what it found."""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from eagerdbg.log.fileset import newest_trace
from eagerdbg.text import to_json, warn

if TYPE_CHECKING:
    from rich.console import RenderableType

    from eagerdbg.trace.trace import Trace

# The exit status of a command that gives a verdict.
STATUS = {"healthy": 0, "same": 0, "stable": 0, "fault": 1, "different": 1, "unstable": 1, "unknown": 3}
_QUIET_SECONDS = 0.4  # Indexing that ends sooner shows no progress.
_LISTED_LOSSES = 3


def open_traces(path: Path | None, rank: int | None = None) -> list[Trace]:
    """Every process of the run, or those of one rank."""
    from eagerdbg.trace.processes import open_processes

    start, shown = time.monotonic(), False

    def show_progress(done: int, total: int) -> None:
        nonlocal shown
        if time.monotonic() - start > _QUIET_SECONDS:
            shown = True
            print(f"\rindexing: {done / total:.0%} of {total / 1e6:,.0f} MB\x1b[K", end="", file=sys.stderr, flush=True)

    try:
        return open_processes(path or newest_trace(), rank, show_progress if sys.stderr.isatty() else None)
    finally:
        if shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def warn_of_losses(traces: Sequence[Trace]) -> None:
    """For a command whose output has no place to say so."""
    if losses := [loss for trace in traces for loss in trace.labelled_losses]:
        if len(losses) > _LISTED_LOSSES:
            losses[_LISTED_LOSSES:] = [f"and {len(losses) - _LISTED_LOSSES} more (see `eagerdbg info`)"]
        warn(f"the trace is incomplete: {'; '.join(losses)}")


def print_lines(lines: Iterable[str]) -> None:
    """Data for other programs is UTF-8, whatever the terminal's encoding."""
    for piece in lines:
        sys.stdout.buffer.write(piece.encode())


def print_result(arguments: argparse.Namespace, data: Any, render: Callable[[], RenderableType]) -> None:
    if arguments.json:
        print(to_json(data))
    else:
        print_for_people(render())


def print_for_people(renderable: RenderableType) -> None:
    from eagerdbg.render.console import make_console

    make_console().print(renderable)
