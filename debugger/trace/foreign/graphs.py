"""Turns the tensors traced inside graphs into ops, each after those that fed it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from eagerdbg.log.layout import MAX_OPERANDS
from eagerdbg.protos.debug_event_pb2 import DebugEvent, GraphOpCreation
from eagerdbg.trace.foreign.ops import Key, Op, writes_variable
from eagerdbg.trace.foreign.summaries import summarise

_RELAYS = {"Placeholder", "PartitionedCall", "StatefulPartitionedCall", "While", "StatelessWhile", "If", "StatelessIf"}

Node = tuple[str, str]  # A graph's id, and an op's name in it.
Instance = tuple[str, str, int]  # A node, and how many times it had run in this call.


class Graphs:
    def __init__(self, events: Iterable[DebugEvent]) -> None:
        self.names: dict[str, str] = {}
        self.devices: dict[int, str] = {}
        self._nodes: dict[Node, GraphOpCreation] = {}
        self._writers: defaultdict[Node, list[str]] = defaultdict(list)  # Of a node's results into variables.
        for event in events:
            if event.HasField("debugged_graph"):
                self.names[event.debugged_graph.graph_id] = event.debugged_graph.graph_name
            elif event.HasField("debugged_device"):
                self.devices[event.debugged_device.device_id] = event.debugged_device.device_name
            elif event.HasField("graph_op_creation"):
                node = event.graph_op_creation
                self._nodes[node.graph_id, node.op_name] = node
                for name in node.input_names[1:] if writes_variable(node.op_type) else ():
                    self._writers[node.graph_id, _split(name)[0]].append(node.op_name)

    def ops(self, call: int, traces: list[DebugEvent]) -> Iterator[Op]:
        """What ran in one call. An op that has no trace is left out, unless it wrote a traced value to a variable."""
        ops: dict[Instance, Op] = {}
        runs: Counter[tuple[str, str, int]] = Counter()
        for event in traces:
            trace = event.graph_execution_trace
            graph, name, slot = trace.tfdbg_context_id, trace.op_name, trace.output_slot
            run = runs[graph, name, slot]
            runs[graph, name, slot] += 1
            for each in (name, *self._writers.get((graph, name), ())):
                if (graph, each, run) not in ops:
                    ops[graph, each, run] = self._op(call, (graph, each, run), event.wall_time)
            op = ops[graph, name, run]
            if len(op.outputs) < MAX_OPERANDS:
                op.outputs = [*op.outputs, (call, graph, name, slot, run)]
                op.summaries.append(summarise(trace.tensor_debug_mode, trace.tensor_proto))
                op.devices = [*op.devices, trace.device_name]
        return _in_flow_order(ops)

    def _op(self, call: int, instance: Instance, time: float) -> Op:
        graph, name, run = instance
        node = self._nodes.get((graph, name), GraphOpCreation(op_type="<unknown>"))
        inputs: list[Key] = [(call, graph, *_split(each), run) for each in node.input_names[: MAX_OPERANDS - 1]]
        relays = node.op_type in _RELAYS or (graph, name) not in self._nodes
        if relays:
            inputs.append((call, graph, name, -1, run))
        frames = tuple(node.code_location.stack_frame_ids)
        return Op(node.op_type, time, frames, inputs, [], [], [], graph, name or "<unnamed>", relays, visible=False)


def _split(tensor_name: str) -> tuple[str, int]:
    name, _, slot = tensor_name.partition(":")
    return name, int(slot) if slot.isdecimal() and len(slot) < 10 else 0


def _in_flow_order(waiting: dict[Instance, Op]) -> Iterator[Op]:
    """Summaries are computed on the side, so an op's may be written before that of its operand."""
    for first in list(waiting):
        path = [(op, iter(op.inputs)) for op in [waiting.pop(first, None)] if op]
        while path:
            key = next(path[-1][1], None)
            if not isinstance(key, tuple):
                yield path.pop()[0]
            elif source := waiting.pop((key[1], key[2], key[4]), None):
                path.append((source, iter(source.inputs)))
