"""The places that one key leads to from an execution."""

from typing import NamedTuple

from rich.text import Text

from eagerdbg.errors import EagerdbgError
from eagerdbg.render.console import file_line, plain
from eagerdbg.trace.inspection import ARRIVALS
from eagerdbg.trace.model import Execution, Tensor
from eagerdbg.trace.trace import Trace
from eagerdbg.tui.cells import short_op, short_spec

LISTED = 200
Step = tuple[Tensor, Execution, bool]  # By which tensor, to where, and whether a NaN or an infinity goes that way.


class Ways(NamedTuple):
    title: str
    indexes: list[int]
    labels: list[Text]
    likeliest: int  # The first that carries a NaN or an infinity.


def producers(trace: Trace, execution: Execution) -> Ways:
    operands = [trace.tensor(number) for number in dict.fromkeys(execution.inputs)]
    steps = [(tensor, maker, tensor.nonfinite) for tensor in operands[:LISTED] for maker in _makers(trace, tensor)]
    if not steps:
        seen = next((tensor for tensor in operands if tensor.sighting), None)
        why = f"t{seen.id} {ARRIVALS[seen.sighting.arrival]}" if seen and seen.sighting else "it has no operands"
        raise EagerdbgError(f"no recorded op feeds this one: {why}")
    return _ways(trace, "Go to what made", steps, len(steps) + len(operands[LISTED:]))


def _makers(trace: Trace, tensor: Tensor) -> list[Execution]:
    """A tensor that no op made may be a window on tensors that ops did make."""
    found, waiting, visited = [], [tensor], {tensor.id}
    while waiting and len(visited) < LISTED:
        tensor = waiting.pop()
        if tensor.producer is not None:
            found.append(trace.execution(tensor.producer))
        elif tensor.sighting:
            waiting += [trace.tensor(parent) for parent in tensor.sighting.parents if parent not in visited]
            visited.update(tensor.sighting.parents)
    return found


def consumers(trace: Trace, execution: Execution) -> Ways:
    links = trace.tables["links"]
    steps: list[Step] = []
    total = 0
    for result in execution.outputs[:LISTED]:
        windows = links["id"][links["parent"] == result][:LISTED].tolist()
        for number in (result, *windows):
            rows = trace.consumers(number)
            total += len(rows)
            users = [trace.execution_at(row) for row in rows[: LISTED - len(steps)]]
            steps += [(trace.tensor(number), user, bool(user.flags)) for user in users]
    if not steps:
        raise EagerdbgError("no recorded op uses this one's results")
    return _ways(trace, "Go to what used", steps, total)


def counterparts(trace: Trace, execution: Execution) -> Ways:
    if (forward := trace.forward_of(execution)) is not None:
        found, total = [forward], 1
    else:
        rows = (trace.ops["forward"] == execution.index).nonzero()[0]
        found, total = [trace.execution_at(row) for row in rows[:LISTED]], len(rows)
    if not found:
        backward = execution.site.phase == "backward"
        raise EagerdbgError(
            "its forward op is not in the trace" if backward else "no backward op differentiates this one"
        )
    steps = [(trace.tensor(each.outputs[0] if each.outputs else -1), each, bool(each.flags)) for each in found]
    return _ways(trace, "Go to the backward op that made", steps, total)


def _ways(trace: Trace, title: str, steps: list[Step], total: int) -> Ways:
    steps = list({execution.index: (tensor, execution, bad) for tensor, execution, bad in steps}.values())
    rows = [_label(trace, tensor, execution) for tensor, execution, _ in steps]
    for column in zip(*rows, strict=True):
        width = max(cell.cell_len for cell in column)
        for cell in column:
            cell.pad_right(width - cell.cell_len + bool(width))
    return Ways(
        f"{title}… ({len(steps):,} of {total:,})" if total > LISTED else f"{title}…",
        [execution.index for _, execution, _ in steps],
        [Text().join(row) for row in rows],
        next((position for position, (_, _, bad) in enumerate(steps) if bad), 0),
    )


def _label(trace: Trace, tensor: Tensor, execution: Execution) -> list[Text]:
    frame = execution.site.stack.model_frame or execution.site.stack.user_frame
    return [
        plain(trace.name_of(tensor) or f"t{tensor.id}" * (tensor.id >= 0), "cyan"),
        plain(short_spec(tensor.spec)),
        plain(tensor.health, "bold red" if tensor.nonfinite else "dim"),
        plain(f" #{execution.index}", "dim"),
        plain(short_op(execution.site.op_type), "bold red" if execution.flags else "bold"),
        plain(file_line(frame.file, frame.line), "cyan"),
    ]
