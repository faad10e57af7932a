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
    from eagerdbg.recorder.recorder import Recorder

_HEALTHY = "no NaN or infinity did any harm"


def print_report(recording: Recording, ended_well: bool) -> None:
    with suppress(OSError, ValueError, AttributeError):
        sys.stdout.flush()  # So that the report comes last where both streams go to one place.
    try:
        if folders := process_folders(recording.folder):
            _report(recording, ended_well, has_children=len(folders) > 1)
    except Exception as error:
        warn(f"cannot report on {recording.path}: {describe_error(error)}")


def _report(recording: Recording, ended_well: bool, has_children: bool) -> None:
    recorder = recording.recorder
    for condition in recorder.breakpoints.never_met if recorder.breakpoints else ():
        warn(f"no recorded op met --break-on {condition}")
    # The recorder follows damage by the rules of `explain`, so a healthy run ends without reading its trace.
    raised = hasattr(sys, "last_value")  # The launcher sets it, as the interpreter would.
    needs_explaining = recorder.journal.damage.suspected or recorder.has_failed_op or raised or has_children
    summary = _counts(recorder)
    if has_children:
        summary += ", and those of its child processes"
    if ended_well and not needs_explaining and _has_seen_everything(recorder):
        summary += f", and {_HEALTHY}"
    warn(f"{summary} -> {short_path(str(recording.folder))}")
    if needs_explaining:
        from eagerdbg.analysis.explain import explain_run
        from eagerdbg.trace.processes import open_processes

        explanation = explain_run(open_processes(recording.folder))
        if explanation.verdict == "healthy":
            warn(_HEALTHY)
        _print(explanation)


def _counts(recorder: Recorder) -> str:
    if recorder.options.watch:
        return f"watched to step {recorder.steps.current:,}, {recorder.executions:,} ops recorded"
    return f"{plural(recorder.executions, 'op')} in {plural(recorder.journal.steps_taken, 'step')}"


def _has_seen_everything(recorder: Recorder) -> bool:
    """Whether the trace is one unbroken stretch, with the health of every op's results."""
    has_breaks = recorder.paused or recorder.discontinuous or recorder.first_continuous_id > 0
    all_written = 0 < recorder.executions == recorder.journal.writer.next_index
    return recorder.mode.checks_health and all_written and not has_breaks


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
