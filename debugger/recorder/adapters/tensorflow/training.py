"""Recognises the parts of a training loop: variables, the loss, the update and the step."""

import gc
import inspect
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from types import ModuleType
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import imperative_grad

from eagerdbg.log.entries import Stack
from eagerdbg.log.layout import Role
from eagerdbg.recorder.adapters.tensorflow.backend import is_tensor, is_variable
from eagerdbg.recorder.adapters.tensorflow.hooks import Afterwards, surround
from eagerdbg.recorder.adapters.training import TrainingLoop, name_in_script
from eagerdbg.recorder.imports import when_imported
from eagerdbg.recorder.tensors import Tensors
from eagerdbg.recorder.values import Value

_STATISTICS = re.compile("moving_(mean|variance)")


def _variable_of(handle: Any) -> Any:
    owner = getattr(handle, "_parent_trackable", None)
    return owner and owner()


def is_trainable(handle: Any) -> bool:
    return bool(getattr(_variable_of(handle), "trainable", False))


def _handle_of(variable: Any) -> Any:
    """Of a TensorFlow or a Keras variable."""
    return getattr(getattr(variable, "_value", variable), "_handle", None)


def _elements(gradient: Any) -> Any:
    return gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient


def _tensors_among(values: Iterable[Any]) -> list[Any]:
    return list(filter(is_tensor, map(_elements, values)))


def _name_of(variable: Any) -> str:
    name: str = variable.name.removesuffix(":0")
    if name != "Variable":
        return name
    return name_in_script(lambda each: each is variable) or f"Variable{list(variable.shape)}"


class Training(TrainingLoop):
    def __init__(self, tensors: Tensors) -> None:
        super().__init__(tensors)
        self._optimizer_class: type | None = None
        self._updates_by_hand: bool | None = None  # Settled at the first backward pass.
        self._unapplied: Stack | None = None  # A backward pass that no optimizer has followed yet.
        self._loss_is_marked = False

    def attach(self, undo: ExitStack) -> None:
        def watch_optimizers(optimizers: ModuleType) -> None:
            self._optimizer_class, scaler = optimizers.Optimizer, optimizers.LossScaleOptimizer
            surround(optimizers.Optimizer, "apply", self._before_apply, self._recorder, undo)
            surround(scaler, "scale_loss", self._before_scaling, self._recorder, undo)
            surround(scaler, "check_finite", self._before_check, self._recorder, undo)

        def watch_layers(layers: ModuleType) -> None:
            self._recorder.stacks.module_calls[id(inspect.unwrap(layers.Layer.__call__).__code__)] = self._enter_layer

        surround(imperative_grad, "imperative_grad", self._before_backward, self._recorder, undo)
        # Not `keras` itself, which may be half-way through importing TensorFlow.
        when_imported("keras.optimizers", watch_optimizers, undo)
        when_imported("keras.layers", watch_layers, undo)

    def operand(self, tensor: Any, stack: Stack) -> Value:
        """A variable gets its name when it is first used, since it has none when it is first written."""
        value = self._tensors.operand(tensor, stack)
        variable = _variable_of(tensor) if value.home.name is None and is_variable(tensor) else None
        if variable is None or not (variable.trainable or _STATISTICS.search(variable.name)):
            return value
        role = Role.PARAMETER if variable.trainable else Role.BUFFER
        return self._tensors.name(tensor, role, self._recorder.definitions.text(_name_of(variable)), stack)

    def phase_of(self, stack: Stack, by_hand: bool) -> str:
        for frame in stack.outwards():
            path = frame.file.replace("\\", "/")
            if frame.function == "imperative_grad":
                return "backward"
            if "keras/src/optimizers/" in path and frame.function.startswith(("apply", "_tf_apply", "minimize")):
                return "optimizer"
            if "/tensorflow/python/data/" in path:
                return "data"
        return "optimizer" if by_hand else "forward"

    def is_update_by_hand(self, values: Sequence[Value], writes: bool, stack: Stack) -> bool:
        if writes and self._unapplied and values and values[0].home.role is Role.PARAMETER:
            self._updates_by_hand = True  # An optimizer exists, and is not what trains this model.
            self._steps.after_update(self._unapplied)
        if not self._updates_by_hand or self._steps.updated_at is None or stack.module:
            return False
        return writes or any(value.home.role is Role.GRADIENT for value in values)

    def _here(self) -> Stack:
        return self._recorder.stacks.capture(sys._getframe(1))

    def _mark_all(self, values: Iterable[Any], role: Role, stack: Stack) -> None:
        for tensor in _tensors_among(values):
            self.mark(tensor, role, stack)

    def _before_backward(self, tape: Any, targets: Any, sources: Any, *args: Any, **kwargs: Any) -> Afterwards | None:
        if not any(map(is_variable, sources)):
            return None  # A derivative with respect to an input is part of the model.
        stack = self._here()
        if not self._loss_is_marked:
            self._mark_all(targets, Role.LOSS, stack)
        self._loss_is_marked = False
        if self._updates_by_hand is None:
            self._updates_by_hand = not self._has_optimizer()
        if self._updates_by_hand:
            return partial(self._after_backward_by_hand, stack)
        self._unapplied = stack
        return None

    def _has_optimizer(self) -> bool:
        kind = self._optimizer_class
        return kind is not None and any(issubclass(type(each), kind) for each in gc.get_objects())

    def _after_backward_by_hand(self, stack: Stack, results: Sequence[Any]) -> None:
        gradients = _tensors_among(results)
        self._steps.after_update(stack)
        self.watch_gradients(gradients)
        if self._recorder.recording:
            for gradient in gradients:
                home = self._tensors.operand(gradient, stack).home
                home.role = home.role or Role.GRADIENT

    def _before_scaling(self, scaler: Any, loss: Any) -> None:
        stack = self._here()
        self._mark_all([loss], Role.LOSS, stack)
        self._mark_all([_handle_of(getattr(scaler, "dynamic_scale", None))], Role.LOSS_SCALE, stack)
        self._loss_is_marked = True  # The scaled loss may overflow with no harm done.

    def _before_check(self, scaler: Any, gradients: Sequence[Any]) -> None:
        stack = self._here()
        self._mark_all(gradients, Role.REJECTED, stack)
        self._steps.after_update(stack)  # An update that is skipped counts too.

    def _before_apply(self, optimizer: Any, grads: Any, trainable_variables: Any = None) -> Afterwards:
        stack = self._here()
        self._updates_by_hand, self._unapplied = False, None
        self.begin_update(optimizer, _tensors_among(grads), stack)
        variables = trainable_variables or getattr(optimizer, "_trainable_variables", ())
        if self._recorder.recording and isinstance(variables, (list, tuple)):
            pairs = [(_handle_of(each), _elements(gradient)) for each, gradient in zip(variables, grads, strict=False)]
            pairs = [pair for pair in pairs if all(map(is_tensor, pair))]
            parameters = [self.operand(handle, stack) for handle, _ in pairs]
            self._recorder.update(stack, parameters, [self._tensors.operand(each, stack) for _, each in pairs])
        return lambda _: self.end_update(optimizer, stack)

    def _enter_layer(self, variables: dict[str, Any], caller: Stack) -> str:
        layer = variables["self"]
        if not caller.module:
            self._steps.before_op(caller)
            self._mark_all(tf.nest.flatten(variables["args"]), Role.INPUT, caller)
        return f"{caller.module}.{layer.name}" if caller.module else str(layer.name)
