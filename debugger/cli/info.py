"""`eagerdbg info`."""

import argparse

from eagerdbg.cli.arguments import add_json, add_trace
from eagerdbg.cli.reading import open_traces, print_result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_trace(parser)
    add_json(parser)


def main(arguments: argparse.Namespace) -> int:
    from eagerdbg.render.overview import render_overview
    from eagerdbg.trace.overview import overview

    facts = overview(*open_traces(arguments.trace, arguments.rank))
    print_result(arguments, facts, lambda: render_overview(facts))
    return 0
