"""`eagerdbg show`."""

import argparse

from eagerdbg.cli.arguments import add_json, add_trace, whole_number
from eagerdbg.cli.reading import open_traces, print_result, warn_of_losses


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_trace(parser)
    add_json(parser)
    parser.add_argument("index", metavar="INDEX", type=whole_number(), help="the execution's index, from 0")
    parser.add_argument("--all-frames", action="store_true", help="list the frames of libraries too")


def main(arguments: argparse.Namespace) -> int:
    from eagerdbg.render.inspection import render_inspection
    from eagerdbg.trace.inspection import inspect_in_run

    traces = open_traces(arguments.trace, arguments.rank)
    facts = inspect_in_run(traces, arguments.index)
    print_result(arguments, facts, lambda: render_inspection(facts, arguments.all_frames))
    warn_of_losses(traces)
    return 0
