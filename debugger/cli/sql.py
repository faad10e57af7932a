"""`eagerdbg sql`."""

import argparse
from itertools import chain, islice

from eagerdbg.cli import reading
from eagerdbg.text import to_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    reading.add_trace_arguments(parser)
    parser.add_argument("statement", metavar="STATEMENT", help="a query in DuckDB's SQL")
    reading.add_row_arguments(parser)
    parser.epilog = "The tables are executions, tensors, inputs, marks and steps. `DESCRIBE tensors` lists its columns."


def main(arguments: argparse.Namespace) -> int:
    from eagerdbg.trace.rows import csv_line
    from eagerdbg.trace.sql import Rows

    form, limit = reading.row_format(arguments), arguments.limit
    traces = reading.open_traces(arguments.trace, arguments.rank)
    rows = Rows(traces, arguments.statement)
    if form == "json":
        reading.print_lines(f"{to_json(row)}\n" for row in islice(rows, limit))
    elif form == "csv":
        reading.print_lines(map(csv_line, chain([rows.columns], islice(rows.values(), limit))))
    else:
        from eagerdbg.render.console import make_console
        from eagerdbg.render.executions import render_rows

        limit = reading.TABLE_ROWS if limit is None else limit
        make_console().print(render_rows(rows.columns, rows.values(), limit))
    reading.warn_of_losses(traces)
    return 0
