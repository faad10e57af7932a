"""One op of a dump or a stream, whether it ran eagerly or in a graph."""

from dataclasses import dataclass
from functools import lru_cache

from eagerdbg.log.layout import MAX_OPERANDS
from eagerdbg.protos.debug_event_pb2 import CodeLocation, Execution
from eagerdbg.trace.foreign.summaries import Summary, summarise_outputs

# Names a tensor: its id if it is eager; in a graph, the call's number, the graph, the op, the slot and the repetition.
Key = int | tuple[int, str, str, int, int]
RELAYED = -1  # As a slot, it names what an op hands on from somewhere that left no record.

_VARIABLE_WRITES = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")
_VARIABLE_WRITE_PREFIXES = ("ResourceApply", "ResourceSparseApply", "ResourceScatter", "ResourceStridedSliceAssign")


@dataclass(slots=True)
class Op:
    op_type: str
    time: float
    frames: tuple[str, ...]
    inputs: list[Key]
    outputs: list[Key]
    summaries: list[Summary]
    devices: list[int | str]  # Of the outputs: ids or names.
    graph_id: str = ""
    name: str = ""  # In its graph. An eager op has none.
    relays: bool = False  # It hands on what other ops computed, as a call or a placeholder does.
    visible: bool = True  # The program could read its results.
    follows_loss: bool = False  # Records are missing just before it.
    unsummarised: bool = False  # It has results, and not even a placeholder for any of them.


def eager_op(execution: Execution, time: float, follows_loss: bool = False) -> Op:
    outputs, devices = execution.output_tensor_ids[:MAX_OPERANDS], execution.output_tensor_device_ids[:]
    return Op(
        execution.op_type,
        time,
        _frame_ids(execution.code_location.SerializeToString()),
        list(execution.input_tensor_ids[: MAX_OPERANDS - 1]),
        list(outputs),
        summarise_outputs(execution.tensor_debug_mode, execution.tensor_protos, len(outputs)),
        list(devices) if len(devices) == len(outputs) else [0] * len(outputs),
        execution.graph_id,
        follows_loss=follows_loss,
        unsummarised=bool(outputs) and not execution.tensor_protos,
    )


@lru_cache(maxsize=1 << 14)
def _frame_ids(location: bytes) -> tuple[str, ...]:
    """Stacks repeat, and encoding one is several times quicker than making a string of each of its frames."""
    return tuple(CodeLocation.FromString(location).stack_frame_ids)


def writes_variable(op_type: str) -> bool:
    return op_type in _VARIABLE_WRITES or op_type.startswith(_VARIABLE_WRITE_PREFIXES)
