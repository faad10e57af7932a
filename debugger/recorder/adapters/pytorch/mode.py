"""The dispatch mode: the path that every op takes."""

import sys
import threading
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from eagerdbg.log.entries import Stack
from eagerdbg.recorder.adapters.pytorch import places
from eagerdbg.recorder.adapters.pytorch.autograd import ForwardOps
from eagerdbg.recorder.adapters.pytorch.guards import never_compiled
from eagerdbg.recorder.adapters.pytorch.ops import (
    Op,
    describe_op,
    name_arguments,
    split_arguments,
    tensors_in,
    without_destinations,
)
from eagerdbg.recorder.adapters.pytorch.training import Observer, Training
from eagerdbg.recorder.events import Call, Execution
from eagerdbg.recorder.tensors import Effect, Tensors

_MAX_CALLS = 1 << 12  # Remembered for one op. An argument such as Adam's step size is new at every step.
_NO_KEYWORDS: dict[str, Any] = {}
_Tensor = torch.Tensor
_AccumulateGrad = torch._C._functions.AccumulateGrad
_current_node = torch._C._current_autograd_node
_sequence_number = torch._C._autograd._get_sequence_nr
_grad_enabled = torch.is_grad_enabled
_getframe = sys._getframe


class RecordingMode(TorchDispatchMode):  # type: ignore[misc]
    """One for each thread. Autograd's own threads inherit that of the thread that started the backward pass."""

    supports_higher_order_operators = True

    def __init__(self, tensors: Tensors, training: Training) -> None:
        super().__init__()
        self.tensors = tensors
        self.recorder = tensors.recorder
        self.training = training
        self.forward_ops = ForwardOps()
        self.ops: dict[int, Op] = {}
        self.places: dict[Stack, places.Place] = {}
        self.thread = threading.current_thread().name

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The stock wrapper is slow and imports Dynamo. `never_compiled` does its job.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Or `torch.compile` would silently run eagerly.

    @never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or _NO_KEYWORDS
        recorder, tensors, training = self.recorder, self.tensors, self.training
        if types and any(kind.__torch_dispatch__ is not _Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # The subclass goes first, and its ops on ordinary tensors come here.
        if not recorder.active:
            return func(*args, **kwargs)
        try:
            op = self.ops.get(id(func)) or self.ops.setdefault(id(func), describe_op(func))
        except Exception as error:
            recorder.fail(error)
            return func(*args, **kwargs)
        if op.ignored:
            return op.run(*args, **kwargs)
        try:
            stack = recorder.stacks.capture(_getframe().f_back)
            if recorder.steps.updated_at is not None:
                recorder.steps.before_op(stack)

            operands: list[Any] = []
            key: list[Any] = []
            if op.destinations:
                split_arguments(without_destinations(op, args, kwargs), operands, key)
            else:
                split_arguments([*args, *kwargs.values()] if kwargs else args, operands, key)
            values = []
            for tensor in operands:
                values.append(tensors.operand(tensor, stack, op.reads))

            node, forward, arguments = _current_node(), None, len(key)
            if node is not None:
                forward = self.forward_ops.find(node)
                key += (stack, forward and forward[3].site, type(node), _grad_enabled(), *kwargs)
            else:
                updating = training.in_optimizer or (
                    training.updates_by_hand and training.is_update_by_hand(operands, values, stack)
                )
                key += (stack, updating, *kwargs)
            call, observer = op.calls.get(tuple(key)) or self._new_call(op, key, arguments, kwargs, node, forward)
            if call.site.forward_stack is None:
                forward = None
            copies = tensors.copy_ahead(call, operands, values) if op.writes else None
        except Exception as error:
            recorder.fail(error)
            return func(*args, **kwargs)

        try:
            result = op.run(*args, **kwargs)
        except Exception as error:
            recorder.commit_failure(call, forward, values, error)
            raise

        try:
            if op.writes:
                written = op.written(args, kwargs)
                made = [] if result is None or result is args[0] else _others(result, written)
            else:
                made, written = [result] if type(result) is _Tensor else tensors_in(result), []
            if op.resizes:
                tensors.resized([*made, *written])
            execution = tensors.record(call, op.effect, operands, values, made, written, forward, copies)
            if (number := _sequence_number()) != self.forward_ops.next_number:
                self.forward_ops.add(number, execution)
            if observer is not None:
                observer(execution)
        except Exception as error:
            recorder.fail(error)
        return result

    def _new_call(
        self, op: Op, key: list[Any], arguments: int, kwargs: dict[str, Any], node: Any, forward: Execution | None
    ) -> tuple[Call, Observer | None]:
        stack = key[arguments]
        place = self.places.get(stack) or self.places.setdefault(stack, places.place_of(stack))
        forward_stack, derivative = None, ""
        if node is None:
            phase = "optimizer" if key[arguments + 1] else _phase(op, place, stack)
        elif _grad_enabled() and places.is_recomputation(stack):
            phase = "forward"
        else:
            phase = "backward"
            if not place.in_hook:
                forward_stack, derivative = forward and self._forward_stack(forward, place), node.name()
        site = self.recorder.site(op.name, phase, stack, forward_stack, derivative, "", self.thread)
        call = self.recorder.call(site, name_arguments(op, key[:arguments], list(kwargs)))
        observer = self.training.observer_for(call.operation.name, place, phase)
        if type(node) is _AccumulateGrad and observer is None:
            observer = self._accumulated
        if len(op.calls) >= _MAX_CALLS:
            op.calls.clear()
        op.calls[tuple(key)] = call, observer
        return call, observer

    def _forward_stack(self, forward: Execution, place: places.Place) -> Stack:
        site = forward[3].site
        stack = site.forward_stack or site.stack  # A second derivative belongs to the same line as the first.
        frames = places.frames_outside_function(stack) if place.in_custom_backward else None
        return stack if frames is None else self.recorder.stacks.make(frames, module=stack.module)

    def _accumulated(self, execution: Execution) -> None:
        if self.training.updates_by_hand:
            self.training.accumulated(_current_node().variable, execution)


def _phase(op: Op, place: places.Place, stack: Stack) -> str:
    if place.in_backward:
        return "backward"
    return "data" if place.in_data_loader or (op.effect is Effect.ENTERS and not stack.module) else "forward"


def _others(result: Any, written: list[Any]) -> list[Any]:
    return [tensor for tensor in tensors_in(result) if not any(tensor is other for other in written)]
