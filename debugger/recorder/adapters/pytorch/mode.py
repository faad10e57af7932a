"""The dispatch mode: the path that every op takes."""

import sys
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from eagerdbg.log.entries import Site, Stack
from eagerdbg.recorder.adapters.pytorch import places
from eagerdbg.recorder.adapters.pytorch.autograd import ForwardOps
from eagerdbg.recorder.adapters.pytorch.guards import never_compiled
from eagerdbg.recorder.adapters.pytorch.ops import (
    Op,
    Ops,
    name_arguments,
    split_arguments,
    tensors_in,
    without_destinations,
)
from eagerdbg.recorder.adapters.pytorch.training import Observer, Training
from eagerdbg.recorder.events import Call, Execution, Value
from eagerdbg.recorder.tensors import Effect, Tensors

Result = TypeVar("Result")

_LASTING_VARIANTS = 8
_PASSING_VARIANTS = {"data": 1024, "forward": 1024, "backward": 1024, "optimizer": 32}
_NO_KEYWORDS: dict[str, Any] = {}
_Tensor = torch.Tensor
_DETACH = torch.ops.aten.detach.default
_detach = _DETACH._op
_AccumulateGrad = torch._C._functions.AccumulateGrad
_current_node = torch._C._current_autograd_node
_sequence_number = torch._C._autograd._get_sequence_nr
_grad_enabled = torch.is_grad_enabled
_getframe = sys._getframe
_other_modes = torch._C._len_torch_dispatch_stack
_has_torch_function = torch._C._has_torch_function


_Before = tuple[Call, Observer | None, Execution | None, list[Any], list[Value], dict[Value, Any] | None]


class RecordingMode(TorchDispatchMode):  # type: ignore[misc]
    """One for each thread. Autograd's own threads inherit that of the thread that started the backward pass."""

    supports_higher_order_operators = True

    def __init__(self, tensors: Tensors, training: Training, ops: Ops) -> None:
        super().__init__()
        self.tensors = tensors
        self.recorder = tensors.recorder
        self.training = training
        self.forward_ops = ForwardOps()
        self.ops = ops
        self.calls: defaultdict[Op, dict[Any, tuple[Call, Observer | None]]] = defaultdict(dict)
        self.variants: Counter[Site] = Counter()
        self.passing: defaultdict[str, deque[tuple[Op, tuple[Any, ...]]]] = defaultdict(deque)
        self.places: dict[Stack, places.Place] = {}
        self.thread = "MainThread"
        self.thread_id = threading.get_ident()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The stock wrapper is slow and imports Dynamo. `never_compiled` does its job.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Or `torch.compile` would silently run eagerly.

    @never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or _NO_KEYWORDS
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
        op = self.ops.known.get(id(func)) or self.guarded(self.ops.describe, func)
        if op is None:
            return func(*args, **kwargs)
        if op.ignored:
            if self.training.updating_thread == self.thread_id and sys.exc_info()[0]:
                self.training.leave_update()  # The optimizer has raised, and this op ends its profiler range.
            return op.run(*args, **kwargs)
        try:
            before = self._before(op, args, kwargs)
        except Exception as error:
            before = None
            self.recorder.fail(error)
        if before is None:
            return op.run(*args, **kwargs)
        call, observer, forward, operands, values, copies = before

        try:
            result = op.run(*args, **kwargs)
        except Exception as error:
            self.guarded(self.recorder.commit_failure, call, forward, values, error)
            raise

        try:
            made: Sequence[Any]
            written: Sequence[Any]
            if not op.writes:
                made, written = (result,) if type(result) is _Tensor else tensors_in(result), ()
            elif op.writes_first and result is args[0]:
                made, written = (), (result,)
            else:
                made, written = op.results(result, args, kwargs)
            if op.resizes:
                self.tensors.resized([*made, *written])
            execution = self.tensors.record(call, op.effect, operands, values, made, written, forward, copies)
            if (number := _sequence_number()) != self.forward_ops.next_number:
                self.forward_ops.add(number, execution)
            if observer is not None:
                observer(execution)
        except Exception as error:
            self.recorder.fail(error)
        return result

    def _before(self, op: Op, args: Any, kwargs: dict[str, Any]) -> _Before | None:
        """Find out what has to be known before the op runs, or return None if it is not to be recorded."""
        recorder, steps = self.recorder, self.recorder.steps
        if not (recorder.recording or (recorder.active and steps.updated_at)):
            return None
        try:
            caller = _getframe(2)
        except ValueError:  # One of autograd's own threads.
            caller = None
        stack = recorder.stacks.capture(caller)
        if steps.updated_at is not None:
            steps.before_op(stack)
        if not recorder.recording:
            return None

        operands: list[Any] = []
        key: list[Any] = []
        if op.destinations:
            split_arguments(without_destinations(op, args, kwargs), operands, key)
        else:
            split_arguments([*args, *kwargs.values()] if kwargs else args, operands, key)
        values = self.tensors.operands(operands, stack, op.reads)

        arguments, training = len(key), self.training
        updating = training.updating_thread == self.thread_id
        node = forward = None
        if not updating and (node := _current_node()) is not None:
            forward = self.forward_ops.find(node)
            key += (stack, forward and forward[3].site, type(node), _grad_enabled())
        else:
            updating = updating or (training.updates_by_hand and training.is_update_by_hand(operands, values, stack))
            key += (stack, updating)
        if kwargs:
            key += kwargs
        call, observer = self.calls[op].get(tuple(key)) or self._new_call(op, key, arguments, kwargs, node, forward)
        if observer is _unrecorded:
            return None
        copies = self.tensors.copy_ahead(call, operands, values) if op.writes and not updating else None
        return call, observer, forward if call.site.forward_stack else None, operands, values, copies

    def guarded(self, work: Callable[..., Result], *args: Any) -> Result | None:
        """Do some recording, which must not raise into the program."""
        try:
            return work(*args) if self.recorder.active else None
        except Exception as error:
            self.recorder.fail(error)
            return None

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
        observer = self.training.observer_for(call.operation.name, phase)
        if type(node) is _AccumulateGrad and observer is None:
            observer = self._accumulated
        if place.in_collective and call.operation.name == "copy":
            observer = _unrecorded
        self._remember(op, tuple(key), call, observer)
        return call, observer

    def _remember(self, op: Op, key: tuple[Any, ...], call: Call, observer: Observer | None) -> None:
        """A site's first few sets of arguments for good. Others, such as Adam's step size, come and go."""
        self.calls[op][key] = call, observer
        self.variants[call.site] += 1
        if self.variants[call.site] > _LASTING_VARIANTS:
            passing = self.passing[call.site.phase]
            passing.append((op, key))
            if len(passing) > _PASSING_VARIANTS[call.site.phase]:
                oldest, its_key = passing.popleft()
                self.calls[oldest].pop(its_key, None)

    def _forward_stack(self, forward: Execution, place: places.Place) -> Stack:
        site = forward[3].site
        stack = site.forward_stack or site.stack  # A second derivative belongs to the same line as the first.
        frames = places.frames_outside_function(stack) if place.in_custom_backward else None
        return stack if frames is None else self.recorder.stacks.make(frames, module=stack.module)

    def _accumulated(self, execution: Execution) -> None:
        if self.training.updates_by_hand:
            self.training.accumulated(_current_node().variable, execution)


def _dispatches_itself(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not _Tensor.__torch_dispatch__


def _unrecorded(execution: Execution) -> None:
    """Marks the copy by which gloo delivers a collective's result. It would hide where that came from."""


def _phase(op: Op, place: places.Place, stack: Stack) -> str:
    if place.in_backward:
        return "backward"
    return "data" if place.in_data_loader or (op.effect is Effect.ENTERS and not stack.module) else "forward"
