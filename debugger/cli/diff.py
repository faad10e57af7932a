"""`eagerdbg diff`."""

import argparse

from eagerdbg.cli.reading import STATUS, open_traces, print_result, user_path
from eagerdbg.errors import EagerdbgError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", type=user_path, help="a trace's folder")
    parser.add_argument("b", metavar="B", type=user_path, nargs="?", help="another; with --ranks it defaults to A")
    ranks = parser.add_mutually_exclusive_group()
    ranks.add_argument("--rank", type=int, metavar="N", help="compare only this rank of two distributed runs")
    ranks.add_argument("--ranks", type=int, nargs=2, metavar=("M", "N"), help="compare rank M of A with rank N of B")
    add_tolerance_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.epilog = "Exits 0 if the runs are the same, 1 if they differ and 3 when the traces cannot tell."


def add_tolerance_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rtol", type=float, default=0.0, metavar="X", help="look past relative errors up to X")
    parser.add_argument("--atol", type=float, default=0.0, metavar="X", help="look past absolute errors up to X")


def main(arguments: argparse.Namespace) -> int:
    from eagerdbg.analysis.diff import diff_runs
    from eagerdbg.render.diff import render_diff

    if arguments.b is None and arguments.ranks is None:
        raise EagerdbgError("name two traces, or one and --ranks M N (see `eagerdbg diff --help`)")
    first, second = arguments.ranks or (arguments.rank, arguments.rank)
    runs = open_traces(arguments.a, first), open_traces(arguments.b or arguments.a, second)
    difference = diff_runs(*runs, rtol=arguments.rtol, atol=arguments.atol)
    print_result(arguments, difference.as_json(), lambda: render_diff(difference))
    return STATUS[difference.verdict]
