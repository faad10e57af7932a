"""Turns the tensors traced inside graphs into ops, each after those that fed it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from eagerdbg.log.layout import MAX_OPERANDS
from eagerdbg.protos.debug_event_pb2 import DebugEvent, GraphOpCreation
from eagerdbg.text import small_number
from eagerdbg.trace.foreign.ops import RELAYED, Key, Op, writes_variable
from eagerdbg.trace.foreign.summaries import summarise

_RELAYS = {"Placeholder", "PartitionedCall", "StatefulPartitionedCall", "While", "StatelessWhile", "If", "StatelessIf"}

Instance = tuple[str, str, int]  # A graph's id, an op's name in it, and how many times that had run in this call.


class _Node(NamedTuple):
    op_type: str
    frames: tuple[str, ...]
    inputs: list[tuple[str, int]]  # Each is an op's name and a slot among its results.
    relays: bool

    @classmethod
    def of(cls, message: GraphOpCreation) -> "_Node":
        inputs = [_split(name) for name in message.input_names[: MAX_OPERANDS - 1]]
        return cls(message.op_type, tuple(message.code_location.stack_frame_ids), inputs, message.op_type in _RELAYS)


_UNKNOWN_NODE = _Node("<unknown>", (), [], relays=True)


class Graphs:
    def __init__(self, events: Iterable[DebugEvent]) -> None:
        self.names: dict[str, str] = {}
        self.devices: dict[int, str] = {}
        self.stacks: set[tuple[str, ...]] = set()  # At which ops were created.
        self._nodes: dict[tuple[str, str], _Node] = {}  # By graph and name.
        self._writers: defaultdict[tuple[str, str], list[str]] = defaultdict(list)  # Of its results into variables.
        for event in events:
            if event.HasField("debugged_graph"):
                self.names[event.debugged_graph.graph_id] = event.debugged_graph.graph_name
            elif event.HasField("debugged_device"):
                self.devices[event.debugged_device.device_id] = event.debugged_device.device_name
            elif event.HasField("graph_op_creation"):
                self._add_node(event.graph_op_creation)

    def _add_node(self, message: GraphOpCreation) -> None:
        node = self._nodes[message.graph_id, message.op_name] = _Node.of(message)
        self.stacks.add(node.frames)
        if writes_variable(node.op_type):
            for name, _ in node.inputs[1:]:
                self._writers[message.graph_id, name].append(message.op_name)

    def ops(self, call: int, traces: list[DebugEvent]) -> Iterator[Op]:
        """What ran in one call. An op that has no trace is left out, unless it wrote a traced value to a variable."""
        ops: dict[Instance, Op] = {}
        runs: defaultdict[tuple[str, str, int], int] = defaultdict(int)
        for event in traces:
            trace = event.graph_execution_trace
            graph, name, slot = result = trace.tfdbg_context_id, trace.op_name, trace.output_slot
            run = runs[result]
            runs[result] += 1
            for each in (name, *self._writers.get((graph, name), ())):
                if (graph, each, run) not in ops:
                    ops[graph, each, run] = self._op(call, graph, each, run, event.wall_time)
            op = ops[graph, name, run]
            if len(op.outputs) < MAX_OPERANDS:
                op.outputs.append((call, graph, name, slot, run))
                op.summaries.append(summarise(trace.tensor_debug_mode, trace.tensor_proto))
                op.devices.append(trace.device_name)
        return _in_flow_order(ops)

    def _op(self, call: int, graph: str, name: str, run: int, time: float) -> Op:
        op_type, frames, operands, relays = self._nodes.get((graph, name), _UNKNOWN_NODE)
        inputs: list[Key] = [(call, graph, source, slot, run) for source, slot in operands]
        if relays:
            inputs.append((call, graph, name, RELAYED, run))
        return Op(op_type, time, frames, inputs, [], [], [], graph, name or "<unnamed>", relays)


def _split(tensor_name: str) -> tuple[str, int]:
    name, _, slot = tensor_name.partition(":")
    return name, small_number(slot) or 0


def _in_flow_order(waiting: dict[Instance, Op]) -> Iterator[Op]:
    """Summaries are computed on the side, so an op's may be written before that of its operand."""
    for first in list(waiting):
        op = waiting.pop(first, None)
        path = [] if op is None else [(op, iter(op.inputs))]
        while path:
            op, unvisited = path[-1]
            match next(unvisited, None):
                case (_, graph, name, _, run):
                    if source := waiting.pop((graph, name, run), None):
                        path.append((source, iter(source.inputs)))
                case _:
                    path.pop()
                    yield op
