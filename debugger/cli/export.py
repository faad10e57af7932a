"""`eagerdbg export`."""

import argparse

from eagerdbg.cli import reading
from eagerdbg.text import printable, to_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    reading.add_trace_arguments(parser)
    parser.add_argument(
        "-o",
        "--output",
        metavar="PATH",
        type=reading.user_path,
        required=True,
        help="a new folder, or file for a stream",
    )
    parser.add_argument(
        "--format",
        type=str.lower,
        choices=["parquet", "npy", "stream"],
        help="SQL tables by rank (the default), kept tensors, or delimited Execution messages (default for .pb)",
    )


def main(arguments: argparse.Namespace) -> int:
    from eagerdbg.trace.export import export

    form = arguments.format or ("stream" if arguments.output.suffix.lower() == ".pb" else "parquet")
    traces = reading.open_traces(arguments.trace, arguments.rank)
    done = export(traces, arguments.output, form)
    counted = "tensors" if form == "npy" else "executions"
    print(to_json(done) if arguments.json else printable(f"{done[counted]:,} {counted} -> {done['path']}"))
    reading.warn_of_losses(traces)
    return 0
