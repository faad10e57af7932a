"""The op whose error ended the run, and where each of its operands was made."""

import re

from eagerdbg.analysis.explain.findings import Cause, Operand
from eagerdbg.analysis.explain.reasons import SINGULAR_MATRIX_FIX
from eagerdbg.analysis.places import Place, place_of
from eagerdbg.families import MOVES
from eagerdbg.trace.model import Execution, Tensor
from eagerdbg.trace.trace import Trace

LISTED_OPERANDS = 8
# Errors that the values in the operands cannot have caused.
STRUCTURAL = {"allocation-error", "device-error", "dtype-error", "shape-error"}

# The first whose pattern is in the message: its kind and its fix.
_ERRORS = [
    (
        r"out of memory|can't allocate|unable to allocate|MemoryError|ResourceExhausted|size calculation overflow",
        "allocation-error",
        "check the sizes, and any broadcast among them; then use a smaller batch, or see `eagerdbg memory`",
    ),
    (r"without overflow", "overflow", "use finfo(dtype).min or .max in place of a fixed large number"),
    (r"singular|positive.definite", "singular-matrix", SINGULAR_MATRIX_FIX),
    (r"\bdevices?\b", "device-error", "move the operands to one device, where they are made"),
    (
        r"out of (range|bounds)|is not in \[|indices should be|class values must",
        "index-error",
        "check the largest index against the size of what it indexes (the vocabulary, the number of classes)",
    ),
    (
        r"dtype|scalar type|\btype\b|implemented for '|is a \w+ tensor",
        "dtype-error",
        "cast the operands to one dtype, where they are made",
    ),
    (
        r"shape|\bsizes?\b|dimension|broadcast|channels|\b\dD\b",
        "shape-error",
        "make the shapes agree at the line that made the odd one",
    ),
    (r"", "op-error", "check the operands against what the message asks for"),
]


def fatal_failure(trace: Trace) -> Cause | None:
    """An error that the program caught is no fault, so it has to be the one with which the run ended."""
    ending = trace.notes.end.error
    for failure in reversed(trace.notes.failures if ending else []):
        message = failure.error.partition(": ")[2] or failure.error
        if message in ending and trace.row_of(failure.index) is not None:
            return _cause(trace, trace.execution(failure.index), failure.error)
    return None


def _cause(trace: Trace, execution: Execution, error: str) -> Cause:
    kind, fix = next((kind, fix) for pattern, kind, fix in _ERRORS if re.search(pattern, error, re.IGNORECASE))
    operands = tuple(_operand(trace, execution, trace.tensor(each)) for each in execution.inputs[:LISTED_OPERANDS])
    return Cause(Place.of(execution), kind, error, fix, operands=operands)


def _operand(trace: Trace, failed: Execution, tensor: Tensor) -> Operand:
    devices = {trace.tensor(each).spec.device for each in failed.inputs[:LISTED_OPERANDS]}
    name = trace.name_of(tensor)
    description = str(tensor.spec) + f" on {tensor.spec.device}" * (len(devices) > 1) + f", {name}" * bool(name)
    written = _as_written(trace, failed, tensor)
    made = place_of(trace, written)
    if name:  # Its last update says nothing about its shape or type: its allocation does.
        made = place_of(
            trace, trace.tensor(int(trace.tensors["id"][(trace.tensors["storage"] == tensor.storage).argmax()]))
        )
    return Operand(tensor.id, description, made)


def _as_written(trace: Trace, failed: Execution, tensor: Tensor) -> Tensor:
    """Before the transposes and reshapes that the framework adds inside the failing call."""
    while (producer := trace.producer(tensor)) and producer.site.name in MOVES and producer.inputs:
        inside_call = producer.site.stack.frames == failed.site.stack.frames or producer.site.name == "identity"
        if not inside_call or producer.inputs[0] >= tensor.id:
            break
        tensor = trace.tensor(producer.inputs[0])
    return tensor
