"""What the commands that read a trace have in common."""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from eagerdbg.errors import EagerdbgError
from eagerdbg.log.fileset import newest_trace
from eagerdbg.text import printable, to_json

if TYPE_CHECKING:
    from rich.console import RenderableType

    from eagerdbg.trace.trace import Trace

# The exit status of a command that gives a verdict.
STATUS = {"healthy": 0, "same": 0, "fault": 1, "different": 1, "unknown": 3}
TABLE_ROWS = 50
_QUIET_SECONDS = 0.4  # Indexing that ends sooner shows no progress.


def add_trace_arguments(parser: argparse.ArgumentParser, optional: bool = True) -> None:
    hint = (
        "a trace's folder, a TensorFlow dump or a stream of executions"
        + " (default: the newest in eagerdbg-traces)" * optional
    )
    parser.add_argument("trace", metavar="TRACE", nargs="?" if optional else None, type=user_path, help=hint)
    parser.add_argument("--rank", type=int, metavar="N", help="read only this rank of a distributed run")
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_row_arguments(parser: argparse.ArgumentParser) -> None:
    """For a command that prints rows."""
    parser.add_argument("--csv", action="store_true", help="print CSV")
    parser.add_argument("--limit", metavar="N", type=count, help=f"default: {TABLE_ROWS} rows in a table, or else all")


def row_format(arguments: argparse.Namespace) -> str:
    if arguments.json and arguments.csv:
        raise EagerdbgError("choose one of --json and --csv")
    return "json" if arguments.json else "csv" if arguments.csv else "table"


def count(text: str) -> int:
    if int(text) < 0:
        raise ValueError(text)
    return min(int(text), sys.maxsize - 1)


def user_path(text: str) -> Path:
    return Path(text).expanduser()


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


def open_trace(arguments: argparse.Namespace) -> Trace:
    """For a command that reads one process: the first that has executions."""
    from eagerdbg.trace.processes import working_processes

    return working_processes(open_traces(arguments.trace, arguments.rank))[0]


def warn(message: str) -> None:
    print(f"eagerdbg: {printable(message)}", file=sys.stderr)


def warn_of_losses(traces: Sequence[Trace]) -> None:
    """For a command whose output has no place to say so."""
    if losses := [loss for trace in traces for loss in trace.labelled_losses]:
        more = f"; and {len(losses) - 3} more (see `eagerdbg info`)" if len(losses) > 3 else ""
        warn(f"the trace is incomplete: {'; '.join(losses[:3])}{more}")


def print_lines(lines: Iterable[str]) -> None:
    """Data for other programs is UTF-8, whatever the terminal's encoding."""
    for piece in lines:
        sys.stdout.buffer.write(piece.encode())


def print_result(arguments: argparse.Namespace, data: Any, render: Callable[[], RenderableType]) -> None:
    if arguments.json:
        print(to_json(data))
    else:
        from eagerdbg.render.console import make_console

        make_console().print(render())
