"""`eagerdbg export`."""

import argparse

from eagerdbg.cli.arguments import add_json, add_trace
from eagerdbg.cli.reading import open_traces, warn_of_losses
from eagerdbg.text import plural, printable, to_json, user_path

_FORMAT_HELP = (
    "parquet for the SQL tables, npy for the kept tensors, or stream for delimited Execution messages "
    "(default: stream if PATH ends in .pb, or else parquet)"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_trace(parser)
    add_json(parser)
    add = parser.add_argument
    add("-o", "--output", metavar="PATH", type=user_path, required=True, help="a new folder, or file for a stream")
    add("--format", metavar="NAME", help=_FORMAT_HELP)


def main(arguments: argparse.Namespace) -> int:
    from eagerdbg.trace.export import export

    traces = open_traces(arguments.trace, arguments.rank)
    done = export(traces, arguments.output, arguments.format)
    count = plural(done["tensors"], "tensor") if "tensors" in done else plural(done["executions"], "execution")
    print(to_json(done) if arguments.json else printable(f"{count} -> {done['path']}"))
    warn_of_losses(traces)
    return 0
