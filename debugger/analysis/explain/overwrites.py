"""The in-place op behind autograd's error that a tensor which it needs has been modified."""

import re
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from eagerdbg.analysis.explain.findings import Cause
from eagerdbg.analysis.explain.scans import row_from
from eagerdbg.analysis.places import Place
from eagerdbg.analysis.wording import line_of, op_at_line, op_phrase
from eagerdbg.families import MOVES
from eagerdbg.log.dtypes import is_inexact
from eagerdbg.log.layout import WRITTEN, Role
from eagerdbg.trace.columns import Column
from eagerdbg.trace.model import Execution, Tensor
from eagerdbg.trace.trace import Trace

MODIFIED = re.compile(
    r"modified by an inplace operation: \[\S+ \[(?P<shape>[\d, ]*)\]\]"
    r".* is at version (?P<now>\d+); expected version (?P<then>\d+)"
)
_RESHAPES_IN_PLACE = re.compile(r"aten\.(squeeze|unsqueeze|t|transpose|as_strided)_\.")
_OPS_EXAMINED = 1 << 14
# What the derivative of an op needs. One that is not listed may need its operands and its results.
_NEEDS_NO_VALUES = MOVES | {"add", "cast", "cumsum", "mean", "neg", "rsub", "sub", "sum"}
_NEEDS_ITS_RESULT = {"exp", "log_softmax", "reciprocal", "relu", "rsqrt", "sigmoid", "softmax", "sqrt", "tanh"}
_NEEDS_ITS_OPERANDS = {"addmm", "batch_norm", "clip", "conv", "div", "layer_norm", "log", "matmul", "mul", "pow"}


class _Overwrite(NamedTuple):
    keeper: Execution  # The forward op that kept the tensor for its backward pass.
    tensor: Tensor
    writers: list[int]  # The indexes of the ops that have written to it since.


def overwriting_op(trace: Trace, message: re.Match[str]) -> Cause | None:
    """The error gives only the tensor's shape, and the number of writes since it was kept."""
    shape = tuple(map(int, re.findall(r"\d+", message["shape"])))
    suspects = _overwrites(trace, shape)
    nearest = next(suspects, None)
    if nearest is None:
        return None
    writes = int(message["now"]) - int(message["then"])
    found = next((each for each in chain([nearest], suspects) if len(each.writers) == writes), nearest)
    return _cause(trace, found)


def _cause(trace: Trace, found: _Overwrite) -> Cause:
    writer, backward = trace.execution(found.writers[0]), trace.catalog.stack(trace.notes.end.stack)
    who = "the optimizer" if writer.site.phase == "optimizer" else op_phrase(writer.site)
    text = (
        f"{who} overwrites {trace.name_of(found.tensor) or found.tensor.spec}, which "
        f"{op_at_line(found.keeper.site)} has kept for its gradient, so the backward pass at {line_of(backward)} fails"
    )
    fix = "write it out of place (x = x + y, inplace=False, a list and stack for x[i] = y), or change a clone()"
    if writer.site.phase == "optimizer":
        fix = (
            "call step() after the last backward pass that needs these weights, or run the forward pass again after "
            "it. Detach what is carried from one step to the next, such as a hidden state"
        )
    return Cause(Place.of(writer), "autograd-error", text, fix)


def _overwrites(trace: Trace, shape: tuple[int, ...]) -> Iterator[_Overwrite]:
    """In the order in which the backward pass would have come to them."""
    storages, writers = _writes(trace)
    end = _row_reached(trace) + 1
    for keeper in map(trace.execution_at, range(end - 1, max(end - _OPS_EXAMINED, 0) - 1, -1)):
        for tensor in _kept_by(trace, keeper):
            if tensor.spec.shape == shape:
                later = writers[(storages == tensor.storage) & (writers > keeper.index)]
                if len(later):
                    yield _Overwrite(keeper, tensor, later.tolist())


def _writes(trace: Trace) -> tuple[Column, Column]:
    """The storage of each, and the index of its op. Autograd also counts a change of shape, as by `unsqueeze_`."""
    reshapers = [site.id for site in trace.notes.sites if _RESHAPES_IN_PLACE.match(site.op_type)]
    reshapes = trace.ops["index"][np.isin(trace.ops["site"], reshapers)]
    written = (trace.tensors["flags"] & WRITTEN != 0) | np.isin(trace.tensors["producer"], reshapes)
    return trace.tensors["storage"][written], trace.tensors["producer"][written]


def _row_reached(trace: Trace) -> int:
    """Of the last forward op that the failed backward pass got to. It works from the latest op to the earliest."""
    marks = trace.tables["marks"]
    start = row_from(trace, int(marks["index"][marks["role"] == Role.LOSS].max(initial=0)))
    last = trace.execution_at(len(trace) - 1)
    reached = trace.ops["forward"][start:]
    reached = reached[reached >= 0]
    return row_from(trace, int(reached[-1])) if len(reached) and last.site.phase == "backward" else len(trace) - 1


def _kept_by(trace: Trace, execution: Execution) -> list[Tensor]:
    name = execution.site.name
    if not execution.site.differentiable:
        return []
    operands = [] if name in _NEEDS_ITS_RESULT else [*map(trace.tensor, execution.inputs)]
    results = [] if name in _NEEDS_ITS_OPERANDS else [*map(trace.tensor, execution.outputs)]
    if name in _NEEDS_NO_VALUES:  # It keeps only its indices or its mask.
        return [each for each in operands if not is_inexact(each.spec.dtype)]
    return [*operands, *results]
