"""`eagerdbg run`."""

import argparse

from eagerdbg.cli.arguments import add_output_folder, whole_number
from eagerdbg.cli.report import examine_fault, print_report
from eagerdbg.modes import DEFAULT_MODE, Mode
from eagerdbg.recorder.frameworks import FRAMEWORK_HELP
from eagerdbg.recorder.launcher import Program, launch
from eagerdbg.recorder.options import parse_options
from eagerdbg.recorder.recording import Recording


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "eagerdbg run [options] (SCRIPT | -m MODULE) [ARGS]"
    modes = ", ".join(mode.value for mode in Mode)
    add_output_folder(parser)
    add = parser.add_argument
    add("-m", dest="is_module", action="store_true", help="what follows is a MODULE, run as by `python -m`")
    add("--mode", metavar="NAME", default=DEFAULT_MODE.value, help=f"what to keep: {modes} (default: %(default)s)")
    add("--framework", metavar="NAMES", help=FRAMEWORK_HELP)
    add("--eager", action="store_true", help="run compiled code op by op")
    add("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    add = parser.add_argument_group("long runs").add_argument
    add("--steps", metavar="A:B", help="record only from step A up to but not including B")
    add("--every", metavar="N", type=whole_number(1), help="record only every Nth step")
    hint = "drop old steps, keeping at least the last N and those up to the first fault"
    add("--keep-steps", metavar="N", type=whole_number(1), help=hint)
    add("--budget", metavar="SIZE", help="disk space for the trace (default: 8G, or a tenth of what is free)")
    add("--watch", action="store_true", help="check only the loss and gradients, and record the first bad step")
    add = parser.add_argument_group("stopping").add_argument
    add("--stop-on-fault", action="store_true", help="end the run at the first harmful NaN or infinity")
    hint = "open the debugger at: fault, op=NAME, module=PATH, step=N or magnitude=X; commas join the last four"
    add("--break-on", metavar="COND", action="append", help=hint)
    parser.epilog = "Exits with the program's own status, or with 1 if --stop-on-fault ends it."


def parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    """Our options end at the program's name. What follows is the program's, word for word."""
    arguments = parser.parse_args(words)
    if arguments.program[:1] == ["--"]:
        del arguments.program[0]
    if not arguments.program:
        parser.error("name a script, or a module with -m")
    return arguments


def main(arguments: argparse.Namespace) -> int:
    options = vars(arguments)
    (target, *rest), is_module, output = options.pop("program"), options.pop("is_module"), options.pop("output")
    recording = Recording(output, parse_options(**options), target)
    recording.examine_fault = examine_fault
    return launch(Program(target, is_module, rest), recording, print_report)
