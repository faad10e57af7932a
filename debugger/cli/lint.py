"""`eagerdbg lint`."""

import argparse

from eagerdbg.cli.reading import add_trace_arguments, open_trace, print_result, user_path

_STATUS = {"stable": 0, "unstable": 1, "unknown": 3}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_trace_arguments(parser)
    parser.add_argument(
        "--rules",
        metavar="FILE",
        type=user_path,
        action="append",
        default=[],
        help="also match the rules in this file, one `name: pattern => replacement` a line",
    )
    parser.epilog = "Exits 0 when it finds nothing, 1 for a finding and 3 when the trace cannot tell."


def main(arguments: argparse.Namespace) -> int:
    from eagerdbg.analysis.lint import lint
    from eagerdbg.engine.patterns import load_rules
    from eagerdbg.render.lint import render_lint

    rules = [rule for path in arguments.rules for rule in load_rules(path)]
    report = lint(open_trace(arguments), rules)
    print_result(arguments, report.as_json(), lambda: render_lint(report))
    return _STATUS[report.verdict]
