"""`eagerdbg memory`."""

import argparse

from eagerdbg.cli.reading import add_trace_arguments, open_trace, print_result
from eagerdbg.errors import EagerdbgError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_trace_arguments(parser)
    parser.add_argument("--step", metavar="N|A:B", help="look for the peak only in these steps, B excluded")
    parser.add_argument("--device", metavar="NAME", help="only this device, such as cpu or cuda:0")
    parser.add_argument("--top", metavar="N", type=int, default=5, help="rows in each list (default: %(default)s)")


def main(arguments: argparse.Namespace) -> int:
    from eagerdbg.analysis.memory import memory
    from eagerdbg.render.memory import render_memory

    if arguments.top < 1:
        raise EagerdbgError(f"--top takes a number of rows from 1 up, not {arguments.top}")
    report = memory(open_trace(arguments), arguments.step, arguments.device, arguments.top)
    print_result(arguments, report.as_json(), lambda: render_memory(report, arguments.top))
    return 0
