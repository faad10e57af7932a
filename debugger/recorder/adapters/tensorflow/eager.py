"""The op callback: the path that every eager op takes, once it has run."""

import sys
import threading
from collections.abc import Hashable, Sequence
from types import FrameType
from typing import Any

import tensorflow as tf
from tensorflow.python.framework.ops import EagerTensor

from eagerdbg.log.entries import Stack
from eagerdbg.log.layout import Role
from eagerdbg.recorder.adapters.calls import new_call, site_of
from eagerdbg.recorder.adapters.tensorflow.backend import (
    TensorflowBackend,
    holds_numbers,
    is_tensor,
    is_variable,
)
from eagerdbg.recorder.adapters.tensorflow.ops import Op, describe_op
from eagerdbg.recorder.adapters.tensorflow.tape import Tape
from eagerdbg.recorder.adapters.tensorflow.training import Training
from eagerdbg.recorder.events import Call, Execution
from eagerdbg.recorder.signatures import DESTINATION, OPERAND, exact
from eagerdbg.recorder.tensors import Effect, Tensors
from eagerdbg.recorder.values import Value

_MAX_LISTED = 8  # Integers of a constant that are written out: axes, shapes and the like.
_INTEGERS = {tf.int32.as_datatype_enum, tf.int64.as_datatype_enum}
_PRINTS = {"StringFormat", "Print"}


class EagerOps:
    def __init__(self, tensors: Tensors, backend: TensorflowBackend, training: Training, tape: Tape) -> None:
        self._tensors = tensors
        self._recorder = tensors.recorder
        self._backend = backend
        self._training = training
        self._tape = tape

    def callback(
        self, name: str, inputs: Any, attributes: Any, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> None:
        recorder = self._recorder
        if graph is not None or not recorder.active:
            return
        try:
            op = describe_op(name)
            if op is not None and (recorder.recording or recorder.steps.updated_at is not None):
                frame = sys._getframe(1)
                stack = recorder.stacks.capture(frame)
                recorder.steps.before_op(stack)
                if recorder.recording:
                    self._record(op, inputs, attributes or (), outputs or (), stack, frame)
        except Exception as error:
            recorder.fail(error)

    def _record(
        self, op: Op, inputs: Sequence[Any], attributes: Any, outputs: Sequence[Any], stack: Stack, frame: FrameType
    ) -> None:
        operands, signature = self._split(op, inputs, frame)
        made = list(filter(holds_numbers, outputs))
        written = list(filter(is_variable, inputs)) if op.writes else []
        if not (operands or made or written):
            return
        values = [self._training.operand(each, stack) for each in operands]
        if op.effect is Effect.VIEWS and made and operands and operands[0] is inputs[0]:
            self._backend.share(made[0], operands[0])
        elif op.name == "ReadVariableOp" and made:
            self._backend.borrow(made[0])
        views_a_constant = op.effect is Effect.VIEWS and signature[0] is not OPERAND
        effect = Effect.COMPUTES if views_a_constant else op.effect
        forward = self._tape.forward
        call = self._call(op, signature, attributes, stack, forward, bool(written), values)
        execution = self._tensors.record(call, effect, operands, values, made, written, forward)
        self._tape.remember(attributes, execution)
        if op.name in _PRINTS:
            for value in values:
                self._recorder.mark(value, Role.READ, stack)

    def _split(self, op: Op, inputs: Sequence[Any], frame: FrameType | None) -> tuple[list[Any], list[Hashable]]:
        """The operands, and a stand-in for each input."""
        operands: list[Any] = []
        signature: list[Hashable] = []
        for position, tensor in enumerate(inputs):
            stand_in: Hashable = OPERAND
            if not self._backend.knows(tensor):
                if not is_tensor(tensor):
                    stand_in = f"<{tensor.dtype.name}>" if type(tensor) is EagerTensor else "<object>"
                elif (variable := _variable_behind(op, position, frame)) is not None:
                    tensor = variable
                elif _is_constant(tensor):
                    stand_in = self._as_numbers(tensor)
            if position == 0 and op.name == "AssignVariableOp":
                stand_in = DESTINATION
            if stand_in is OPERAND:
                operands.append(tensor)
            signature.append(stand_in)
        return operands, signature

    def _as_numbers(self, constant: Any) -> Any:
        array = self._backend.to_numpy(constant)
        if array is None or array.dtype.kind == "c":
            return OPERAND
        return tuple(map(exact, array.tolist())) if array.ndim else exact(array.item())

    def _call(
        self,
        op: Op,
        signature: list[Hashable],
        attributes: Any,
        stack: Stack,
        forward: Execution | None,
        writes: bool,
        values: list[Value],
    ) -> Call:
        by_hand = self._training.is_update_by_hand(values, writes, stack)
        origin = site_of(forward)
        key = stack, origin, by_hand, threading.get_ident(), _hashable(attributes), *signature
        if (call := op.calls.get(key)) is not None:
            return call
        phase = "data" if op.effect is Effect.ENTERS else self._training.phase_of(stack, by_hand)
        arguments, derivative = op.arguments(signature, attributes), f"{origin.op_type}Grad" if origin else ""
        call = new_call(self._recorder, op.name, phase, stack, arguments, forward=origin, derivative=derivative)
        return op.calls.add(key, call)

    def failed(self, op: Op, inputs: Sequence[Any], frame: FrameType, error: Exception) -> None:
        if self._recorder.recording:
            stack = self._recorder.stacks.capture(frame)
            operands, signature = self._split(op, inputs, None)
            values = [self._training.operand(each, stack) for each in operands]
            call = self._call(op, signature, (), stack, self._tape.forward, False, values)
            self._recorder.commit_failure(call, self._tape.forward, values, error)


def _variable_behind(op: Op, position: int, frame: FrameType | None) -> Any:
    """The fast path reads a variable that is passed to an op, and shows us only the result."""
    if frame is None or frame.f_code.co_name == "execute_with_callbacks":
        return None
    given = op.inputs_in(frame)[position : position + 1]
    handle = getattr(given[0], "_handle", None) if given and isinstance(given[0], tf.Variable) else None
    return handle if is_tensor(handle) else None


def _is_constant(tensor: Any) -> bool:
    """Python numbers become tensors on their way into an op."""
    if not holds_numbers(tensor):
        return False
    shape = tensor._shape_tuple()
    return not shape or (tensor._datatype_enum() in _INTEGERS and len(shape) == 1 and shape[0] <= _MAX_LISTED)


def _hashable(attributes: Hashable) -> Hashable:
    try:
        hash(attributes)
    except TypeError:
        return repr(attributes)
    return attributes
