"""`eagerdbg memory`."""

import argparse

from eagerdbg.cli.arguments import add_json, add_trace, whole_number
from eagerdbg.cli.reading import open_traces, print_result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_trace(parser)
    add_json(parser)
    add = parser.add_argument
    add("--step", metavar="N|A:B", help="look only at step N, or from step A up to but not including B")
    add("--device", metavar="NAME", help="look only at this device, such as cpu or cuda:0")
    add("--top", metavar="N", type=whole_number(1), default=5, help="rows in each list (default: %(default)s)")


def main(arguments: argparse.Namespace) -> int:
    from eagerdbg.analysis.memory import memory_run
    from eagerdbg.render.memory import render_memory

    report = memory_run(open_traces(arguments.trace, arguments.rank), arguments.step, arguments.device, arguments.top)
    print_result(arguments, report.as_json(), lambda: render_memory(report, arguments.top))
    return 0
