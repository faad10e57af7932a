"""Results for Python programs: plain data that also displays as its command does, in a terminal or a notebook."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, overload

import numpy as np
from rich.console import Console, RenderableType
from rich.jupyter import JupyterMixin

from eagerdbg.render.console import plain
from eagerdbg.render.executions import render_matches, render_rows
from eagerdbg.trace.columns import Column
from eagerdbg.trace.model import Json
from eagerdbg.trace.query import Matches
from eagerdbg.trace.rows import execution_json
from eagerdbg.trace.trace import Trace

_SHOWN_ROWS = 20


class Displayed(JupyterMixin):
    def __rich__(self) -> RenderableType:
        raise NotImplementedError

    def __repr__(self) -> str:
        console = Console(color_system=None, width=120, force_jupyter=False)
        with console.capture() as output:
            console.print(self.__rich__())
        return output.get().rstrip("\n")


class Result(Displayed, dict[str, Any]):
    """A command's JSON object. Its keys are attributes too."""

    def __init__(self, data: Json, render: Callable[[], RenderableType] | None = None) -> None:
        dict.__init__(self, {key: _with_attributes(value) for key, value in data.items()})
        self._render = render

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(key)
        return self[key]

    def __rich__(self) -> RenderableType:
        return self._render() if self._render else plain(dict.__repr__(self))

    def __repr__(self) -> str:
        return super().__repr__() if self._render else dict.__repr__(self)

    def __reduce__(self) -> tuple[type["Result"], tuple[Json]]:
        return Result, (dict(self),)


def _with_attributes(value: Any) -> Any:
    if isinstance(value, list):
        return [_with_attributes(item) for item in value]
    return Result(value) if isinstance(value, dict) else value


class Executions(Displayed, Sequence[Result]):
    """The result of a query. Rows are decoded as they are asked for."""

    def __init__(self, matches: list[Matches]) -> None:
        self._matches = matches
        self._starts = np.cumsum([0, *(len(rows) for _, rows in matches)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    @overload
    def __getitem__(self, position: int) -> Result: ...
    @overload
    def __getitem__(self, position: slice) -> list[Result]: ...
    def __getitem__(self, position: int | slice) -> Result | list[Result]:
        if isinstance(position, slice):
            return [self[each] for each in range(len(self))[position]]
        position = range(len(self))[position]
        process = int(self._starts.searchsorted(position, side="right")) - 1
        trace, rows = self._matches[process]
        return Result(execution_json(trace, trace.execution_at(rows[position - self._starts[process]])))

    def __rich__(self) -> RenderableType:
        return render_matches(self._matches, _SHOWN_ROWS)


class SqlRows(Displayed):
    """The result of a statement. Iterating over it gives an object for each row."""

    def __init__(self, traces: Sequence[Trace], statement: str) -> None:
        from eagerdbg.trace.sql import Rows  # DuckDB is slow to import.

        self._rows = Rows(traces, statement)
        self.columns = self._rows.columns

    def __iter__(self) -> Iterator[Result]:
        return map(Result, self._rows)

    def to_numpy(self) -> dict[str, Column]:
        return self._rows.to_numpy()

    def to_arrow(self) -> Any:
        return self._rows.to_arrow()

    def __rich__(self) -> RenderableType:
        return render_rows(self.columns, self._rows.values(), _SHOWN_ROWS)
