"""`eagerdbg replay`."""

import argparse
from pathlib import Path

from eagerdbg.cli.arguments import add_json, add_trace, whole_number
from eagerdbg.cli.reading import open_traces, print_result
from eagerdbg.errors import EagerdbgError
from eagerdbg.text import user_path, warn


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_trace(parser)
    add_json(parser)
    add = parser.add_argument
    add("--index", metavar="N", type=whole_number(), help="replay the execution with this index (default: the fault)")
    add("--since", metavar="N", type=whole_number(), help="take the results of executions before this index as given")
    add("--script", metavar="FILE", type=user_path, help="write a standalone program that prints the NaN or infinity")


def main(arguments: argparse.Namespace) -> int:
    from eagerdbg.analysis.replay import replay_run
    from eagerdbg.render.replay import render_replay

    result = replay_run(open_traces(arguments.trace, arguments.rank), arguments.index, arguments.since)
    if arguments.script and result.script:
        _write(arguments.script, result.script)
    print_result(arguments, result.as_json(), lambda: render_replay(result))
    if arguments.script and not result.script:
        reason = "the op cannot be written as a program" if result.position is not None else result.summary
        raise EagerdbgError(f"wrote no script: {reason}")
    if arguments.script:
        warn(f"wrote {arguments.script}")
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
