"""Tables of executions and of SQL results, for people."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from eagerdbg.render.console import Trimmed, file_line, plain
from eagerdbg.text import plural
from eagerdbg.trace.query import Matches, first_matches
from eagerdbg.trace.trace import Trace

_LISTED_RESULTS = 2
_NUMBERS = ("rank", "index", "step")
_KEPT_WHOLE = (*_NUMBERS, "phase")


def render_matches(matches: Sequence[Matches], limit: int) -> RenderableType:
    """A column that is empty in every row is left out."""
    lines = [_cells(trace, row) for trace, rows in first_matches(matches, limit) for row in rows]
    count = plain(f"{len(lines):,} of {sum(len(rows) for _, rows in matches):,} executions", "dim")
    if not lines:
        return count
    headings = [heading for heading in lines[0] if any(line[heading] for line in lines)]
    table = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        whole = heading in _KEPT_WHOLE
        table.add_column(heading, justify="right" if heading in _NUMBERS else "left", overflow="fold", no_wrap=whole)
    for line in lines:
        table.add_row(*(line[heading] for heading in headings))
    return Group(Trimmed(table), count)


def _cells(trace: Trace, row: int) -> dict[str, Text]:
    execution = trace.execution_at(row)
    site, frame = execution.site, execution.site.stack.user_frame
    results = [trace.tensor(number) for number in execution.outputs]
    shapes = [f"t{result.id} {result.spec}" for result in results[:_LISTED_RESULTS]]
    shapes += [f"+{len(results) - _LISTED_RESULTS}"] if len(results) > _LISTED_RESULTS else []
    worst = max(results, key=lambda result: result.nonfinite, default=None)
    return {
        "process": plain("" if trace.process == f"rank-{trace.rank}" else trace.process),
        "rank": plain("" if trace.rank is None else trace.rank),
        "index": plain(execution.index),
        "step": plain(execution.step),
        "phase": plain(site.phase),
        "op": plain(site.op_type),
        "module": plain(site.stack.module),
        "results": plain(", ".join(shapes)),
        "health": plain(worst.health if worst else "", "red" if execution.flags else "dim"),
        "line": plain(file_line(frame.file, frame.line) if frame.line else ""),
    }


def render_rows(columns: Sequence[str], values: Iterable[Sequence[Any]], limit: int) -> RenderableType:
    """The first rows of a statement's result."""
    rows = list(islice(values, limit + 1))
    rows, more = rows[:limit], len(rows) > limit
    table = Table(box=None, pad_edge=False, header_style="bold")
    for position, name in enumerate(columns):
        numeric = any(type(row[position]) in (int, float) for row in rows)
        table.add_column(plain(name), justify="right" if numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*(plain("NULL", "dim") if value is None else plain(_value(value)) for value in row))
    count = plural(len(rows), "row")
    return Group(Trimmed(table), plain(f"the first {count}; there are more" if more else count, "dim"))


def _value(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, float):
        return str(value)
    return f"{value:.3f}" if 1e6 <= abs(value) < 1e10 else f"{value:.6g}"  # Six digits make all Unix times look alike.
