"""`eagerdbg explain`."""

import argparse

from eagerdbg.cli.reading import STATUS, add_trace_arguments, open_traces, print_result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_trace_arguments(parser)
    parser.epilog = "Exits 0 for a healthy run, 1 for a fault and 3 when the trace cannot tell."


def main(arguments: argparse.Namespace) -> int:
    from eagerdbg.analysis.explain import explain_run
    from eagerdbg.render.explanation import render_explanation

    explanation = explain_run(open_traces(arguments.trace, arguments.rank))
    print_result(arguments, explanation.as_json(), lambda: render_explanation(explanation))
    return STATUS[explanation.verdict]
