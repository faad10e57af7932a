"""Short descriptions of nodes and tensors."""

from collections.abc import Iterable

from eagerdbg.analysis.diff.flow import Flow
from eagerdbg.analysis.explain.wording import line_of, op_phrase

_LISTED = 5


def op_of(flow: Flow, node: int) -> str:
    return op_phrase(flow.place(node).site)


def line_at(flow: Flow, node: int) -> str:
    return line_of(flow.site(node).stack)


def op_at(flow: Flow, node: int) -> str:
    return f"{op_of(flow, node)} ({line_at(flow, node)})"


def listing(words: Iterable[str]) -> str:
    """The first few distinct ones."""
    distinct = list(dict.fromkeys(words))
    more = f" and {len(distinct) - _LISTED:,} more" if len(distinct) > _LISTED else ""
    return ", ".join(distinct[:_LISTED]) + more


def tensor_phrase(flow: Flow, tensor: int) -> str:
    node = flow.producer[tensor]
    if name := flow.name_of(tensor):
        return name
    if node < 0:
        return "a tensor from before the recording"
    if flow.site(node).name == "enter":
        return f"the data that entered at {line_at(flow, node)}"
    return f"the result of {op_of(flow, node)} ({line_at(flow, node)}, step {flow.step[node]})"


def summary_of(flow: Flow, tensor: int) -> str:
    norm, mean = flow.norm[tensor], flow.profile["mean"][tensor]
    if flow.size[tensor] == 1:
        return f"{norm:.9g}"
    return (
        f"{flow.spec(tensor)}"
        + (f", norm {norm:.6g}" if norm == norm else "")
        + (f", mean {mean:.4g}" if mean == mean else "")
    )
