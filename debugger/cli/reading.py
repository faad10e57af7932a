"""What the commands that read a trace have in common."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from eagerdbg.log.fileset import newest_trace
from eagerdbg.text import to_json

if TYPE_CHECKING:
    from rich.console import RenderableType

    from eagerdbg.trace.trace import Trace

# The exit status of a command that gives a verdict.
STATUS = {"healthy": 0, "same": 0, "fault": 1, "different": 1, "unknown": 3}


def add_trace_arguments(parser: argparse.ArgumentParser, optional: bool = True) -> None:
    hint = "a trace's folder" + " (default: the newest in eagerdbg-traces)" * optional
    parser.add_argument("trace", metavar="TRACE", nargs="?" if optional else None, type=user_path, help=hint)
    parser.add_argument("--rank", type=int, metavar="N", help="read only this rank of a distributed run")
    parser.add_argument("--json", action="store_true", help="print JSON")


def user_path(text: str) -> Path:
    return Path(text).expanduser()


def open_traces(path: Path | None, rank: int | None = None) -> list[Trace]:
    """Every process of the run, or those of one rank."""
    from eagerdbg.trace.trace import open_processes

    return open_processes(path or newest_trace(), rank)


def open_trace(arguments: argparse.Namespace) -> Trace:
    """For a command that reads one process: the first that has executions."""
    traces = open_traces(arguments.trace, arguments.rank)
    return next((trace for trace in traces if len(trace)), traces[0])


def print_result(arguments: argparse.Namespace, data: Any, render: Callable[[], RenderableType]) -> None:
    if arguments.json:
        print(to_json(data))
    else:
        from eagerdbg.render.console import make_console

        make_console().print(render())
