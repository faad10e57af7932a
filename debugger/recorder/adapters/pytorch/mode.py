"""The dispatch mode: the path that every op takes. It is written for speed, with few calls on the usual way."""

import sys
import threading
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from eagerdbg.recorder.adapters.pytorch.arguments import Arguments, without_destinations
from eagerdbg.recorder.adapters.pytorch.autograd import ForwardOps
from eagerdbg.recorder.adapters.pytorch.bindings import binding_for
from eagerdbg.recorder.adapters.pytorch.calls import Calls, unrecorded
from eagerdbg.recorder.adapters.pytorch.guards import never_compiled
from eagerdbg.recorder.adapters.pytorch.ops import Op, Ops
from eagerdbg.recorder.adapters.pytorch.training import Observer, Training
from eagerdbg.recorder.events import CALL, Call, Execution
from eagerdbg.recorder.tensors import Tensors
from eagerdbg.recorder.values import SUSPECT, Value

_NO_KEYWORDS: dict[str, Any] = {}
_Tensor = torch.Tensor
_DETACH = torch.ops.aten.detach.default
_detach = binding_for(_DETACH)
_current_node = torch._C._current_autograd_node
_sequence_number = torch._C._autograd._get_sequence_nr
_grad_enabled = torch.is_grad_enabled
_getframe = sys._getframe
_thread_id = threading.get_ident
_other_modes = torch._C._len_torch_dispatch_stack
_has_torch_function = torch._C._has_torch_function

# The call, its observer, the forward op, the operands, their values, and copies of those that the op will destroy.
_Before = tuple[Call, Observer | None, Execution | None, list[Any], list[Value], dict[Value, Any] | None]


class RecordingMode(TorchDispatchMode):  # type: ignore[misc]
    """Each thread makes its own. Autograd's threads inherit that of the thread that started the backward pass."""

    supports_higher_order_operators = True

    def __init__(self, tensors: Tensors, training: Training, ops: Ops, thread: str) -> None:
        super().__init__()
        self.tensors = tensors
        self.recorder = tensors.recorder
        self.training = training
        self.ops = ops
        self.arguments = Arguments(tensors)
        self.calls = Calls(self.recorder, training, thread)
        self.forward_ops = ForwardOps()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The stock wrapper is slow and imports Dynamo. `never_compiled` does its job.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Or `torch.compile` would silently run eagerly.

    @never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = _NO_KEYWORDS) -> Any:
        if _other_modes():  # Only PyTorch's own lie beneath ours. They trace, and what they run is not the program.
            return func(*args, **kwargs)
        if types:
            if any(map(_dispatches_itself, types)):
                return NotImplemented  # The subclass goes first, and its ops on ordinary tensors come here.
            if func is _DETACH:  # Autograd is saving or fetching a tensor. Without a mode, that is no op at all.
                return _detach(*args)
        if _has_torch_function(args):  # A subclass has seen the call already, and must not see ours.
            with torch._C.DisableTorchFunction():
                return self.__torch_dispatch__(func, types, args, kwargs)
        op = self.ops.known.get(id(func)) or self.recorder.attempt(self.ops.describe, func)
        if op is None:
            return func(*args, **kwargs)
        try:
            before = self._before(op, args, kwargs)
        except Exception as error:
            before = None
            self.recorder.fail(error)

        try:
            result = op.run(*args, **kwargs) if kwargs else op.run(*args)
        except Exception as error:
            if op.refuses_numbers_in(args):
                return op.run(*op.with_numbers_wrapped(args), **kwargs)
            if before is not None:
                call, _, forward, _, values, _ = before
                self.recorder.attempt(self.recorder.commit_failure, call, forward, values, error)
            raise
        if before is None:
            return result
        call, observer, forward, _, values, _ = before

        try:
            tensors, value = self.tensors, None
            if op.only_returns and type(result) is _Tensor:
                value = tensors.made(result, op.effect, values)
            elif op.updates_first and result is args[0]:
                value = tensors.written(result, values[0])
            if value is None or value.flags & SUSPECT or tensors.looks_at_every_op:
                execution = self._after(op, args, kwargs, before, result, value)
            else:
                execution = self.recorder.backlog.commit(call, forward, values, (value,), value.flags)
            if call.site.differentiable:
                self.forward_ops.add(execution)
            if observer is not None:
                observer(execution)
        except Exception as error:
            self.recorder.fail(error)
        return result

    def _before(self, op: Op, args: Any, kwargs: dict[str, Any]) -> _Before | None:
        """Find out what has to be known before the op runs, or return None if it is not to be recorded."""
        recorder, training = self.recorder, self.training
        updating = training.updating_thread != 0 and training.updating_thread == _thread_id()
        if op.ignored:
            if updating and sys.exc_info()[0]:  # The optimizer has raised, and this op ends its profiler range.
                training.updating_thread = 0
            return None
        if not (recorder.recording or (recorder.active and recorder.steps.updated_at)):
            return None
        try:
            caller = _getframe(2)
        except ValueError:  # One of autograd's own threads.
            caller = None
        stack = recorder.stacks.capture(caller)
        if recorder.steps.updated_at is not None:
            recorder.steps.before_op(stack)
        if not recorder.recording:
            return None

        if op.destinations:
            args = without_destinations(op, args, kwargs)
        elif kwargs:
            args = *args, *kwargs.values()
        operands: list[Any] = []
        values: list[Value] = []
        key: list[Any] = []
        self.arguments.split(args, stack, op.reads, operands, values, key)

        node = forward = None
        has_node = _sequence_number() != self.forward_ops.next_number and self.forward_ops.has_new_nodes()
        if not updating and (node := _current_node()) is not None:
            forward = self.forward_ops.find(node)
            key += op, stack, has_node, False, type(node), forward and forward[CALL].site, _grad_enabled()
        else:
            updating = updating or (training.updates_by_hand and training.is_update_by_hand(operands, values, stack))
            key += op, stack, has_node, updating
        if kwargs:
            key += kwargs
        call, observer = self.calls.known.get(tuple(key)) or self.calls.add(tuple(key), len(args), tuple(kwargs), node)
        if observer is unrecorded:
            return None
        copies = self.tensors.copy_ahead(call, operands, values) if op.writes and not updating else None
        return call, observer, forward if call.site.forward_stack else None, operands, values, copies

    def _after(self, op: Op, args: Any, kwargs: Any, before: _Before, result: Any, value: Value | None) -> Execution:
        """Record an op that did not simply give one sound tensor. `value` is that of the result, if it has one."""
        tensors, (call, _, forward, operands, values, copies) = self.tensors, before
        if value is not None:
            return tensors.conclude(
                call, op.effect, operands, values, (result,), (value,), value.flags, forward, copies
            )
        if type(result) is float and op.only_returns:  # As from `item`, which optimizers call for each parameter.
            return tensors.conclude(call, op.effect, operands, values, (), (), 0, forward, None)
        made, written = op.results(result, args, kwargs)
        for tensor in [*made, *written] if op.resizes else ():
            tensors.storages.resized(tensor, written=bool(written))
        return tensors.record(call, op.effect, operands, values, made, written, forward, copies)


def _dispatches_itself(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not _Tensor.__torch_dispatch__
