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

from eagerdbg.log.entries import Stack
from eagerdbg.log.layout import Role
from eagerdbg.protos.notes_pb2 import Graph, Notes
from eagerdbg.recorder.adapters.tensorflow.backend import RESOURCE, TensorflowBackend, is_tensor
from eagerdbg.recorder.adapters.tensorflow.hooks import Afterwards
from eagerdbg.recorder.adapters.tensorflow.training import Training, is_trainable
from eagerdbg.recorder.events import Call, Execution, Value
from eagerdbg.recorder.tensors import Effect, Tensors

OP_TYPE = "tf.function"


@dataclass
class _Function:
    name: str  # Of the Python function.
    graph_id: str
    operands: list[int]  # Positions among its inputs.
    writes: list[int]
    trains: bool
    loss: int | None = None  # Its position among the outputs.
    batches: Sequence[int] = ()
    differentiates: str = ""  # The name of a function.
    calls: dict[Any, Call] = field(default_factory=dict)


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
        if not recorder.recording:
            return partial(self._watch, [inputs[at] for at in function.writes]) if recorder.options.watch else None
        operands = [inputs[at] for at in function.operands]
        values = [self._training.operand(each, stack) for each in operands]
        forward = self._latest.get(function.differentiates)
        key = stack, forward and forward[3].site, threading.get_ident()
        call = function.calls.get(key) or function.calls.setdefault(key, self._new_call(function, stack, forward))
        self._running = call, values
        for at in function.batches:
            recorder.mark(self._tensors.operand(inputs[at], stack), Role.INPUT, stack)

        def after(outputs: Any) -> None:
            made = [each for each in outputs or () if is_tensor(each) and each._datatype_enum() != RESOURCE]
            written = [inputs[at] for at in function.writes]
            with self._backend.having_read(written):
                execution = self._tensors.record(call, Effect.COMPUTES, operands, values, made, written, forward)
            self._running, self._latest[function.name] = None, execution
            if function.loss is not None:
                recorder.mark(self._tensors.operand(outputs[function.loss], stack), Role.LOSS, stack)

        return after

    def _new_call(self, function: _Function, stack: Stack, forward: Execution | None) -> Call:
        forward_stack, derivative = (forward[3].site.stack, f"{OP_TYPE}Grad") if forward else (None, "")
        phase, thread = self._training.phase_of(stack, False), threading.current_thread().name
        site = self._recorder.site(OP_TYPE, phase, stack, forward_stack, derivative, function.graph_id, thread)
        return self._recorder.call(site, {"function": function.name})

    def _watch(self, written: list[Any], outputs: Any) -> None:
        parameters = list(filter(is_trainable, written))
        self._training.watch(others=parameters)
        for parameter in parameters if self._recorder.recording else ():
            self._training.operand(parameter, self._recorder.stacks.capture(sys._getframe()))

    def failed(self, error: Exception) -> bool:
        """Whether it was a function that raised."""
        frame: Any = sys._getframe()
        while frame and frame.f_code.co_name != "quick_execute":
            frame = frame.f_back
        is_function = frame is not None and frame.f_back.f_back.f_code.co_name == "call_function"
        if is_function and self._running and self._recorder.recording:
            self._recorder.commit_failure(self._running[0], None, self._running[1], error)
        return is_function

    def _describe(self, atomic: Any, inputs: tuple[Any, ...]) -> _Function:
        name = re.sub(r"^__(inference|forward)_|_\d+$", "", atomic.name.decode())
        label = re.sub(r"^__(backward_.+)_\d+$", r"\1", name)
        self._traces[label] += 1
        graph_id = label if self._traces[label] == 1 else f"{label}#{self._traces[label]}"
        self._recorder.note(Notes(graphs=[Graph(graph_id=graph_id, name=label, kind=OP_TYPE)]))
        operands = [at for at, each in enumerate(inputs) if is_tensor(each)]
        only_read = get_read_only_resource_input_indices_graph(atomic.graph)
        writes = [at for at in operands if inputs[at]._datatype_enum() == RESOURCE and at not in only_read]
        trains = name != "initialize_variables" and any(is_trainable(inputs[at]) for at in writes)
        function = _Function(name, graph_id, operands, writes, trains)
        if trains:
            function.loss = _loss_position(atomic.graph)
            function.batches = [at for at in operands if inputs[at]._rank()]
        if differentiated := re.fullmatch(r"__backward_(.+?)_\d+", name):
            function.differentiates = differentiated[1]
        return function


def _loss_position(graph: Any) -> int | None:
    """A training function's only result, or the one that it calls `loss`, if that is a number."""
    results = graph.structured_outputs
    loss = results.get("loss") if isinstance(results, dict) else results
    flat = [each for each in tf.nest.flatten(results, expand_composites=True) if each is not None]
    is_number = isinstance(loss, tf.Tensor) and loss.dtype.is_floating and loss.shape.rank == 0
    return next(at for at, each in enumerate(flat) if each is loss) if is_number else None
