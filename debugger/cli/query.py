"""`eagerdbg query`."""

import argparse
import dataclasses

from eagerdbg.cli import reading


def add_arguments(parser: argparse.ArgumentParser) -> None:
    reading.add_trace_arguments(parser)
    reading.add_row_arguments(parser)
    add = parser.add_argument_group("filters").add_argument
    add("--op", metavar="NAME", help="such as log, Log or aten.log.default")
    add("--device", metavar="NAME", help="a device of a result, such as cpu or cuda:0")
    add("--graph", metavar="ID", help="a graph's id or name")
    add("--module", metavar="PATH", help="a module and those inside it; * matches anything")
    add("--file", metavar="NAME[:LINE]", help="the source file of the site")
    add("--step", metavar="N|A:B", help="one step, or from A up to but not including B")
    add("--phase", metavar="NAME", help="data, forward, backward or optimizer")
    add("--nonfinite", action="store_true", help="only ops with a NaN or an infinity in a result")
    add("--where", metavar="SQL", help="a condition on the table `executions`, such as \"line > 40 AND op = 'div'\"")
    add("--upstream", metavar="TENSOR", help="the ops that fed this tensor, given by its id")
    add("--downstream", metavar="TENSOR", help="the ops that this tensor reached")
    add("--depth", metavar="N", type=reading.count, help="go at most N ops upstream or downstream")


def main(arguments: argparse.Namespace) -> int:
    from eagerdbg.trace.query import Filters, first_matches, select_in_run, suggestion
    from eagerdbg.trace.rows import csv_lines, json_lines

    form, limit = reading.row_format(arguments), arguments.limit
    filters = Filters(**{field.name: getattr(arguments, field.name) for field in dataclasses.fields(Filters)})
    traces = reading.open_traces(arguments.trace, arguments.rank)
    matches = select_in_run(traces, filters)
    if form == "table":
        from eagerdbg.render.console import make_console
        from eagerdbg.render.executions import render_matches

        make_console().print(render_matches(matches, reading.TABLE_ROWS if limit is None else limit))
    else:
        reading.print_lines((json_lines if form == "json" else csv_lines)(first_matches(matches, limit)))
    if not any(len(rows) for _, rows in matches) and (hint := suggestion(traces, filters)):
        reading.warn(hint)
    reading.warn_of_losses(traces)
    return 0
