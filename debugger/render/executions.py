"""A table of executions, for people."""

from rich.console import Group, RenderableType
from rich.table import Table

from eagerdbg.render.console import Trimmed, file_line, plain
from eagerdbg.trace.columns import Column
from eagerdbg.trace.trace import Trace

_LISTED_RESULTS = 2


def render_executions(trace: Trace, rows: Column, limit: int) -> RenderableType:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for heading in ("index", "step", "phase", "op", "module", "results", "health", "line"):
        table.add_column(heading, justify="right" if heading in ("index", "step") else "left", overflow="fold")
    for row in rows[:limit]:
        execution = trace.execution_at(row)
        site, frame = execution.site, execution.site.stack.user_frame
        results = [trace.tensor(number) for number in execution.outputs]
        shapes = [str(result.spec) for result in results[:_LISTED_RESULTS]]
        shapes += [f"+{len(results) - _LISTED_RESULTS}"] if len(results) > _LISTED_RESULTS else []
        worst = max(results, key=lambda result: result.nonfinite, default=None)
        cells = map(
            plain, (execution.index, execution.step, site.phase, site.op_type, site.stack.module, " ".join(shapes))
        )
        health = plain(worst.health if worst else "", "red" if execution.flags else "dim")
        table.add_row(*cells, health, plain(file_line(frame.file, frame.line)))
    count = plain(f"{min(limit, len(rows)):,} of {len(rows):,} executions", "dim")
    return Group(Trimmed(table), count) if table.row_count else count
