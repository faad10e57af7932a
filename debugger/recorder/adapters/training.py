"""What the adapters do alike once they have recognised a part of the training loop."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

from eagerdbg.log.entries import Stack
from eagerdbg.log.layout import Role
from eagerdbg.recorder.tensors import Tensors
from eagerdbg.recorder.watch import Watcher


class TrainingLoop:
    """Under `--watch` no op is recorded until one of the `watch_` methods is shown a NaN or an infinity."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self._recorder = tensors.recorder
        self._steps = tensors.recorder.steps
        self._watcher = Watcher(self._recorder) if self._recorder.options.watch else None

    def mark(self, tensor: Any, role: Role, stack: Stack) -> None:
        if role is Role.LOSS:
            self.watch_loss(tensor)
        if self._recorder.recording:
            self._recorder.mark(self._tensors.operand(tensor, stack), role, stack)

    def begin_update(self, optimizer: object, gradients: Iterable[Any], stack: Stack) -> None:
        self._steps.before_op(stack)
        self._steps.before_update(id(optimizer))
        self.watch_gradients(gradients)

    def end_update(self, optimizer: object, stack: Stack) -> None:
        self._steps.after_update(stack, id(optimizer))

    def watch_loss(self, loss: Any) -> None:
        if self._watcher:
            for array in self._arrays([loss]):
                self._watcher.loss(array)

    def watch_gradients(self, gradients: Iterable[Any]) -> None:
        if self._watcher and (arrays := self._arrays(gradients)):
            self._watcher.gradients(arrays)

    def watch_parameters(self, parameters: Iterable[Any]) -> None:
        """For an update whose gradients cannot be seen."""
        if self._watcher:
            for array in self._arrays(parameters):
                self._watcher.check(array)

    def _arrays(self, tensors: Iterable[Any]) -> list[Any]:
        return [array for array in map(self._tensors.backend.to_numpy, tensors) if array is not None]


def name_in_script(is_wanted: Callable[[Any], bool]) -> str | None:
    """The name of the script's first global variable whose value is wanted."""
    variables = list(vars(sys.modules["__main__"]).items())
    return next((name for name, value in variables if is_wanted(value)), None)
