"""Parses the command line and hands over. Only the chosen command's module is imported."""

import argparse
import importlib
import io
import os
import re
import sys
from typing import NoReturn

from eagerdbg import __version__
from eagerdbg.errors import EagerdbgError
from eagerdbg.text import parse_choice, warn

COMMANDS = {
    "run": "record a script or a module",
    "demo": "record and explain a small faulty training run",
    "explain": "name the line that made a NaN or an infinity, the reason and the fix",
    "diff": "find the first op at which two runs part",
    "lint": "find numerically unstable formulas",
    "replay": "run the faulty computation again, as recorded and in float64",
    "memory": "show the peak of memory and what was alive at it",
    "tui": "browse a trace in the terminal",
    "info": "summarise a trace",
    "query": "list executions",
    "show": "show one execution in full",
    "sql": "run SQL over a trace",
    "export": "write a trace as Parquet, arrays or a protobuf stream",
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        message = re.sub(r"^argument (\S+): ", r"\1 ", message)  # So that "--limit takes..." is a sentence.
        raise EagerdbgError(f"{message} (see `{self.prog} --help`)")


def main(words: list[str] | None = None) -> int:
    words = sys.argv[1:] if words is None else words
    try:
        return _dispatch(words)
    except EagerdbgError as error:
        warn(str(error))
        return 2
    except KeyboardInterrupt:
        return 130


def _dispatch(words: list[str]) -> int:
    name = parse_choice("command", _top_parser().parse_args(words[:1] or ["--help"]).command, COMMANDS)
    command, purpose = importlib.import_module(f"eagerdbg.cli.{name}"), COMMANDS[name]
    parser = Parser(prog=f"eagerdbg {name}", description=f"{purpose[0].upper()}{purpose[1:]}.", allow_abbrev=False)
    command.add_arguments(parser)
    if name == "run":  # From here on the process is the script's, its output included.
        return int(command.main(command.parse(parser, words[1:])))
    arguments = parser.parse_intermixed_args(words[1:])
    if isinstance(sys.stdout, io.TextIOWrapper):  # The terminal's encoding may lack a letter of the user's code.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = int(command.main(arguments))
        sys.stdout.flush()
    except OSError as error:
        _abandon_output()
        if isinstance(error, BrokenPipeError):
            return 141
        raise EagerdbgError(f"cannot use {error.filename or 'a file or the output'}: {error.strerror}") from None
    return status


def _abandon_output() -> None:
    """If stdout takes no more, Python must not try again as it exits."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _top_parser() -> Parser:
    listing = "\n".join(f"  {name:9}{purpose}" for name, purpose in COMMANDS.items())
    parser = Parser(
        prog="eagerdbg",
        usage="eagerdbg COMMAND [options]",
        description=f"Record every op of a training run, and find the line that made the NaN.\n\ncommands:\n{listing}",
        epilog="Start with `eagerdbg run train.py`. Each command has its own --help.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", metavar="COMMAND", help=argparse.SUPPRESS)
    parser.add_argument("--version", action="version", version=f"eagerdbg {__version__}")
    return parser
