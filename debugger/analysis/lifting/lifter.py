"""Builds the graph for some executions of a trace, and remembers which node stands for which tensor."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any

from eagerdbg.analysis.lifting.calls import Call
from eagerdbg.analysis.lifting.graph import FLOATS, FOREIGN, INPUT, SCALAR, Expr, Graph, Unsupported
from eagerdbg.analysis.lifting.translations import translate
from eagerdbg.engine.builder import Builder
from eagerdbg.engine.errors import EngineError
from eagerdbg.engine.graph import VersionedHandle
from eagerdbg.engine.nodes import Node
from eagerdbg.engine.ops import OPS
from eagerdbg.engine.shapes import shape
from eagerdbg.engine.tracker import Tracker
from eagerdbg.families import lane_operands
from eagerdbg.log.layout import CHECKED, NEG_INF, NONFINITE, Arrival
from eagerdbg.trace.model import Execution, Tensor
from eagerdbg.trace.trace import Trace
from eagerdbg.vocabulary import derivative_name

# Arguments come from the trace, so they may be of any type and size.
_MALFORMED = (EngineError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError)
PICKS = {"cast", "diag", "diagonal", "diagonal_copy", "gather", "reshape", "slice", "split", "transpose"}
_DIVIDE_BY_GAPS = {"eigh", "svd"}
_MAX_RESULTS = 256  # Of one execution. The rest become inputs.


def lift(trace: Trace, indexes: Iterable[int], graph: Graph | None = None) -> "Lifting":
    """Tensors that these executions do not make become inputs, and ops that the engine lacks become foreign nodes."""
    lifting = Lifting(trace, graph or Graph())
    for index in sorted(set(indexes)):
        lifting.add(trace.execution(index))
    lifting.recorded_nodes = len(lifting.graph.nodes)
    return lifting


def ancestry(trace: Trace, starts: Iterable[Execution], limit: int, elements: float = math.inf) -> list[int]:
    """The indexes of the executions and of their nearest ancestors, until there are `limit` or they are that large."""
    pending = deque(starts)
    found = {each.index for each in pending}
    while pending:
        user = pending.popleft()
        for number in user.inputs:
            if len(found) >= limit:
                return sorted(found)
            tensor = trace.tensor(number)
            tensor = _gaps_behind(trace, tensor) or tensor
            is_new = tensor.spec.size <= elements and tensor.producer not in found
            # An earlier step's results, such as the weights, are given.
            if is_new and (producer := trace.producer(tensor)) and producer.step == user.step:
                found.add(producer.index)
                pending.append(producer)
                elements -= tensor.spec.size
    return sorted(found)


class Lifting:
    def __init__(self, trace: Trace, graph: Graph) -> None:
        self.trace = trace
        self.graph = graph
        self.node_of: dict[int, int] = {}  # By tensor id.
        self.tensors: defaultdict[int, list[Tensor]] = defaultdict(list)  # By node. Copies share one.
        self.calls: defaultdict[int, list[Call]] = defaultdict(list)  # Those that computed each node.
        self.refusals: dict[int, str] = {}  # Why each foreign node is one.
        self.recorded_nodes = 0  # Any after these were added for a rewrite.

    def add(self, execution: Execution) -> None:
        if not execution.outputs:
            return
        inputs = [self._input(number) for number in execution.inputs]
        recorded = self.trace.arguments(execution) or {f"x{at}": {"operand": at} for at in range(len(inputs))}
        arguments = {name: _resolved(each, inputs) for name, each in recorded.items() if each != {"destination": True}}
        in_lanes = "._foreach_" in execution.site.op_type
        for slot, number in enumerate(execution.outputs[:_MAX_RESULTS]):
            tensor = self.trace.tensor(number)
            positions = lane_operands(execution.site.op_type, len(inputs), len(execution.outputs), slot)
            lane = [inputs[at] for at in positions]
            given = {name: _in_lane(each, slot) for name, each in arguments.items()} if in_lanes else arguments
            call = Call(self.graph, execution, 0 if in_lanes else slot, given, lane, tensor.spec)
            # A parameter that starts as ones is no constant.
            is_given = call.name == "enter" or (not lane and bool(self.trace.name_of(tensor)))
            result = self._outside(tensor) if is_given else self._result(call, tensor)
            self._note(tensor, result)
            if result.node.op not in (INPUT, SCALAR) and all(result.at != each.at for each in lane):
                self._note_call(call, result.at)

    def name_of(self, x: Expr) -> str:
        """The engine's name for the node's op, or the common name of one that the engine lacks."""
        calls = self.calls.get(x.at)
        return calls[0].name if calls and x.node.op == FOREIGN else x.node.op

    def _note_call(self, call: Call, at: int) -> None:
        """A call also stands for the same op on the whole of which its operand is a part."""
        self.calls[at].append(call)
        wholes = self.graph.wholes
        if call.name in PICKS and call.operands:
            wholes.setdefault(at, self.graph.whole(call.operands[0]).at)
        elif at in wholes:
            self.calls[wholes[at]].append(call)
        elif call.name in ("log2", "log10") and self.graph.nodes[at].op == "mul":  # A natural log, times a factor.
            self._note_call(call, self.graph.nodes[at].operands[0])

    def _result(self, call: Call, tensor: Tensor) -> Expr:
        dtypes = [tensor.spec.dtype, *(each.node.dtype for each in call.operands if each.node.op != SCALAR)]
        self.graph.float_dtype = next((dtype for dtype in dtypes if dtype in FLOATS), "float32")
        try:
            result = translate(call)
            if tensor.spec.shape_known and result.shape != tensor.spec.shape:
                raise Unsupported("the engine's op of this name gives another shape")
            fits = result.node.dtype == tensor.spec.dtype or (result.node.op == SCALAR and not tensor.nonfinite)
            return result if fits else result.astype(tensor.spec.dtype)
        except (Unsupported, *_MALFORMED) as error:
            node = Node(FOREIGN, tuple(each.at for each in call.operands), {"tensor": tensor.id}, tensor.spec.dtype)
            result = self.graph.add(node, _dims(tensor))
            is_ours = isinstance(error, Unsupported)
            self.refusals[result.at] = str(error) if is_ours else "the engine refuses its arguments"
            return result

    def _input(self, number: int) -> Expr:
        if number not in self.node_of:
            tensor = self.trace.tensor(number)
            self._note(tensor, self._outside(tensor))
        return self.graph[self.node_of[number]]

    def _outside(self, tensor: Tensor) -> Expr:
        if (gaps := _gaps_behind(self.trace, tensor)) and gaps.id in self.node_of:
            self.graph.float_dtype = tensor.spec.dtype
            return self.graph.apply("where", _diagonal_mask(self.graph, gaps.spec.shape[-1]), 1.0, self._input(gaps.id))
        if self._is_constant(tensor):
            return self.graph.operand(tensor.norm if tensor.spec.dtype in FLOATS else int(tensor.norm))
        return self.graph.add(Node(INPUT, (), {"tensor": tensor.id}, tensor.spec.dtype), _dims(tensor))

    def _is_constant(self, tensor: Tensor) -> bool:
        """A number that the program wrapped in a tensor. A parameter that happens to hold 1 is none."""
        is_number = tensor.spec.shape == () and tensor.spec.dtype in (*FLOATS, "int32", "int64")
        if not (is_number and tensor.flags & CHECKED and abs(tensor.norm) < 2**53) or self.trace.name_of(tensor):
            return False
        producer = self.trace.producer(tensor)
        return producer.site.name == "enter" if producer else _entered(tensor)

    def _note(self, tensor: Tensor, result: Expr) -> None:
        self.node_of[tensor.id] = result.at
        self.tensors[result.at].append(tensor)
        if tensor.flags & NONFINITE == NEG_INF:
            self.graph.nodes[result.at] = result.node._replace(is_mask=True)

    def computation(self, tracker: Tracker, tensor: int) -> tuple[VersionedHandle, list[int]]:
        """An engine computation that gives the tensor, and the ids of the outside tensors that are its parameters."""
        builder = Builder(tracker, f"tensor_{tensor}", fail_fast=True)
        parameters: list[int] = []
        values: dict[int, Any] = {}
        for at in self.graph.reach([self.node_of[tensor]]):
            node, site = self.graph.nodes[at], self.calls[at][0].execution.site if self.calls.get(at) else None
            if node.op == FOREIGN and site:
                raise Unsupported(f"cannot lift {site.op_type}: {self.refusals[at]}")
            if site:
                builder.set_metadata(site.op_type, "", site.stack.user_frame.file, site.stack.user_frame.line)
            if node.op == INPUT:
                values[at] = builder.parameter(len(parameters), shape(self.graph.dims[at], node.dtype))
                parameters.append(node.attrs["tensor"])
            elif node.op in OPS:
                value = builder.op(node.op, *(values[each] for each in node.operands), **node.attrs)
                values[at] = value if value.dtype == node.dtype else value.astype(node.dtype)
            else:
                values[at] = node.scalar
        builder.set_result(builder.op("identity", values[self.node_of[tensor]]))
        return builder.build(), parameters


def _gaps_behind(trace: Trace, tensor: Tensor) -> Tensor | None:
    """The derivatives of `eigh` and `svd` divide by the gaps between values, after `gaps.diagonal().fill_(1)`."""
    parents = [trace.tensor(each) for each in tensor.sighting.parents] if tensor.sighting else []
    fill = trace.producer(parents[-1]) if len(parents) == 2 else None
    if fill is None or fill.site.name != "fill" or derivative_name(fill.site.derivative) not in _DIVIDE_BY_GAPS:
        return None
    dims, is_one = tensor.spec.shape, trace.arguments(fill).get("value") == 1
    is_diagonal = len(dims) > 1 and parents[0].spec.shape == dims == (*parents[1].spec.shape, dims[-2])
    return parents[0] if is_diagonal and is_one and tensor.spec.dtype in FLOATS else None


def _diagonal_mask(graph: Graph, size: int) -> Expr:
    """A graph has no constant arrays. Read row by row, this one is a True and `size` Falses, over and over."""
    period = graph.apply("concat", graph.operand(True).broadcast((1,)), graph.operand(False).broadcast((size,)), axis=0)
    return period.broadcast((size, size + 1)).reshape(-1)[: size * size].reshape(size, size)


def _entered(tensor: Tensor) -> bool:
    return tensor.sighting is not None and tensor.sighting.arrival is Arrival.ENTERED


def _dims(tensor: Tensor) -> tuple[int, ...]:
    return tensor.spec.shape if tensor.spec.shape_known else ()


def _resolved(argument: Any, inputs: list[Expr]) -> Any:
    if isinstance(argument, list):
        return [_resolved(each, inputs) for each in argument]
    position = argument.get("operand") if isinstance(argument, dict) else None
    return inputs[position] if type(position) is int and 0 <= position < len(inputs) else argument


def _in_lane(argument: Any, slot: int) -> Any:
    return argument[slot] if isinstance(argument, list) and slot < len(argument) else argument
