"""The op or the call whose error ended the run, and where each of its operands was made."""

import re
from pathlib import PurePath

import numpy as np

from eagerdbg.analysis.explain import distributions
from eagerdbg.analysis.explain.findings import Cause, Operand
from eagerdbg.analysis.explain.overwrites import MODIFIED, overwriting_op
from eagerdbg.analysis.explain.reasons import SINGULAR_MATRIX_FIX
from eagerdbg.analysis.explain.sources import original_of
from eagerdbg.analysis.places import Place, place_of
from eagerdbg.families import MOVES
from eagerdbg.log.layout import Owner
from eagerdbg.trace.model import Execution, Frame, Site, Tensor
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
    (
        r"should be between 0 and 1",
        "outside-domain",
        "give raw scores to binary_cross_entropy_with_logits in its place, and scale the targets to [0, 1]",
    ),
    (
        r"multinomial distribution|probability tensor",
        "outside-domain",
        "give every row a positive weight and no negative one: add an epsilon, or skip the rows that are all 0",
    ),
    (
        r"backward through the graph a second time",
        "autograd-error",
        "detach what is carried from one step to the next (a hidden state, a running loss), or compute it anew",
    ),
    (
        r"does not require grad",
        "autograd-error",
        "compute the loss outside no_grad, from parameters that require grad, with no detach, item or argmax between",
    ),
    (r"Tensor that requires grad", "autograd-error", "call detach() on the tensor first"),
    (r"leaf Variable that requires grad", "autograd-error", "change a parameter only under `with torch.no_grad():`"),
    (r"more than 1 value per channel", "shape-error", "drop the last batch of one (drop_last=True), or call eval()"),
    (r"has negative entr", "outside-domain", "make it positive first, such as softplus(x) + 1e-6"),
    (r"Target size .* input size", "shape-error", "give both one shape, with squeeze(-1) or unsqueeze(-1)"),
    (r"singular|positive.definite", "singular-matrix", SINGULAR_MATRIX_FIX),
    (r"\bdevices?\b", "device-error", "move the operands to one device, where they are made"),
    (
        r"out of (range|bounds)|is not in \[|indices should be|class values must",
        "index-error",
        "check the largest index against the size of what it indexes (the vocabulary, the classes, the positions)",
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
_STOPS = ("SystemExit", "KeyboardInterrupt", "SIGTERM", "StoppedAtFault", "BdbQuit", "BrokenPipeError")
_REFUSALS = ("RuntimeError", "ValueError", "AssertionError", "TypeError", "IndexError")
_FRAMEWORKS = {"torch", "numpy", "tensorflow", "keras"}
_FROM_ANOTHER_PROCESS = re.compile(r"DataLoader worker|gloo|NCCL|Connection (closed|reset)")
_NAMES_A_NAN = re.compile(r"\b(nans?|infs?|infinit(e|y|ies)|non-?finite|not finite)\b", re.IGNORECASE)
# What Python raises where an array would hold a NaN or an infinity.
_BAD_ARITHMETIC = re.compile(r"^(FloatingPoint|Overflow|ZeroDivision)Error|math domain error")


def died_of_a_nan(trace: Trace) -> bool:
    """Whether the error that ended the run speaks of a NaN or an infinity."""
    return _NAMES_A_NAN.search(trace.notes.end.error) is not None


def died_of_arithmetic(trace: Trace) -> bool:
    return _BAD_ARITHMETIC.search(trace.notes.end.error) is not None


def fatal_failure(trace: Trace) -> Cause | None:
    """An error that the program caught is no fault, so it has to be the one with which the run ended."""
    ending = trace.notes.end.error
    for failure in reversed(trace.notes.failures if ending else []):
        message = failure.error.partition(": ")[2] or failure.error
        row = trace.row_of(failure.index)
        is_reworded = "TorchScript interpreter" in ending and row == len(trace) - 1
        if row is not None and (message in ending or is_reworded):
            return _cause(trace, trace.execution(failure.index), failure.error)
    return None


def refused_call(trace: Trace) -> Cause | None:
    """An error that a framework raised outside any op, as its own checks of arguments and autograd do."""
    error, stack = trace.notes.end.error, trace.catalog.stack(trace.notes.end.stack)
    if rejected := _rejected_argument(trace):
        return rejected
    if not len(trace) or not stack.frames or not error.startswith(_REFUSALS):
        return None
    if modified := MODIFIED.search(error):
        return overwriting_op(trace, modified)
    if died_of_a_nan(trace) or _FROM_ANOTHER_PROCESS.search(error):
        return None
    raiser, (kind, fix) = stack.frames[-1], _kind_and_fix(error)
    if not _is_from_a_framework(raiser, error, is_familiar=kind != "op-error"):
        return None
    phase = "backward" if raiser.function == "_engine_run_backward" else "forward"
    place = Place(int(trace.ops["index"][-1]), _last_step(trace), Site("", phase, stack, stack))
    return Cause(place, kind, error, fix)


def _is_from_a_framework(raiser: Frame, error: str, is_familiar: bool) -> bool:
    if raiser.owner is Owner.FRAMEWORK and not _FRAMEWORKS.isdisjoint(PurePath(raiser.file).parts):
        return True
    # A function written in C has no frame, so its error seems to come from the line that calls it.
    return is_familiar and error.startswith("RuntimeError") and not raiser.code.lstrip().startswith("raise")


def _last_step(trace: Trace) -> int:
    """Whether it was recorded or left out."""
    return max([int(trace.tables["steps"]["step"].max(initial=0)), *(gap.end_step - 1 for gap in trace.notes.gaps)])


def _rejected_argument(trace: Trace) -> Cause | None:
    """A distribution has refused a parameter or a value that is finite."""
    error = trace.notes.end.error.removesuffix(":")
    found = distributions.failed_check(trace) if distributions.REJECTION.search(error) else None
    if found is None:
        return None
    check, checked = found
    fix, operand = distributions.rejection_fix(trace, error, checked), _operand(trace, check, checked)
    return Cause(Place.of(check), "invalid-argument", error, fix, operands=(operand,))


def died_of_an_error(trace: Trace) -> bool:
    """As against being stopped, or choosing to stop."""
    return bool(trace.notes.end.error) and not trace.notes.end.error.startswith(_STOPS)


def _kind_and_fix(error: str) -> tuple[str, str]:
    return next((kind, fix) for pattern, kind, fix in _ERRORS if re.search(pattern, error, re.IGNORECASE))


def _cause(trace: Trace, execution: Execution, error: str) -> Cause:
    kind, fix = _kind_and_fix(error)
    operands = tuple(_operand(trace, execution, trace.tensor(each)) for each in execution.inputs[:LISTED_OPERANDS])
    return Cause(Place.of(execution), kind, error, fix, operands=operands)


def _operand(trace: Trace, failed: Execution, tensor: Tensor) -> Operand:
    def is_added_by_the_framework(site: Site) -> bool:
        """As the transposes and reshapes inside the failing call are."""
        return site.name == "identity" or (
            site.name in MOVES and site.stack.telling_frame == failed.site.stack.telling_frame
        )

    devices = {trace.tensor(each).spec.device for each in failed.inputs[:LISTED_OPERANDS]}
    description = f"{tensor.spec} on {tensor.spec.device}" if len(devices) > 1 else str(tensor.spec)
    if name := trace.name_of(tensor):  # Its last update says nothing about its shape or type: its allocation does.
        allocation = int(trace.tensors["id"][np.argmax(trace.tensors["storage"] == tensor.storage)])
        return Operand(tensor.id, f"{description}, {name}", place_of(trace, trace.tensor(allocation)))
    return Operand(tensor.id, description, place_of(trace, original_of(trace, tensor, is_added_by_the_framework)))
