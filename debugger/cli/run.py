"""`eagerdbg run`."""

import argparse
import sys

from eagerdbg.cli.reading import user_path
from eagerdbg.errors import describe_error
from eagerdbg.modes import DEFAULT_MODE, Mode
from eagerdbg.recorder.frameworks import FRAMEWORK_HELP
from eagerdbg.recorder.launcher import Program, launch
from eagerdbg.recorder.recording import Recording


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "eagerdbg run [options] (SCRIPT | -m MODULE) [ARGS]"
    modes = ", ".join(mode.value for mode in Mode)
    parser.add_argument("-o", "--output", metavar="DIR", type=user_path, help="a new or empty folder for the trace")
    parser.add_argument("--mode", default=DEFAULT_MODE.value, help=f"{modes} (default: %(default)s)")
    parser.add_argument("--framework", metavar="NAMES", help=FRAMEWORK_HELP)
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    """Our options end at the program's name. What follows is the program's, word for word."""
    arguments = parser.parse_args(words)
    if arguments.program[:1] == ["--"]:
        del arguments.program[0]
    if not arguments.program:
        parser.error("name a script, or a module with -m")
    return arguments


def main(arguments: argparse.Namespace) -> int:
    program = Program(arguments.program[0], arguments.is_module, arguments.program[1:])
    return launch(program, Recording(arguments.output, arguments.mode, program.target, arguments.framework), report)


def report(recording: Recording) -> None:
    try:
        from eagerdbg.cli.report import print_report

        print_report(recording)
    except Exception as error:
        print(f"eagerdbg: cannot report on {recording.path}: {describe_error(error)}", file=sys.stderr)
