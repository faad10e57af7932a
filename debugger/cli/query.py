"""`eagerdbg query`."""

import argparse
import dataclasses

from eagerdbg.cli.reading import add_trace_arguments, open_trace
from eagerdbg.text import to_json

TABLE_ROWS = 50


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_trace_arguments(parser)
    parser.add_argument("--op", metavar="NAME", help="such as log, Log or aten.log.default")
    parser.add_argument("--device", metavar="NAME", help="a device of a result, such as cpu or cuda:0")
    parser.add_argument("--graph", metavar="ID", help="a graph_id")
    parser.add_argument("--module", metavar="PATH", help="a module and those inside it; * matches anything")
    parser.add_argument("--file", metavar="NAME", help="the source file of the site")
    parser.add_argument("--step", metavar="N|A:B", help="one step, or from A up to but not including B")
    parser.add_argument("--phase", metavar="NAME", help="data, forward, backward or optimizer")
    parser.add_argument("--nonfinite", action="store_true", help="only ops with a NaN or an infinity in a result")
    parser.add_argument("--limit", metavar="N", type=count, help=f"default: {TABLE_ROWS} in a table, all with --json")


def count(text: str) -> int:
    if int(text) < 0:
        raise ValueError(text)
    return int(text)


def main(arguments: argparse.Namespace) -> int:
    from eagerdbg.render.console import make_console
    from eagerdbg.render.executions import render_executions
    from eagerdbg.trace.query import Filters, execution_json, select

    trace = open_trace(arguments)
    rows = select(
        trace, Filters(**{field.name: getattr(arguments, field.name) for field in dataclasses.fields(Filters)})
    )
    if arguments.json:
        for row in rows[: arguments.limit]:
            print(to_json(execution_json(trace, trace.execution_at(row))))
    else:
        make_console().print(render_executions(trace, rows, TABLE_ROWS if arguments.limit is None else arguments.limit))
    return 0
