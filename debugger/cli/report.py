"""What `run` says, on stderr, once the program has ended."""

import sys
from contextlib import suppress

from eagerdbg.recorder.recording import Recording
from eagerdbg.text import printable, short_path


def print_report(recording: Recording) -> None:
    with suppress(OSError, ValueError, AttributeError):
        sys.stdout.flush()  # So that the report comes last where both streams go to one place.
    recorder = recording.recorder
    steps = recorder.journal.steps_taken
    where = printable(short_path(str(recording.path)))
    print(f"eagerdbg: {recorder.executions:,} ops in {steps:,} step{'s' * (steps != 1)} -> {where}", file=sys.stderr)
    # The recorder follows damage by the rules of `explain`, so a healthy run ends without reading its trace.
    if recorder.journal.damage.suspected:
        from eagerdbg.analysis.explain import explain
        from eagerdbg.render.console import make_console
        from eagerdbg.render.explanation import render_explanation
        from eagerdbg.trace.trace import Trace

        explanation = explain(Trace(recording.path))
        if explanation.damage is not None:
            make_console(stderr=True).print(render_explanation(explanation))
