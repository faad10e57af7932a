"""Follows an engine program's training loop: its inputs, losses, parameters, updates and steps."""

from collections.abc import Sequence

from eagerdbg.engine.context import context
from eagerdbg.engine.eager import Tensor
from eagerdbg.engine.observe import Cell, Parameter
from eagerdbg.log.entries import Stack
from eagerdbg.log.layout import MASK, Role
from eagerdbg.recorder.adapters.training import TrainingLoop, name_in_script
from eagerdbg.recorder.tensors import Tensors
from eagerdbg.recorder.values import Value


class Training(TrainingLoop):
    def __init__(self, tensors: Tensors) -> None:
        super().__init__(tensors)
        self.by_hand = False  # The program takes gradients and has no optimizer object.
        self._has_optimizer = False
        self._backward: Stack | None = None  # Where the latest backward pass started, in such a program.
        self.entered: tuple[Value, Stack] | None = None  # An input, unless it is about to become a parameter.

    def before_work(self, stack: Stack, starts_pass: bool) -> None:
        """Call it if `steps.updated_at` is set. The line that starts the backward pass may be its loop's first."""
        self._steps.before_op(stack)
        if starts_pass and self.by_hand:
            self._steps.before_update(stack)  # `grad`, or a computation, is called from the same place again.
            if self._steps.updated_at is self._backward:
                self._steps.after_update(stack)  # The update begins here, and the backward pass's line is above it.

    def mark_input(self) -> None:
        if self.entered is not None:
            (value, stack), self.entered = self.entered, None
            if value.spec.shape and not value.flags & MASK:
                self._recorder.mark(value, Role.INPUT, stack)

    def loss(self, loss: Cell, stack: Stack) -> None:
        self.by_hand = not self._has_optimizer
        if self.by_hand:
            self._backward = stack
            self._steps.after_update(stack, stack)
        self.mark(loss, Role.LOSS, stack)

    def found_optimizer(self) -> None:
        """Its updates count the steps, so the backward pass that has just run does not end one."""
        if self.by_hand:
            self._steps.set(self._steps.current)
        self.by_hand, self._has_optimizer = False, True

    def is_update_by_hand(self, operands: Sequence[Value], module: str) -> bool:
        roles = (Role.GRADIENT,) if context.taping else (Role.GRADIENT, Role.PARAMETER)
        return self._steps.updated_at is not None and not module and any(x.home.role in roles for x in operands)

    def follow_gradients(self, phase: str, operands: Sequence[Value], results: Sequence[Value]) -> None:
        """What is made of gradients alone, such as `lr * gradient`, still belongs to the update."""
        if phase == "backward" or (phase == "optimizer" and all(x.home.role is Role.GRADIENT for x in operands)):
            for value in results:
                if not any(value.home is operand.home for operand in operands):
                    value.home.role = Role.GRADIENT

    def parameter(self, parameter: Parameter, stack: Stack) -> Value:
        """Each update gives a parameter a new buffer, which has to be named again."""
        value = self._tensors.operand(parameter.value, stack)
        if self.entered is not None and self.entered[0] is value:
            self.entered = None
        name = parameter.name or (parameter.gradient and _variable_name(parameter.value))
        if name and (value.home.name is None or value.home.name.text != name):
            self._tensors.name(parameter.value, Role.PARAMETER, self._recorder.definitions.text(name), stack)
        return value

    def before_update(self, optimizer: object, parameters: Sequence[Parameter], stack: Stack) -> None:
        self.found_optimizer()
        trained = [each for each in parameters if each.gradient is not None]
        self.begin_update(optimizer, (each.gradient for each in trained), stack)
        if self._recorder.recording:
            values = [self.parameter(each, stack) for each in trained]
            self._recorder.update(stack, values, [self._tensors.operand(each.gradient, stack) for each in trained])


def _variable_name(cell: Cell) -> str:
    name = name_in_script(lambda each: type(each) is Tensor and each.cell is cell)
    return name or f"parameter{list(cell.array.shape)}"
