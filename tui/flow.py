"""The places that one key leads to from an execution."""

from typing import NamedTuple

import numpy as np
from rich.text import Text

from eagerdbg.analysis.wording import line_of
from eagerdbg.errors import EagerdbgError
from eagerdbg.render.console import plain
from eagerdbg.trace.inspection import ARRIVALS
from eagerdbg.trace.model import Execution, Tensor
from eagerdbg.trace.trace import Trace
from eagerdbg.tui.cells import short_op, short_spec

_LISTED = 200


class Ways(NamedTuple):
    title: str
    indexes: list[int]
    labels: list[Text]
    likeliest: int  # The first that carries a NaN or an infinity.


class _Way(NamedTuple):
    tensor: Tensor
    to: Execution
    nonfinite: bool  # A NaN or an infinity goes this way.


def producers(trace: Trace, execution: Execution) -> Ways:
    operands = [trace.tensor(number) for number in dict.fromkeys(execution.inputs)]
    ways = [_Way(each, maker, each.nonfinite) for each in operands[:_LISTED] for maker in _makers(trace, each)]
    if not ways:
        arrivals = (f"t{each.id} {ARRIVALS[each.sighting.arrival]}" for each in operands if each.sighting)
        raise EagerdbgError(f"no recorded op feeds this one: {next(arrivals, 'it has no operands')}")
    return _listed(trace, "Go to what made", ways, len(ways) + len(operands[_LISTED:]))


def _makers(trace: Trace, tensor: Tensor) -> list[Execution]:
    """A tensor that no op made may be a window on tensors that ops did make."""
    found, waiting, visited = [], [tensor], {tensor.id}
    while waiting and len(visited) < _LISTED:
        tensor = waiting.pop()
        if producer := trace.producer(tensor):
            found.append(producer)
        elif tensor.sighting:
            waiting += [trace.tensor(parent) for parent in tensor.sighting.parents if parent not in visited]
            visited.update(tensor.sighting.parents)
    return found


def consumers(trace: Trace, execution: Execution) -> Ways:
    links = trace.tables["links"]
    ways: list[_Way] = []
    total = 0
    for result in execution.outputs[:_LISTED]:
        windows = links["id"][links["parent"] == result][:_LISTED].tolist()
        for number in (result, *windows):
            rows = trace.consumers(number)
            total += len(rows)
            users = [trace.execution_at(row) for row in rows[: _LISTED - len(ways)]]
            ways += [_Way(trace.tensor(number), user, bool(user.flags)) for user in users]
    if not ways:
        raise EagerdbgError("no recorded op uses this one's results")
    return _listed(trace, "Go to what used", ways, total)


def counterparts(trace: Trace, execution: Execution) -> Ways:
    if (forward := trace.forward_of(execution)) is not None:
        found, total = [forward], 1
    else:
        rows = np.flatnonzero(trace.ops["forward"] == execution.index)
        found, total = [trace.execution_at(row) for row in rows[:_LISTED]], len(rows)
    if not found and execution.site.phase == "backward":
        raise EagerdbgError("its forward op is not in the trace")
    if not found:
        raise EagerdbgError("no backward op differentiates this one")
    ways = [_Way(trace.tensor(each.outputs[0] if each.outputs else -1), each, bool(each.flags)) for each in found]
    return _listed(trace, "Go to the backward op that made", ways, total)


def _listed(trace: Trace, title: str, ways: list[_Way], total: int) -> Ways:
    ways = list({way.to.index: way for way in ways}.values())
    rows = [_label(trace, way.tensor, way.to) for way in ways]
    for column in zip(*rows, strict=True):
        width = max(cell.cell_len for cell in column)
        for cell in column:
            cell.pad_right(width - cell.cell_len + bool(width))
    return Ways(
        f"{title}… ({len(ways):,} of {total:,})" if total > _LISTED else f"{title}…",
        [way.to.index for way in ways],
        [Text().join(row) for row in rows],
        next((position for position, way in enumerate(ways) if way.nonfinite), 0),
    )


def _label(trace: Trace, tensor: Tensor, execution: Execution) -> list[Text]:
    return [
        plain(trace.name_of(tensor) or (f"t{tensor.id}" if tensor.id >= 0 else ""), "cyan"),
        plain(short_spec(tensor.spec)),
        plain(tensor.health, "bold red" if tensor.nonfinite else "dim"),
        plain(f" #{execution.index}", "dim"),
        plain(short_op(execution.site.op_type), "bold red" if execution.flags else "bold"),
        plain(line_of(execution.site.stack), "cyan"),
    ]
