"""The engine's computations that ran in a trace, each with its instructions and the plan of its arena."""

from typing import NamedTuple

import numpy as np

from eagerdbg.engine.graph import Computation, Instruction
from eagerdbg.engine.planner import Lifetime
from eagerdbg.engine.recorded import LIFETIME, LIFETIMES, SNAPSHOT
from eagerdbg.engine.snapshot import decode
from eagerdbg.trace.trace import Trace


class RecordedComputation(NamedTuple):
    graph_id: str
    snapshot: bytes  # For `Tracker.load`.
    entry: Computation
    embedded: dict[int, Computation]  # By the handles in the instructions' `callees`.
    lifetimes: dict[int, Lifetime]  # By the position of the entry's instruction that owns the buffer, if planned.

    @property
    def arena_bytes(self) -> int:
        return max((life.offset + life.size for life in self.lifetimes.values()), default=0)


def computation_names(trace: Trace) -> dict[str, str]:
    """By graph id, in the order in which their first runs ended."""
    return {graph.graph_id: graph.name for graph in trace.notes.graphs if graph.kind == SNAPSHOT}


def has_compiled_regions(trace: Trace) -> bool:
    """Whether ops ran that the trace does not list. A computation of the engine records its own."""
    return any(site.graph_id and not site.graph_id.startswith("engine") for site in trace.notes.sites)


def read_computation(trace: Trace, graph_id: str) -> RecordedComputation | None:
    """None for a graph that is not the engine's. A damaged snapshot raises `SnapshotError`."""
    contents = {graph.kind: graph.content for graph in trace.notes.graphs if graph.graph_id == graph_id}
    if SNAPSHOT not in contents:
        return None
    entry, *embedded = decode(contents[SNAPSHOT])
    plan = contents.get(LIFETIMES, b"")
    rows = np.frombuffer(plan, LIFETIME, len(plan) // LIFETIME.itemsize).tolist()
    lifetimes = {at: Lifetime(*life) for at, *life in rows if 0 <= at < entry.version}
    return RecordedComputation(graph_id, contents[SNAPSHOT], entry, {each.handle: each for each in embedded}, lifetimes)


def instruction_text(position: int, instruction: Instruction) -> str:
    """`%3 = sum(%2, axis=(0,)) float32[4]`."""
    arguments = [f"%{operand}" for operand in instruction.operands]
    arguments += [f"{name}={value}" for name, value in instruction.attrs.items()]
    if instruction.literal is not None and not instruction.literal.ndim:
        arguments.append(str(instruction.literal))
    return f"%{position} = {instruction.op}({', '.join(arguments)}) {instruction.shape}"
