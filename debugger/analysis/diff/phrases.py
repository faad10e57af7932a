"""Short descriptions of nodes and tensors."""

import math

import numpy as np

from eagerdbg.analysis.diff.flow import Flow
from eagerdbg.analysis.wording import line_of, op_at_line, op_phrase
from eagerdbg.log.layout import Owner
from eagerdbg.trace.columns import Column
from eagerdbg.trace.model import Site


def op_of(flow: Flow, node: int) -> str:
    return op_phrase(flow.place(node).site)


def line_at(flow: Flow, node: int) -> str:
    return line_of(flow.site(node).stack)


def op_at(flow: Flow, node: int) -> str:
    return op_at_line(flow.place(node).site)


def op_in_step(flow: Flow, node: int) -> str:
    return f"{op_at(flow, node)} in step {flow.step[node]}"


def tensor_phrase(flow: Flow, tensor: int) -> str:
    node = flow.producer[tensor]
    if name := flow.name_of(tensor):
        return name
    if node < 0:
        return "a tensor from before the recording"
    if flow.site(node).name == "enter":
        return f"the data that entered at {line_at(flow, node)}"
    return f"the result of {op_in_step(flow, node)}"


def summary_of(flow: Flow, tensor: int) -> str:
    if flow.size[tensor] == 1:
        return f"{flow.norm[tensor]:.9g}"
    statistics = {"norm": flow.norm[tensor], "mean": flow.profile(np.array([tensor]))["mean"][0]}
    known = ", ".join(f"{name} {value:.6g}" for name, value in statistics.items() if not math.isnan(value))
    return f"{flow.spec(tensor)} ({known})" if known else str(flow.spec(tensor))


def optimizer_code(site: Site) -> str:
    """The optimizer's own line, which names the hyper-parameter, where the user's only says `step()`."""
    frames = site.own_stack.frames
    hidden = site.phase == "optimizer" and frames and frames[-1].owner is not Owner.USER
    return f" (`{frames[-1].code}`)" if hidden and frames[-1].code.endswith(")") else ""


def step_range(steps: Column) -> str:
    first, last = int(steps.min()), int(steps.max())
    return f"step {first}" if first == last else f"steps {first} to {last}"


def other_ops(told: dict[Flow, str]) -> str:
    """The reason for a parting at ops that each of these runs has to itself."""
    runs = " where ".join(f"{flow.label} runs {ops}" for flow, ops in told.items())
    idle = {"A", "B"} - {flow.label for flow in told}
    return f"another op: {runs}" + "".join(f", and {label} does not" for label in idle)
