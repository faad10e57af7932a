"""`eagerdbg diff`."""

import argparse

from eagerdbg.cli.arguments import TRACE_HELP, add_json, add_tolerances, whole_number
from eagerdbg.cli.reading import STATUS, open_traces, print_result
from eagerdbg.text import user_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", type=user_path, help=TRACE_HELP)
    parser.add_argument("b", metavar="B", type=user_path, nargs="?", help="another (default: compare A's ranks)")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--rank", metavar="N", type=whole_number(), help="read only this rank of two distributed runs")
    add("--ranks", metavar=("M", "N"), type=whole_number(), nargs=2, help="compare rank M of A with rank N of B")
    add_json(parser)
    add_tolerances(parser)
    parser.epilog = "Exits 0 if the runs are the same, 1 if they differ and 3 if the traces cannot tell."


def main(arguments: argparse.Namespace) -> int:
    from eagerdbg.analysis.diff import diff_ranks, diff_runs
    from eagerdbg.render.diff import render_diff

    first, second = arguments.ranks or (arguments.rank, arguments.rank)
    a, tolerance = open_traces(arguments.a, first), {"rtol": arguments.rtol, "atol": arguments.atol}
    if arguments.b is None and arguments.ranks is None:
        difference = diff_ranks(a, **tolerance)
    else:
        difference = diff_runs(a, open_traces(arguments.b or arguments.a, second), **tolerance)
    print_result(arguments, difference.as_json(), lambda: render_diff(difference))
    return STATUS[difference.verdict]
