"""What `eagerdbg.open` returns: each command, as a method. A method imports its analysis when it is called."""

import os
from collections.abc import Iterable
from typing import Any

from rich.console import RenderableType

from eagerdbg.log.fileset import newest_trace
from eagerdbg.render.results import Displayed, Executions, Result, SqlRows
from eagerdbg.text import user_path
from eagerdbg.trace.columns import Column
from eagerdbg.trace.processes import open_processes, working_processes
from eagerdbg.trace.query import Filters, first_matches, select_in_run

AnyPath = str | os.PathLike[str]


class Run(Displayed):
    """`traces` has one entry for each process. `trace` is the first that recorded an op."""

    def __init__(self, path: AnyPath | None = None, rank: int | None = None) -> None:
        self.path = newest_trace() if path is None else user_path(path)
        self.traces = open_processes(self.path, rank)
        self.trace = working_processes(self.traces)[0]

    def __len__(self) -> int:
        return sum(map(len, self.traces))

    def __rich__(self) -> RenderableType:
        return self.info().__rich__()

    def info(self) -> Result:
        from eagerdbg.render.overview import render_overview
        from eagerdbg.trace.overview import overview

        facts = overview(*self.traces)
        return Result(facts, lambda: render_overview(facts))

    def query(self, *, limit: int | None = None, **filters: Any) -> Executions:
        """The filters are those of the command: `op="log"`, `step="10:20"`, `nonfinite=True` and so on."""
        return Executions(list(first_matches(select_in_run(self.traces, Filters(**filters)), limit)))

    def show(self, index: int) -> Result:
        from eagerdbg.render.inspection import render_inspection
        from eagerdbg.trace.inspection import inspect_in_run

        facts = inspect_in_run(self.traces, index)
        return Result(facts, lambda: render_inspection(facts))

    def value(self, tensor: int) -> Column | None:
        """A tensor's elements by its id, if a capsule or the full-tensor mode kept them."""
        kept = self.trace.value(tensor)
        return None if kept is None else kept.array

    def sql(self, statement: str) -> SqlRows:
        return SqlRows(self.traces, statement)

    def export(self, path: AnyPath, format: str | None = None) -> Result:
        from eagerdbg.trace.export import export

        return Result(export(self.traces, user_path(path), format))

    def explain(self) -> Result:
        from eagerdbg.analysis.explain import explain_run
        from eagerdbg.render.explanation import render_explanation

        explanation = explain_run(self.traces)
        return Result(explanation.as_json(), lambda: render_explanation(explanation))

    def diff(self, other: "Run | AnyPath", *, rtol: float = 0.0, atol: float = 0.0) -> Result:
        from eagerdbg.analysis.diff import diff_runs
        from eagerdbg.render.diff import render_diff

        theirs = other if isinstance(other, Run) else Run(other)
        difference = diff_runs(self.traces, theirs.traces, rtol=rtol, atol=atol)
        return Result(difference.as_json(), lambda: render_diff(difference))

    def lint(self, rules: AnyPath | Iterable[AnyPath] = ()) -> Result:
        """`rules` are files of further rules."""
        from eagerdbg.analysis.lint import lint_run
        from eagerdbg.engine.patterns import load_rules
        from eagerdbg.render.lint import render_lint

        files = [rules] if isinstance(rules, (str, os.PathLike)) else rules
        report = lint_run(self.traces, [rule for file in files for rule in load_rules(user_path(file))])
        return Result(report.as_json(), lambda: render_lint(report))

    def replay(self, index: int | None = None, since: int | None = None) -> Result:
        """The result's `script` is the standalone reproduction, or None."""
        from eagerdbg.analysis.replay import replay_run
        from eagerdbg.render.replay import render_replay

        replay = replay_run(self.traces, index, since)
        return Result({**replay.as_json(), "script": replay.script or None}, lambda: render_replay(replay))

    def memory(self, step: str | int | None = None, device: str | None = None) -> Result:
        from eagerdbg.analysis.memory import memory_run
        from eagerdbg.render.memory import render_memory

        report = memory_run(self.traces, step, device)
        return Result(report.as_json(), lambda: render_memory(report))
