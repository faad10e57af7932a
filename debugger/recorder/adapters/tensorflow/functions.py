"""Records each call of a `tf.function` as one execution."""

import re
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import tensorflow as tf
from tensorflow.python.framework.auto_control_deps_utils import get_read_only_resource_input_indices_graph

from eagerdbg.log.entries import Site, Stack
from eagerdbg.log.layout import Role
from eagerdbg.protos.notes_pb2 import Graph, Notes
from eagerdbg.recorder.adapters.calls import KnownCalls, new_call, site_of
from eagerdbg.recorder.adapters.tensorflow.backend import (
    TensorflowBackend,
    holds_numbers,
    is_tensor,
    is_variable,
)
from eagerdbg.recorder.adapters.tensorflow.hooks import Afterwards
from eagerdbg.recorder.adapters.tensorflow.training import Training, is_trainable
from eagerdbg.recorder.events import Call, Execution
from eagerdbg.recorder.options import Options
from eagerdbg.recorder.tensors import Effect, Tensors
from eagerdbg.recorder.values import Value
from eagerdbg.text import warn
from eagerdbg.vocabulary import common_name

OP_TYPE = "tf.function"


@dataclass
class _Function:
    name: str  # Of the Python function.
    graph_id: str
    operands: list[int]  # Positions among its inputs.
    writes: list[int]
    trains: bool
    loss: int | None = None  # Its position among the outputs.
    batches: Sequence[int] = ()  # Positions among its inputs.
    differentiates: str = ""  # The name of a function.
    calls: KnownCalls = field(default_factory=KnownCalls)


class Functions:
    def __init__(self, tensors: Tensors, backend: TensorflowBackend, training: Training) -> None:
        self._backend = backend
        self._tensors = tensors
        self._recorder = tensors.recorder
        self._training = training
        self._known: weakref.WeakKeyDictionary[Any, _Function] = weakref.WeakKeyDictionary()
        self._traces: Counter[str] = Counter()
        self._latest: dict[str, Execution] = {}  # By the function's name.
        self._running: tuple[Call, list[Value]] | None = None

    def before(self, atomic: Any, *inputs: Any) -> Afterwards | None:
        recorder, stack = self._recorder, self._recorder.stacks.capture(sys._getframe())
        function = self._known.get(atomic) or self._known.setdefault(atomic, self._describe(atomic, inputs))
        recorder.steps.before_op(stack)
        if function.trains:
            recorder.steps.before_update(function.name)
            recorder.steps.after_update(stack, function.name)
        if recorder.recording:
            return self._begin(function, inputs, stack)
        return partial(self._watch, function, inputs, stack) if recorder.options.watch else None

    def _begin(self, function: _Function, inputs: Sequence[Any], stack: Stack) -> Afterwards:
        operands = [inputs[at] for at in function.operands]
        values = [self._training.operand(each, stack) for each in operands]
        forward = self._latest.get(function.differentiates)
        call = self._call(function, stack, site_of(forward))
        self._running = call, values
        for at in function.batches:
            self._training.mark(inputs[at], Role.INPUT, stack)

        def finish(outputs: Any) -> None:
            made = list(filter(holds_numbers, outputs or ()))
            written = [inputs[at] for at in function.writes]
            with self._backend.having_read(written):
                execution = self._tensors.record(call, Effect.COMPUTES, operands, values, made, written, forward)
            self._running, self._latest[function.name] = None, execution
            self._mark_loss(function, outputs, stack)

        return finish

    def _call(self, function: _Function, stack: Stack, forward: Site | None) -> Call:
        key = stack, forward, threading.get_ident()
        if (call := function.calls.get(key)) is not None:
            return call
        call = new_call(
            self._recorder,
            OP_TYPE,
            self._training.phase_of(stack, by_hand=False),
            stack,
            {"function": function.name},
            forward=forward,
            derivative=f"{OP_TYPE}Grad" if forward else "",
            graph_id=function.graph_id,
        )
        return function.calls.add(key, call)

    def _watch(self, function: _Function, inputs: Sequence[Any], stack: Stack, outputs: Any) -> None:
        self._mark_loss(function, outputs, stack)
        parameters = [inputs[at] for at in function.writes if is_trainable(inputs[at])]
        self._training.watch_parameters(parameters)
        if self._recorder.recording:  # Something was not finite.
            for parameter in parameters:
                self._training.operand(parameter, stack)

    def _mark_loss(self, function: _Function, outputs: Any, stack: Stack) -> None:
        if function.loss is not None:
            self._training.mark(outputs[function.loss], Role.LOSS, stack)

    def failed(self, error: Exception) -> None:
        if self._running and self._recorder.recording:
            call, values = self._running
            self._recorder.commit_failure(call, None, values, error)

    def _describe(self, atomic: Any, inputs: tuple[Any, ...]) -> _Function:
        if not self._traces and _breaks_on_inner_ops(self._recorder.options):
            warn("--break-on finds no op or module inside a tf.function: add --eager")
        name = re.sub(r"^__(inference|forward)_|_\d+$", "", atomic.name.decode())
        label = re.sub(r"^__(backward_.+)_\d+$", r"\1", name)
        self._traces[label] += 1
        graph_id = label if self._traces[label] == 1 else f"{label}#{self._traces[label]}"
        self._recorder.note(Notes(graphs=[Graph(graph_id=graph_id, name=label, kind=OP_TYPE)]))
        operands = [at for at, each in enumerate(inputs) if is_tensor(each)]
        only_read = get_read_only_resource_input_indices_graph(atomic.graph)
        writes = [at for at in operands if is_variable(inputs[at]) and at not in only_read]
        trains = name != "initialize_variables" and any(is_trainable(inputs[at]) for at in writes)
        function = _Function(name, graph_id, operands, writes, trains)
        if trains:
            function.loss = _loss_position(atomic.graph)
            function.batches = [at for at in operands if inputs[at]._rank()]
        if differentiated := re.fullmatch(r"__backward_(.+?)_\d+", name):
            function.differentiates = differentiated[1]
        return function


def _breaks_on_inner_ops(options: Options) -> bool:
    ops = {common_name(each.op) for each in options.break_on if each.op} - {common_name(OP_TYPE)}
    return not options.eager and (bool(ops) or any(each.module for each in options.break_on))


def _loss_position(graph: Any) -> int | None:
    """A training function's only result, or the one that it calls `loss`, if that is a number."""
    results = graph.structured_outputs
    loss = results.get("loss") if isinstance(results, dict) else results
    flat = [each for each in tf.nest.flatten(results, expand_composites=True) if each is not None]
    is_number = isinstance(loss, tf.Tensor) and loss.dtype.is_floating and loss.shape.rank == 0
    return next(at for at, each in enumerate(flat) if each is loss) if is_number else None
