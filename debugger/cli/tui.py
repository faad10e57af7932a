"""`eagerdbg tui`."""

import argparse
import gc
import os
import sys

from eagerdbg.cli.arguments import add_tolerances, add_trace
from eagerdbg.errors import EagerdbgError
from eagerdbg.log.fileset import newest_trace
from eagerdbg.text import user_path

# How long an analysis may hold the interpreter while the screen waits to be drawn. Python's default is 5 ms.
SWITCH_SECONDS = 0.0002


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_trace(parser)
    parser.add_argument("other", metavar="OTHER", nargs="?", type=user_path, help="another, to compare it with")
    parser.add_argument("--light", action="store_true", help="start in the light theme")
    add_tolerances(parser)
    parser.epilog = "Press ? for the keys and q to quit."


def main(arguments: argparse.Namespace) -> int:
    from eagerdbg.trace.processes import find_processes

    path = arguments.trace or newest_trace()
    for each in filter(None, (path, arguments.other)):
        find_processes(each)
    if not all(stream.isatty() for stream in (sys.stdin, sys.stdout, sys.stderr)):
        raise EagerdbgError("tui needs a terminal: use `ssh -t`, or `eagerdbg explain` and `eagerdbg query` in a pipe")

    from eagerdbg.tui.app import BrowserApp
    from eagerdbg.tui.views.diff import Comparison

    sys.setswitchinterval(SWITCH_SECONDS)
    gc.freeze()  # A collection that walks all the imported modules holds the screen for several frames.
    comparison = Comparison(arguments.other, arguments.rtol, arguments.atol)
    app = BrowserApp(path, arguments.rank, comparison, arguments.light)
    if failure := app.run():
        raise EagerdbgError(failure)
    if not app.browser.shared.jobs.idle:  # Python cannot shut down safely under a thread that is inside DuckDB.
        sys.stdout.flush()
        os._exit(app.return_code or 0)
    return app.return_code or 0
