"""Recognises the parts of a training loop: the loss, the loss scaler, the update and the step.

It watches Python functions and not ops, so that it goes on counting steps while the mode is off.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from eagerdbg.log.entries import Stack
from eagerdbg.log.layout import Role
from eagerdbg.recorder.adapters.pytorch.guards import never_compiled_itself, observe_calls, shielded
from eagerdbg.recorder.adapters.pytorch.members import local_tensor, tensors_in
from eagerdbg.recorder.adapters.pytorch.optimizers import Trained, living_optimizers, train_any, trained_tensors
from eagerdbg.recorder.adapters.pytorch.settings import optimizer_settings
from eagerdbg.recorder.events import CALL, INPUTS, OUTPUTS, Execution
from eagerdbg.recorder.patches import replace_attribute
from eagerdbg.recorder.tensors import Tensors
from eagerdbg.recorder.values import Value

Observer = Callable[[Execution], None]

_STEP_CODE = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__


class Watcher(Protocol):
    def add_loss(self, loss: Any, stack: Stack) -> None: ...
    def check(self, trained: Trained, stack: Stack) -> None: ...


class Training:
    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self._recorder = tensors.recorder
        self.updating_thread = 0  # The id of the thread that is inside an optimizer's update, or 0.
        self.updates_by_hand = False  # The program runs backward passes and has no optimizer object.
        self.watcher: Watcher | None = None
        self.after_update: Callable[[], None] = lambda: None
        self._looked_for_optimizers = False
        self._made_optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._loss_is_marked = False
        self._latest_backward: tuple[int, Stack | None] = 0, None  # The thread that started it, and its stack.
        self._suspended = False
        self._kinds_noted: set[type] = set()
        self._step_stack: Stack | None = None
        self._step_frame = 0  # The id of the frame of the `Optimizer.step` in progress.

    def attach(self, undo: ExitStack) -> None:
        recorder = self._recorder
        undo.callback(register_optimizer_step_pre_hook(shielded(recorder, self._before_step)).remove)
        undo.callback(register_optimizer_step_post_hook(shielded(recorder, self._after_step)).remove)
        self._watch_backward_passes(undo)
        recorder.stacks.waiting_caller = self._caller_of_backward
        observe_calls(recorder, torch.amp.GradScaler, "scale", undo, after=self._scaled)
        observe_calls(recorder, torch.amp.GradScaler, "update", undo, after=self._scale_updated)
        observe_calls(recorder, torch.optim.Optimizer, "__init__", undo, after=self._optimizer_made)

    def _watch_backward_passes(self, undo: ExitStack) -> None:
        original = torch.autograd._engine_run_backward
        before, after = shielded(self._recorder, self._before_backward), shielded(self._recorder, self._after_backward)

        @functools.wraps(original)
        @never_compiled_itself
        def run_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
            stack = before(roots)
            result = original(roots, *args, **kwargs)
            if stack is not None:
                after(stack)
            return result

        replace_attribute(torch.autograd, "_engine_run_backward", run_backward, undo)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """For a backward pass that is ours."""
        self._suspended = True
        try:
            yield
        finally:
            self._suspended = False

    def observer_for(self, op_name: str, phase: str) -> Observer | None:
        """What else to do after each execution of this op."""
        if op_name == "read" and phase != "optimizer":
            return lambda execution: self._recorder.mark(execution[INPUTS][0], Role.READ, execution[CALL].site.stack)
        return self._unscaled if op_name == "unscale" else None

    def _optimizer_made(self, optimizer: Any, *rest: Any) -> None:
        self._made_optimizers[id(optimizer)] = optimizer

    def _here(self) -> Stack:
        stack = self._recorder.stacks.capture(sys._getframe())
        self._recorder.steps.before_op(stack)
        return stack

    def _mark(self, tensors: Any, role: Role, stack: Stack) -> None:
        for tensor in map(local_tensor, tensors_in(tensors)):
            if tensor is None or tensor.numel() != 1:
                continue
            if self._recorder.recording:
                self._recorder.mark(self._tensors.operand(tensor, stack), role, stack)
            elif self.watcher and role is Role.LOSS:
                self.watcher.add_loss(tensor.reshape(()), stack)

    def _scaled(self, scaler: Any, outputs: Any = None, *rest: Any) -> None:
        if scaler.is_enabled() and outputs is not None:
            stack = self._here()
            self._mark(scaler._scale, Role.LOSS_SCALE, stack)
            self._mark(outputs, Role.LOSS, stack)
            self._loss_is_marked = True  # The scaled loss may overflow with no harm done.

    def _unscaled(self, execution: Execution) -> None:
        for value in execution[INPUTS][:-2]:  # The last two are the scaler's own.
            self._recorder.mark(value, Role.REJECTED, execution[CALL].site.stack)

    def _scale_updated(self, scaler: Any, *rest: Any) -> None:
        """This ends a step even when the optimizer was skipped."""
        if scaler.is_enabled():
            self._end_update(self._here(), updater=None)

    def _before_backward(self, roots: Any) -> Stack | None:
        """Return its stack, unless it is ours or lies inside another."""
        if torch._C._current_autograd_node() is not None:
            return None
        stack = self._here()
        self._latest_backward = threading.get_ident(), stack
        if self._suspended:
            return None
        self._recorder.steps.before_update(stack)  # Only a backward pass that stands for an update is known by it.
        if not self._loss_is_marked:
            self._mark(roots, Role.LOSS, stack)
        self._loss_is_marked = False
        if not self._looked_for_optimizers:
            self._looked_for_optimizers = True
            optimizers = [*self._made_optimizers.values()] or living_optimizers()
            self._recorder.steps.expected_updaters = set(map(id, optimizers))
            # One that is older than the recording may be left over from another model, as in a notebook.
            self.updates_by_hand = not self._made_optimizers and not (optimizers and train_any(optimizers, roots))
        return stack

    def _caller_of_backward(self) -> Stack | None:
        """An accelerator's backward pass runs on a thread of autograd's own, which has none of the program's frames."""
        thread, stack = self._latest_backward
        return stack if thread != threading.get_ident() and torch._C._current_autograd_node() is not None else None

    def _after_backward(self, stack: Stack) -> None:
        if self.updates_by_hand:
            self._end_update(stack, updater=stack)

    def _end_update(self, stack: Stack, updater: Hashable | None) -> None:
        if self.watcher:
            self.watcher.check([], stack)  # The losses of a step in which no optimizer ran.
        self._recorder.steps.after_update(stack, updater)
        self.after_update()

    def is_update_by_hand(self, operands: Sequence[Any], values: Sequence[Value], stack: Stack) -> bool:
        if self._recorder.steps.updated_at is None or stack.module:
            return False
        for tensor, value in zip(operands, values, strict=True):
            if value.home.name is None and tensor.requires_grad and tensor.is_leaf and not torch.is_grad_enabled():
                self._name_loose_parameter(tensor, stack)
        return any(value.home.role in (Role.PARAMETER, Role.GRADIENT) for value in values)

    def is_update(self, written: Sequence[Any], stack: Stack) -> bool:
        """For compiled code, in which an optimizer's hooks do not run."""
        updates = not stack.module and any(tensor.requires_grad and tensor.is_leaf for tensor in written)
        if updates and not self.updating_thread:
            self._recorder.steps.after_update(stack)
        return updates or self.updating_thread == threading.get_ident()

    def accumulated(self, execution: Execution) -> None:
        """A gradient has reached a leaf. Without an optimizer, nothing else says which tensors are trained."""
        if not self.updates_by_hand:
            return
        for value in execution[OUTPUTS]:
            value.home.role = value.home.role or Role.GRADIENT
        if (tensor := local_tensor(torch._C._current_autograd_node().variable)) is not None:
            home = self._tensors.storages.home_of(tensor)
            if home is None or home.name is None:
                self._name_loose_parameter(tensor, execution[CALL].site.stack)

    def _name_loose_parameter(self, tensor: Any, stack: Stack) -> Value:
        shape = self._tensors.operand(tensor, stack, reads=False).spec.shape
        name = next((name for name, each in _script_variables() if each is tensor), f"parameter{list(shape)}")
        return self._tensors.name(tensor, Role.PARAMETER, self._recorder.definitions.text(name), stack)

    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.updating_thread and self._step_is_running():
            return None  # One optimizer wraps another.
        self.updates_by_hand = False
        self._looked_for_optimizers = True
        self._note_settings(optimizer)
        frame = _step_frame()
        self._step_frame, stack = id(frame), self._recorder.stacks.capture(frame.f_back)
        self._step_stack = stack
        self._recorder.steps.before_op(stack)
        self._recorder.steps.before_update(id(optimizer))
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._begin_update(optimizer, stack)
            return None

        def closure_then_update(*given: Any, **named: Any) -> Any:
            self.updating_thread = 0
            loss = closure(*given, **named)
            shielded(self._recorder, self._begin_update)(optimizer, stack)
            return loss

        if len(args) > 1:
            return (args[0], closure_then_update, *args[2:]), kwargs
        return args, {**kwargs, "closure": closure_then_update}

    def _note_settings(self, optimizer: Any) -> None:
        if type(optimizer) not in self._kinds_noted:
            self._kinds_noted.add(type(optimizer))
            self._recorder.settings(optimizer_settings(optimizer))

    def _begin_update(self, optimizer: Any, stack: Stack) -> None:
        if self._recorder.recording:
            self.report_update(trained_tensors(optimizer), stack)
        elif self.watcher:
            # A fused optimizer is given a loss scaler's verdict, and skips the update by itself.
            self.watcher.check([] if getattr(optimizer, "found_inf", False) else trained_tensors(optimizer), stack)
        self.updating_thread = threading.get_ident()

    def report_update(self, trained: Trained, stack: Stack) -> None:
        parameters, gradients, operand = [], [], self._tensors.operand
        for parameter, gradient in trained:
            value = operand(parameter, stack)
            parameters.append(value if value.home.name else self._name_loose_parameter(parameter, stack))
            gradients.append(operand(gradient, stack))
        self._recorder.update(stack, parameters, gradients)

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if id(_step_frame()) == self._step_frame and self._step_stack is not None:
            self.updating_thread = 0
            self._end_update(self._step_stack, id(optimizer))

    def _step_is_running(self) -> bool:
        frame = _step_frame().f_back
        while frame is not None and not (id(frame) == self._step_frame and frame.f_code is _STEP_CODE):
            frame = frame.f_back
        return frame is not None


def _script_variables() -> Iterator[tuple[str, Any]]:
    """The script's globals, then the parameters of those that are modules."""
    variables = list(vars(sys.modules["__main__"]).items())
    yield from variables
    for name, value in variables:
        if issubclass(type(value), torch.nn.Module):
            yield from value.named_parameters(prefix=name)


def _step_frame() -> Any:
    frame: Any = sys._getframe()
    while frame.f_code is not _STEP_CODE and frame.f_back is not None:
        frame = frame.f_back
    return frame
