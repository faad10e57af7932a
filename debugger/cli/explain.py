"""`eagerdbg explain`."""

import argparse

from eagerdbg.cli.arguments import add_json, add_trace
from eagerdbg.cli.reading import STATUS, open_traces, print_result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_trace(parser)
    add_json(parser)
    parser.epilog = "Exits 0 if the run is healthy, 1 if it has a fault and 3 if the trace cannot tell."


def main(arguments: argparse.Namespace) -> int:
    from eagerdbg.analysis.explain import explain_run
    from eagerdbg.render.explanation import render_explanation

    explanation = explain_run(open_traces(arguments.trace, arguments.rank))
    print_result(arguments, explanation.as_json(), lambda: render_explanation(explanation))
    return STATUS[explanation.verdict]
