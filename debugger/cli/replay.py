"""`eagerdbg replay`."""

import argparse
import sys
from pathlib import Path

from eagerdbg.cli.reading import add_trace_arguments, open_traces, print_result, user_path
from eagerdbg.errors import EagerdbgError
from eagerdbg.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_trace_arguments(parser)
    parser.add_argument("--op", type=int, metavar="INDEX", help="replay this execution (default: the fault)")
    parser.add_argument("--since", type=int, metavar="INDEX", help="take the results of earlier executions as given")
    parser.add_argument(
        "--script", type=user_path, metavar="FILE", help="write a standalone program that prints the NaN or infinity"
    )


def main(arguments: argparse.Namespace) -> int:
    from eagerdbg.analysis.replay import replay_run
    from eagerdbg.render.replay import render_replay

    result = replay_run(open_traces(arguments.trace, arguments.rank), arguments.op, arguments.since)
    if arguments.script and result.script:
        _write(arguments.script, result.script)
    print_result(arguments, result.as_json(), lambda: render_replay(result))
    if arguments.script and not result.script:
        reason = "the op cannot be written as a program" if result.position is not None else result.summary
        raise EagerdbgError(f"wrote no script: {reason}")
    if arguments.script:
        print(f"eagerdbg: wrote {printable(str(arguments.script))}", file=sys.stderr)
    return 0


def _write(path: Path, script: str) -> None:
    """It writes over a script of its own, but never over anything else, such as the user's training script."""
    heading = script.partition("\n")[0].encode()
    try:
        if path.is_file() and (old := path.read_bytes()) and not old.startswith(heading):
            raise EagerdbgError(f"{path} exists and is not a script that replay wrote: choose another name")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(script, encoding="utf-8")
    except OSError as error:
        raise EagerdbgError(f"cannot write {path}: {error.strerror}") from None
