"""Runs the benchmarks, and prints one Markdown table. Each row also goes to stderr as soon as it is measured.

The exit status is 1 if a target is missed, and 2 if a benchmark fails.
"""

import argparse
import importlib
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from measuring import Settings
from rows import Row, markdown_line, markdown_table

# Each is a module here, whose `measure(settings)` yields rows.
BENCHMARKS = (
    *("recording", "soak", "frameworks", "startup"),
    *("indexing", "reading", "explaining", "diffing", "memory", "browsing", "computing"),
)
MISSED, FAILED = 1, 2


def main() -> int:
    arguments = parse_arguments()
    rows, failed = [], []
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.traces or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        settings = Settings(folder, arguments.quick, tuple(arguments.workload), arguments.minimalloc)
        for name in arguments.names or BENCHMARKS:
            start = time.perf_counter()
            print(f"{name}:", file=sys.stderr)
            try:
                for row in rows_from_child(name, settings):
                    print(markdown_line(row, judged=not settings.quick), file=sys.stderr)
                    rows.append(row)
            except ChildProcessError:
                failed.append(name)
            print(f"{name} took {time.perf_counter() - start:.0f} s\n", file=sys.stderr)
    print(markdown_table(rows, judged=not settings.quick))
    missed = 0 if settings.quick else sum(row.missed for row in rows)
    outcome = "targets are not judged at the quick scale" if settings.quick else f"{missed} missed a target"
    print(f"{len(rows)} rows; {outcome}" + (f"; failed: {', '.join(failed)}" if failed else ""), file=sys.stderr)
    return FAILED if failed else MISSED if missed else 0


def rows_from_child(name: str, settings: Settings) -> Iterator[Row]:
    """Each benchmark has a process, so that none inherits another's imports, threads or peak memory."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=send_rows, args=(name, settings, sender), name=name)
    child.start()
    sender.close()
    with suppress(EOFError):
        while True:
            yield receiver.recv()
    child.join()
    if child.exitcode:
        raise ChildProcessError(name)


def send_rows(name: str, settings: Settings, sender: Connection) -> None:
    for row in importlib.import_module(name).measure(settings):
        sender.send(row)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", type=str.lower, metavar="NAME", help=f"only these: {', '.join(BENCHMARKS)}")
    parser.add_argument("--quick", action="store_true", help="tiny inputs, to check that the benchmarks work")
    parser.add_argument("--traces", type=Path, metavar="DIR", help="keep the generated traces here, and use them again")
    parser.add_argument(
        "--workload", action="append", default=[], metavar="NAME", help="record only this PyTorch model"
    )
    parser.add_argument("--minimalloc", type=Path, metavar="DIR", help="the CSV problems of google/minimalloc")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in BENCHMARKS]:
        parser.error(f"no benchmark is called {unknown[0]}; choose from {', '.join(BENCHMARKS)}")
    if arguments.minimalloc and not any(arguments.minimalloc.glob("*.csv")):
        parser.error(f"{arguments.minimalloc} holds no CSV files")
    return arguments


if __name__ == "__main__":
    sys.exit(main())
