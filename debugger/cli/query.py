"""`eagerdbg query`."""

import argparse
import dataclasses

from eagerdbg.cli.arguments import TABLE_ROWS, add_rows, add_trace, whole_number
from eagerdbg.cli.reading import open_traces, print_for_people, print_lines, warn_of_losses
from eagerdbg.text import warn


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_trace(parser)
    add_rows(parser)
    add = parser.add_argument_group("filters", "Each keeps only the ops...").add_argument
    add("--op", metavar="NAME", help="with this name, such as log or aten.log.default; * matches anything")
    add("--device", metavar="NAME", help="with a result on this device, such as cpu or cuda:0")
    add("--graph", metavar="ID", help="of the graph with this id or name")
    add("--module", metavar="PATH", help="in this module or inside it; * matches anything")
    add("--file", metavar="NAME[:LINE]", help="in this source file; * matches anything")
    add("--step", metavar="N|A:B", help="of step N, or from step A up to but not including B")
    add("--phase", metavar="NAME", help="of this phase: data, forward, backward or optimizer")
    add("--nonfinite", action="store_true", help="with a NaN or an infinity in a result")
    add("--where", metavar="SQL", help="that meet a condition on the table `executions`, such as \"op = 'div'\"")
    add("--upstream", metavar="TENSOR", help="that fed the tensor with this id, such as t17")
    add("--downstream", metavar="TENSOR", help="that the tensor with this id reached")
    add("--depth", metavar="N", type=whole_number(), help="at most N ops upstream or downstream")


def main(arguments: argparse.Namespace) -> int:
    from eagerdbg.trace.query import Filters, first_matches, select_in_run, suggestion
    from eagerdbg.trace.rows import csv_lines, json_lines

    form, limit = arguments.form, arguments.limit
    filters = Filters(**{field.name: getattr(arguments, field.name) for field in dataclasses.fields(Filters)})
    traces = open_traces(arguments.trace, arguments.rank)
    matches = select_in_run(traces, filters)
    if form == "table":
        from eagerdbg.render.executions import render_matches

        print_for_people(render_matches(matches, TABLE_ROWS if limit is None else limit))
    else:
        print_lines((json_lines if form == "json" else csv_lines)(first_matches(matches, limit)))
    if not any(len(rows) for _, rows in matches) and (hint := suggestion(traces, filters)):
        warn(hint)
    warn_of_losses(traces)
    return 0
