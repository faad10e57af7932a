"""What `eagerdbg.open` returns: each command, as a method."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, overload

from rich.console import Console, RenderableType
from rich.jupyter import JupyterMixin

from eagerdbg.analysis.explain.ranks import explain_run
from eagerdbg.log.fileset import newest_trace
from eagerdbg.render.executions import render_executions
from eagerdbg.render.explanation import render_explanation
from eagerdbg.render.inspection import render_inspection
from eagerdbg.render.overview import render_overview
from eagerdbg.trace.columns import Column
from eagerdbg.trace.inspection import inspect
from eagerdbg.trace.model import Json
from eagerdbg.trace.overview import overview
from eagerdbg.trace.query import Filters, execution_json, select
from eagerdbg.trace.trace import Trace, open_processes

_SHOWN_ROWS = 20


class Displayed(JupyterMixin):
    """Prints as its command does, in a terminal and in a notebook."""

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
        dict.__init__(self, {key: Result(value) if isinstance(value, dict) else value for key, value in data.items()})
        self._render = render

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(key)
        return self[key]

    def __rich__(self) -> RenderableType:
        return self._render() if self._render else dict.__repr__(self)


class Executions(Displayed, Sequence[Result]):
    """The result of a query. Rows are decoded as they are asked for."""

    def __init__(self, trace: Trace, rows: Column) -> None:
        self._trace = trace
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, position: int) -> Result: ...
    @overload
    def __getitem__(self, position: slice) -> "Executions": ...
    def __getitem__(self, position: int | slice) -> "Result | Executions":
        if isinstance(position, slice):
            return Executions(self._trace, self._rows[position])
        return Result(execution_json(self._trace, self._trace.execution_at(self._rows[position])))

    def __iter__(self) -> Iterator[Result]:
        return (self[position] for position in range(len(self)))

    def __rich__(self) -> RenderableType:
        return render_executions(self._trace, self._rows, _SHOWN_ROWS)


class Run(Displayed):
    def __init__(self, path: str | os.PathLike[str] | None = None, rank: int | None = None) -> None:
        self.path = newest_trace() if path is None else Path(path).expanduser()
        self.traces = open_processes(self.path, rank)
        self.trace = next((trace for trace in self.traces if len(trace)), self.traces[0])

    def __len__(self) -> int:
        return len(self.trace)

    def __rich__(self) -> RenderableType:
        return self.info().__rich__()

    def info(self) -> Result:
        facts = overview(self.trace)
        return Result(facts, lambda: render_overview(facts))

    def query(self, *, limit: int | None = None, **filters: Any) -> Executions:
        """The filters are those of the command: `op="log"`, `step="10:20"`, `nonfinite=True` and so on."""
        return Executions(self.trace, select(self.trace, Filters(**filters))[:limit])

    def show(self, index: int) -> Result:
        facts = inspect(self.trace, index)
        return Result(facts, lambda: render_inspection(facts))

    def value(self, tensor: int) -> Column | None:
        """A tensor's elements by its id, if a capsule or the full-tensor mode kept them."""
        kept = self.trace.value(tensor)
        return None if kept is None else kept.array

    def explain(self) -> Result:
        explanation = explain_run(self.traces)
        return Result(explanation.as_json(), lambda: render_explanation(explanation))
