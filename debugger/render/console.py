"""The console, and the small pieces that all renderings share. Trace data is always `Text`, never markup."""

import sys
from collections.abc import Iterable
from pathlib import PurePath

from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from eagerdbg.text import printable

_UNWRAPPED = 10_000
VERDICT_STYLES = {"fault": "bold red", "different": "bold red", "unknown": "bold yellow"}


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError


def make_console(stderr: bool = False) -> Console:
    """In a pipe, lines are not wrapped."""
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else _UNWRAPPED
    return _Console(stderr=stderr, width=width, markup=False, highlight=False, emoji=False)


def plain(text: object, style: str = "") -> Text:
    return Text(printable(str(text)), style)


def file_line(file: str, line: int) -> str:
    return f"{PurePath(file).name}:{line}"


class Trimmed:
    """A renderable without the spaces that pad the ends of its lines."""

    def __init__(self, inner: RenderableType) -> None:
        self.inner = inner

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for line in console.render_lines(self.inner, options.update(height=None), pad=False):
            while line and not line[-1].text.strip():
                line.pop()
            yield from line[:-1]
            yield from (Segment(last.text.rstrip(), last.style) for last in line[-1:])
            yield Segment.line()


def labelled(rows: Iterable[tuple[str, RenderableType]], indent: int = 2) -> RenderableType:
    """Labels on the left, and beside each a text that wraps."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for label, content in rows:
        table.add_row(plain(" " * indent + label), content)
    return Trimmed(table)
