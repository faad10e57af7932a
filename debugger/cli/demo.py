"""`eagerdbg demo`."""

import argparse
import os
import runpy
import shlex
import sys
import tempfile
from pathlib import Path

from eagerdbg import demo
from eagerdbg.cli.arguments import add_output_folder
from eagerdbg.recorder.options import Options
from eagerdbg.recorder.recording import Recording
from eagerdbg.text import printable, short_path

SCRIPT = Path(demo.__file__).with_name("train_pairs.py")

_NEXT = {
    "tui": "browse the run",
    "replay": "run the fault again, in float64 and with the fix",
    "lint": "find the formulas that could fail next",
    "memory": "see what is alive at the peak of memory",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_output_folder(parser)


def main(arguments: argparse.Namespace) -> int:
    from rich.text import Text

    from eagerdbg.analysis.explain import explain
    from eagerdbg.render.console import labelled, make_console, plain
    from eagerdbg.render.explanation import render_explanation
    from eagerdbg.trace.trace import Trace

    folder = arguments.output or (None if os.access(".", os.W_OK) else tempfile.mkdtemp(prefix="eagerdbg-demo-"))
    console = make_console()
    with Recording(folder, Options(), SCRIPT.name) as recording:
        console.print(Text("Training a small attention model on the built-in engine, and recording every op", "bold"))
        recording.set_floor(sys._getframe())
        runpy.run_path(str(SCRIPT), run_name="__main__")
    trace, where = Trace(recording.path), short_path(str(recording.path))
    console.print(plain(f"{len(trace):,} ops in {recording.recorder.journal.steps_taken} steps -> {where}"), end="\n\n")
    console.print(render_explanation(explain(trace)))

    hints = [(f"eagerdbg {command} {printable(shlex.quote(where))}", purpose) for command, purpose in _NEXT.items()]
    hints.append(("eagerdbg run train.py", "record a script of your own, unchanged"))
    console.print(Text("\nTry next", "bold"))
    console.print(labelled((command, plain(purpose)) for command, purpose in hints))
    return 0
