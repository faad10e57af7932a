"""What a recording says on stderr: at a breakpoint, and once the program has ended."""

from __future__ import annotations

import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from eagerdbg.errors import describe_error
from eagerdbg.log.fileset import process_folders
from eagerdbg.recorder.recording import Recording
from eagerdbg.text import plural, short_path, warn

if TYPE_CHECKING:
    from eagerdbg.analysis.explain import Explanation
    from eagerdbg.recorder.breakpoints import Hit


def print_report(recording: Recording) -> None:
    with suppress(OSError, ValueError, AttributeError):
        sys.stdout.flush()  # So that the report comes last where both streams go to one place.
    try:
        if folders := process_folders(recording.folder):
            _report(recording, has_children=len(folders) > 1)
    except Exception as error:
        warn(f"cannot report on {recording.path}: {describe_error(error)}")


def _report(recording: Recording, has_children: bool) -> None:
    recorder = recording.recorder
    counts = f"{plural(recorder.executions, 'op')} in {plural(recorder.journal.steps_taken, 'step')}"
    if recording.options.watch:
        counts = f"watched to step {recorder.steps.current:,}, {recorder.executions:,} ops recorded"
    if has_children:
        counts += ", and those of its child processes"
    warn(f"{counts} -> {short_path(str(recording.folder))}")
    # The recorder follows damage by the rules of `explain`, so a healthy run ends without reading its trace.
    raised = hasattr(sys, "last_value")  # The launcher sets it, as the interpreter would.
    if recorder.journal.damage.suspected or recorder.has_failed_op or raised or has_children:
        from eagerdbg.analysis.explain import explain_run
        from eagerdbg.trace.processes import open_processes

        _print(explain_run(open_processes(recording.folder)))


def examine_fault(folder: Path) -> Hit | None:
    """Explain the trace as it stands, and give the faulty op with the values that its capsule kept."""
    from eagerdbg.analysis.explain import explain
    from eagerdbg.recorder.breakpoints import Hit
    from eagerdbg.trace.trace import UNFINISHED, Trace

    trace = Trace(folder)
    explanation = explain(trace)
    _print(replace(explanation, context=[note for note in explanation.context if note != UNFINISHED]))
    if explanation.cause is None or trace.row_of(explanation.cause.place.index) is None:
        return None
    execution = trace.execution(explanation.cause.place.index)

    def arrays(tensors: tuple[int, ...]) -> list[Any]:
        return [kept.array if (kept := trace.value(tensor)) else None for tensor in tensors]

    return Hit(
        execution.index, execution.step, execution.site.op_type, arrays(execution.inputs), arrays(execution.outputs)
    )


def _print(explanation: Explanation) -> None:
    from eagerdbg.render.console import make_console
    from eagerdbg.render.explanation import render_explanation

    if explanation.cause is not None or explanation.damage is not None:
        make_console(stderr=True).print(render_explanation(explanation))
