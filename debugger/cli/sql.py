"""`eagerdbg sql`."""

import argparse
from itertools import chain, islice

from eagerdbg.cli.arguments import TABLE_ROWS, add_rows, add_trace
from eagerdbg.cli.reading import open_traces, print_for_people, print_lines, warn_of_losses
from eagerdbg.text import to_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_trace(parser)
    parser.add_argument("statement", metavar="STATEMENT", help="a query in DuckDB's SQL")
    add_rows(parser)
    parser.epilog = "The tables are executions, tensors, inputs, marks and steps. `DESCRIBE tensors` lists its columns."


def main(arguments: argparse.Namespace) -> int:
    from eagerdbg.trace.rows import csv_line
    from eagerdbg.trace.sql import Rows

    form, limit = arguments.form, arguments.limit
    traces = open_traces(arguments.trace, arguments.rank)
    rows = Rows(traces, arguments.statement)
    if form == "json":
        print_lines(f"{to_json(row)}\n" for row in islice(rows, limit))
    elif form == "csv":
        print_lines(map(csv_line, chain([rows.columns], islice(rows.values(), limit))))
    else:
        from eagerdbg.render.executions import render_rows

        print_for_people(render_rows(rows.columns, rows.values(), TABLE_ROWS if limit is None else limit))
    warn_of_losses(traces)
    return 0
