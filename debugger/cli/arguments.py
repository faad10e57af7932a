"""The options that several commands have, so that they are spelled and refused alike."""

import argparse
import math
import sys
from collections.abc import Callable

from eagerdbg.log.fileset import DEFAULT_HOME
from eagerdbg.text import user_path

TABLE_ROWS = 50
TRACE_HELP = "a trace's folder, a TensorFlow dump or a stream of executions"


def add_trace(parser: argparse.ArgumentParser) -> None:
    hint = f"{TRACE_HELP} (default: the newest in {DEFAULT_HOME})"
    parser.add_argument("trace", metavar="TRACE", nargs="?", type=user_path, help=hint)
    parser.add_argument("--rank", metavar="N", type=whole_number(), help="read only this rank of a distributed run")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def add_rows(parser: argparse.ArgumentParser) -> None:
    """For a command that prints rows. Their `form` is table, json or csv."""
    add = parser.add_mutually_exclusive_group().add_argument
    add("--json", dest="form", action="store_const", const="json", help="print a JSON object for each row")
    add("--csv", dest="form", action="store_const", const="csv", help="print CSV")
    parser.set_defaults(form="table")
    hint = f"print at most N rows (default: {TABLE_ROWS} in a table, all in JSON or CSV)"
    parser.add_argument("--limit", metavar="N", type=_limit, help=hint)


def add_tolerances(parser: argparse.ArgumentParser) -> None:
    for option, kind in [("--rtol", "relative"), ("--atol", "absolute")]:
        parser.add_argument(option, metavar="X", type=_tolerance, default=0.0, help=f"look past {kind} errors up to X")


def add_output_folder(parser: argparse.ArgumentParser) -> None:
    hint = f"a new or empty folder for the trace (default: a new one in {DEFAULT_HOME})"
    parser.add_argument("-o", "--output", metavar="DIR", type=user_path, help=hint)


def whole_number(least: int = 0) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.strip().isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"takes a whole number from {least} up, not {text!r}")
        return int(text)

    return parse


def _limit(text: str) -> int:
    return min(whole_number()(text), sys.maxsize - 1)  # `islice` takes no more.


def _tolerance(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"takes a number from 0 up, such as 1e-5, not {text!r}")
