"""The op callback: the path that every eager op takes, once it has run."""

import math
import sys
import threading
from collections.abc import Hashable, Sequence
from types import FrameType
from typing import Any

import tensorflow as tf
from tensorflow.python.framework.ops import EagerTensor

from eagerdbg.log.entries import Stack
from eagerdbg.log.layout import Role
from eagerdbg.recorder.adapters.tensorflow.backend import RESOURCE, TensorflowBackend, is_tensor
from eagerdbg.recorder.adapters.tensorflow.ops import Op, describe_op
from eagerdbg.recorder.adapters.tensorflow.tape import Tape
from eagerdbg.recorder.adapters.tensorflow.training import Training
from eagerdbg.recorder.events import Call, Execution, Value
from eagerdbg.recorder.signatures import DESTINATION, OPERAND
from eagerdbg.recorder.tensors import Effect, Tensors

_MAX_CALLS = 1 << 12  # Remembered for one op.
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
        made = [each for each in outputs if is_tensor(each) and each._datatype_enum() != RESOURCE]
        written = (
            [each for each in inputs if is_tensor(each) and each._datatype_enum() == RESOURCE] if op.writes else ()
        )
        if not (operands or made or written):
            return
        values = [self._training.operand(each, stack) for each in operands]
        if op.effect is Effect.VIEWS and made and operands and operands[0] is inputs[0]:
            self._backend.share(made[0], operands[0])
        elif op.name == "ReadVariableOp" and made:
            self._backend.borrow(made[0])
        effect = op.effect if op.effect is not Effect.VIEWS or signature[0] is OPERAND else Effect.COMPUTES
        forward = self._tape.forward
        call = self._call(op, signature, attributes, stack, forward, bool(written), values)
        execution = self._tensors.record(call, effect, operands, values, made, written, forward)
        self._tape.remember(attributes, execution)
        for value in values if op.name in _PRINTS else ():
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
        return tuple(array.tolist()) if array.ndim else array.item()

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
        key = stack, forward and forward[3].site, by_hand, threading.get_ident(), _hashable(attributes), *signature
        if (call := op.calls.get(key)) is None:
            phase = "data" if op.effect is Effect.ENTERS else self._training.phase_of(stack, by_hand)
            origin = forward and forward[3].site
            forward_stack, derivative = (
                (origin.forward_stack or origin.stack, f"{origin.op_type}Grad") if origin else (None, "")
            )
            site = self._recorder.site(
                op.name, phase, stack, forward_stack, derivative, "", threading.current_thread().name
            )
            if len(op.calls) >= _MAX_CALLS:
                op.calls.clear()
            call = op.calls[key] = self._recorder.call(site, op.arguments(signature, attributes))
        return call

    def failed(self, error: Exception) -> None:
        """Called as TensorFlow makes an exception of a bad status. The op's own frame says which op that was."""
        frame: Any = sys._getframe()
        while frame and frame.f_code.co_name not in ("quick_execute", "raise_from_not_ok_status"):
            frame = frame.f_back
        if frame is None or not self._recorder.recording:
            return
        if frame.f_code.co_name == "quick_execute":
            op, inputs = describe_op(frame.f_locals["op_name"]), frame.f_locals["inputs"]
        else:
            frame = frame.f_back
            op = next(
                filter(
                    None, (describe_op(each) for each in frame.f_code.co_consts if type(each) is str and len(each) < 80)
                ),
                None,
            )
            inputs = (
                [each.handle if isinstance(each, tf.Variable) else each for each in _given(op, frame)] if op else []
            )
        if op is not None:
            stack = self._recorder.stacks.capture(frame)
            operands, signature = self._split(op, inputs, None)
            values = [self._training.operand(each, stack) for each in operands]
            call = self._call(op, signature, (), stack, self._tape.forward, False, values)
            self._recorder.commit_failure(call, self._tape.forward, values, error)


def _given(op: Op, frame: FrameType) -> list[Any]:
    """The inputs as they were passed to the op's generated function, whose first parameters they are."""
    variables, given = frame.f_locals, list[Any]()
    for name, parameter in zip(frame.f_code.co_varnames, op.definition.input_arg, strict=False):
        argument = variables.get(name)
        is_list = (parameter.number_attr or parameter.type_list_attr) and isinstance(argument, (list, tuple))
        given += argument if is_list else [argument]  # type: ignore[arg-type]
    return given


def _variable_behind(op: Op, position: int, frame: FrameType | None) -> Any:
    """The fast path reads a variable that is passed to an op, and shows us only the result."""
    if frame is None or frame.f_code.co_name == "execute_with_callbacks":
        return None
    given = _given(op, frame)[position : position + 1]
    handle = getattr(given[0], "_handle", None) if given and isinstance(given[0], tf.Variable) else None
    return handle if is_tensor(handle) else None


def _is_constant(tensor: Any) -> bool:
    """Python numbers become tensors on their way into an op."""
    kind, shape = tensor._datatype_enum(), tensor._shape_tuple()
    return kind != RESOURCE and (
        not shape or (kind in _INTEGERS and len(shape) == 1 and math.prod(shape) <= _MAX_LISTED)
    )


def _hashable(attributes: Any) -> Hashable:
    try:
        hash(attributes)
    except TypeError:
        return repr(attributes)
    return attributes  # type: ignore[no-any-return]
