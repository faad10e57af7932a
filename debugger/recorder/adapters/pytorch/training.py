"""Recognises the parts of a training loop: the loss, the loss scaler, the update and the step."""

import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from eagerdbg.log.entries import Stack
from eagerdbg.log.layout import Role
from eagerdbg.recorder.adapters.pytorch.guards import shielded
from eagerdbg.recorder.adapters.pytorch.modules import local_tensor
from eagerdbg.recorder.adapters.pytorch.places import Place
from eagerdbg.recorder.events import Execution, Update, Value
from eagerdbg.recorder.tensors import Tensors

Observer = Callable[[Execution], None]


class Training:
    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self._recorder = tensors.recorder
        self.in_optimizer = False
        self.updates_by_hand = False  # The program runs backward passes and has no optimizer object.
        self._looked_for_optimizers = False
        self._loss_is_marked = False
        self._step_frame = 0  # The id of the frame of the `Optimizer.step` in progress.

    def attach(self, undo: ExitStack) -> None:
        undo.callback(register_optimizer_step_pre_hook(shielded(self._recorder, self._before_step)).remove)
        undo.callback(register_optimizer_step_post_hook(shielded(self._recorder, self._after_step)).remove)

    def observer_for(self, op_name: str, place: Place, phase: str) -> Observer | None:
        """What else to do after each execution of this op from this place."""
        if place.seeds_backward:
            return self._seeded_backward
        if place.scales_loss and op_name == "mul":
            return self._scaled_loss
        if op_name == "read" and phase != "optimizer":
            return lambda execution: self._mark(execution, Role.READ)
        return {"unscale": self._unscaled, "amp_update_scale": self._updated_scale}.get(op_name)

    def _mark(self, execution: Execution, role: Role, operand: int = 0) -> None:
        self._recorder.mark(execution[5][operand], role, execution[3].site.stack)

    def _scaled_loss(self, execution: Execution) -> None:
        self._mark(execution, Role.LOSS)
        self._mark(execution, Role.LOSS_SCALE, 1)
        self._loss_is_marked = True  # The scaled loss may overflow with no harm done.

    def _seeded_backward(self, execution: Execution) -> None:
        if not self._loss_is_marked:
            self._mark(execution, Role.LOSS)
        self._loss_is_marked = False
        self.before_backward(execution[3].site.stack)

    def before_backward(self, stack: Stack) -> None:
        if not self._looked_for_optimizers:
            self._looked_for_optimizers = True
            self._recorder.steps.expected_updaters = {id(optimizer) for optimizer in _living_optimizers()}
            self.updates_by_hand = not self._recorder.steps.expected_updaters
        if self.updates_by_hand:
            self._recorder.steps.after_update(stack)

    def _unscaled(self, execution: Execution) -> None:
        for operand in range(len(execution[5]) - 2):  # The last two are the scaler's own.
            self._mark(execution, Role.REJECTED, operand)

    def _updated_scale(self, execution: Execution) -> None:
        self._recorder.steps.after_update(execution[3].site.stack)

    def is_update_by_hand(self, operands: Sequence[Any], values: Sequence[Value], stack: Stack) -> bool:
        if self._recorder.steps.updated_at is None or stack.module:
            return False
        for tensor, value in zip(operands, values, strict=True):
            if value.home.name is None and tensor.requires_grad and tensor.is_leaf and not torch.is_grad_enabled():
                self.name_loose_parameter(tensor, stack)
        return any(value.home.role in (Role.PARAMETER, Role.GRADIENT) for value in values)

    def accumulated(self, parameter: Any, execution: Execution) -> None:
        """A gradient has reached a leaf, in a program with no optimizer to say which tensors it trains."""
        for value in execution[6]:
            value.home.role = value.home.role or Role.GRADIENT
        if (tensor := local_tensor(parameter)) is not None:
            home = self._tensors.storage_of(tensor)
            if home is None or home.name is None:
                self.name_loose_parameter(tensor, execution[3].site.stack)

    def name_loose_parameter(self, tensor: Any, stack: Stack) -> Value:
        variables = vars(sys.modules["__main__"]).items()
        name = next((name for name, value in variables if value is tensor), f"parameter{list(tensor.shape)}")
        return self._tensors.name(tensor, Role.PARAMETER, self._recorder.text(name), stack)

    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.in_optimizer and self._step_is_running():
            return None  # One optimizer wraps another.
        self.updates_by_hand = False
        self._looked_for_optimizers = True
        self._step_frame = id(_step_frame())
        stack = self._recorder.stacks.capture(_step_frame())
        self._recorder.steps.before_op(stack)
        self._recorder.steps.before_update(id(optimizer))
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._begin_update(optimizer, stack)
            return None

        def closure_then_update(*given: Any, **named: Any) -> Any:
            self.in_optimizer = False
            loss = closure(*given, **named)
            shielded(self._recorder, self._begin_update)(optimizer, stack)
            return loss

        if len(args) > 1:
            return (args[0], closure_then_update, *args[2:]), kwargs
        return args, {**kwargs, "closure": closure_then_update}

    def _begin_update(self, optimizer: Any, stack: Stack) -> None:
        parameters, gradients = [], []
        for parameter, gradient in _trained_tensors(optimizer):
            value = self._tensors.operand(parameter, stack)
            parameters.append(value if value.home.name else self.name_loose_parameter(parameter, stack))
            gradients.append(self._tensors.operand(gradient, stack))
        self._recorder.queue(Update(self._recorder.moment(stack), parameters, gradients))
        self.in_optimizer = True

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if id(_step_frame()) == self._step_frame:
            self.in_optimizer = False
            self._recorder.steps.after_update(self._recorder.stacks.capture(_step_frame()), id(optimizer))

    def _step_is_running(self) -> bool:
        frame = _step_frame().f_back
        while frame is not None and not (id(frame) == self._step_frame and frame.f_code is _STEP_CODE):
            frame = frame.f_back
        return frame is not None


def _step_frame() -> Any:
    frame: Any = sys._getframe()
    while frame.f_code is not _STEP_CODE and frame.f_back is not None:
        frame = frame.f_back
    return frame


_STEP_CODE = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__


def _trained_tensors(optimizer: Any) -> Iterator[tuple[Any, Any]]:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            gradient = parameter.grad
            if gradient is not None:
                pair = local_tensor(parameter), local_tensor(gradient)
                if pair[0] is not None and pair[1] is not None:
                    yield pair


def _living_optimizers() -> list[Any]:
    kinds = [torch.optim.Optimizer]
    for kind in kinds:
        kinds += kind.__subclasses__()
    wanted = set(kinds)
    return [each for each in gc.get_objects() if type(each) in wanted]
