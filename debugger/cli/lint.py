"""`eagerdbg lint`."""

import argparse

from eagerdbg.cli.arguments import add_json, add_trace
from eagerdbg.cli.reading import STATUS, open_traces, print_result
from eagerdbg.text import user_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_trace(parser)
    add_json(parser)
    hint = "also match the rules in this file, one `name: pattern => replacement` a line"
    parser.add_argument("--rules", metavar="FILE", type=user_path, action="append", default=[], help=hint)
    parser.epilog = "Exits 0 if it finds nothing, 1 if it finds a formula and 3 if the trace cannot tell."


def main(arguments: argparse.Namespace) -> int:
    from eagerdbg.analysis.lint import lint_run
    from eagerdbg.engine.patterns import load_rules
    from eagerdbg.render.lint import render_lint

    rules = [rule for path in arguments.rules for rule in load_rules(path)]
    report = lint_run(open_traces(arguments.trace, arguments.rank), rules)
    print_result(arguments, report.as_json(), lambda: render_lint(report))
    return STATUS[report.verdict]
