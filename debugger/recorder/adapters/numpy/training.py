"""Turns what the outline found in the source into steps, phases, parameters and losses."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from eagerdbg.log.entries import Stack, Text
from eagerdbg.log.layout import INF, NAN, NONFINITE, Role
from eagerdbg.recorder.adapters.numpy.backend import is_tensor
from eagerdbg.recorder.adapters.numpy.outline import Loop, Outline
from eagerdbg.recorder.adapters.training import TrainingLoop
from eagerdbg.recorder.tensors import Tensors
from eagerdbg.recorder.values import Value

_SCALINGS = ("mul", "div", "neg")
_MAX_SCALINGS = 4  # Between a gradient and the change that is made of it.
_MAX_NAMESAKES = 64  # Parameters that one expression stands for.


class Training(TrainingLoop):
    def __init__(self, tensors: Tensors, outlines: dict[str, Outline]) -> None:
        super().__init__(tensors)
        self._outlines = outlines
        self._loops: dict[Stack, list[Loop]] = {}
        self._shapes: dict[str, list[tuple[int, ...]]] = {}  # Of the parameters that one expression stands for.
        self._awaited: list[Loop] = []  # The next step begins when one of these comes round.
        self._has_updates = False
        self._training_loops: set[Loop] = set()
        self._bad_loss: tuple[Value, Stack] | None = None
        self._drops_bad_losses = False
        self.counts_steps = True  # Unless another framework does.

    def phase_of(self, stack: Stack) -> str:
        if not self.counts_steps:
            return "forward" if stack.module else "data"
        phases = [outline.phases.get(line) for outline, line in self._lines_of(stack)]
        if phases[:1] == ["optimizer"]:
            return "optimizer"
        return "backward" if "backward" in phases else "forward"

    def _lines_of(self, stack: Stack) -> list[tuple[Outline, int]]:
        """Those in instrumented files, from the innermost."""
        return [(self._outlines[frame.file], frame.line) for frame in stack.outwards() if frame.file in self._outlines]

    def iteration(self, loop: Loop, here: Callable[[], Stack]) -> bool:
        """A loop's body is about to run. Return whether the loop may count steps."""
        if not self.counts_steps:
            return False
        counted = loop in self._awaited
        if counted:
            self._awaited = []
            self._steps.set(self._steps.current + 1)
        if loop.counts_steps and loop in self._training_loops:
            self._awaited = self._awaited or [loop]  # A step that skips its update counts too.
            return True
        if self._has_updates or not loop.counts_rounds:
            return counted
        if not self._awaited or self._awaited[0] not in self._loops_around(here()):
            self._awaited = [loop]
        return True

    def _loops_around(self, stack: Stack) -> list[Loop]:
        """From the one that counts steps outwards."""
        if stack not in self._loops:
            loops = [loop for outline, line in self._lines_of(stack) for loop in outline.loops_around(line)]
            named = [at for at, loop in enumerate(loops) if loop.counts_steps]
            others = [at for at, loop in enumerate(loops) if not loop.over_members]
            self._loops[stack] = loops[next(iter(named or others), len(loops) - 1) :]
        return self._loops[stack]

    def saw_loss(self, loss: Value, stack: Stack) -> None:
        """One that is not finite counts only if it stands: a line search, say, tries and drops such values."""
        if not self.counts_steps or self._is_starting_value(loss):
            return
        self._drops_bad_losses |= self._bad_loss is not None and not loss.flags & NONFINITE
        self._bad_loss = (loss, stack) if loss.flags & NONFINITE else None
        if self._bad_loss is None:
            self._recorder.mark(loss, Role.LOSS, stack)

    def _is_starting_value(self, loss: Value) -> bool:
        """Whether the latest op made it, from no operand."""
        if not self._recorder.backlog.recent:
            return False
        _, _, _, _, _, operands, results, _ = self._recorder.backlog.recent[-1]
        return loss in results and not operands

    def close(self) -> None:
        if self._recorder.breakpoints:
            self._recorder.breakpoints.awaits_fault = False  # The program has ended: there is nothing left to stop.
        if not self._drops_bad_losses:
            self._settle_loss()

    def _settle_loss(self) -> None:
        bad, self._bad_loss = self._bad_loss, None
        if bad is not None and self._recorder.recording:
            loss, stack = bad
            self._recorder.mark(loss, Role.LOSS, stack)

    def before_update(self, expression: str, old: Any, change: Any, stack: Stack) -> Callable[[Any], None] | None:
        """Return what to do with the parameter's new value."""
        if not self.counts_steps:
            return None
        self._has_updates, self._awaited = True, self._loops_around(stack)
        self._training_loops.update(self._awaited[:1])
        if is_tensor(change):
            self.watch_gradients([change])
        if not self._recorder.recording:
            self._learn_parameter(expression, old, change)
            return None
        before = self._tensors.operand(old, stack) if is_tensor(old) else None
        step = self._tensors.operand(change, stack) if is_tensor(change) else None
        is_named = before is not None and before.home.name is not None
        if not is_named and self._is_no_parameter(before, step, expression):
            return None
        self._settle_loss()
        name = before.home.name if before and before.home.name else self._name(expression, getattr(old, "shape", ()))
        if before is not None and not is_named:
            self._tensors.name(old, Role.PARAMETER, name, stack)
        if before is not None and step is not None:
            self._recorder.update(stack, [before], [self._gradient(step)])
        return partial(self._updated, name, stack)

    def _learn_parameter(self, expression: str, old: Any, change: Any) -> None:
        """It may be NaN by the first step that is recorded, and would then pass for data with missing values."""
        if expression not in self._shapes:
            arrays = self._arrays(filter(is_tensor, (old, change)))
            if all(np.isfinite(array).all() for array in arrays):
                self._shapes[expression] = []

    def _is_no_parameter(self, before: Value | None, step: Value | None, expression: str) -> bool:
        """Data with missing values and sums of log-probabilities are written in the same way."""
        if expression in self._shapes:
            return False
        return bool((before and before.flags & NONFINITE) or (step and step.flags & INF and not step.flags & NAN))

    def _name(self, expression: str, shape: tuple[int, ...]) -> Text:
        """`self.W` of the second layer is `self.W#2`."""
        shapes = self._shapes.setdefault(expression, [])
        if shape not in shapes and len(shapes) < _MAX_NAMESAKES:
            shapes.append(shape)
        number = shapes.index(shape) + 1 if shape in shapes else 1
        return self._recorder.definitions.text(expression if number == 1 else f"{expression}#{number}")

    def _updated(self, name: Text, stack: Stack, new: Any) -> None:
        home = self._tensors.storages.home_of(new)
        if home is not None and home.name is None:  # `w = w - lr * g` makes a new array.
            home.name = name  # Ahead of `name`, which then spares the digest.
            self._tensors.name(new, Role.PARAMETER, name, stack)

    def _gradient(self, step: Value) -> Value:
        """The change, from before the last ops scaled it by plain numbers."""
        recent = self._recorder.backlog.recent
        for back in range(1, min(len(recent), _MAX_SCALINGS) + 1):
            _, _, _, call, _, inputs, outputs, _ = recent[-back]
            if step not in outputs or call.operation.name not in _SCALINGS or len(inputs) != 1:
                break
            if inputs[0].home.role is Role.PARAMETER:  # Weight decay scales the parameter, which is no gradient.
                break
            if call.site.phase == "optimizer" and math.isfinite(step.norm):
                step = inputs[0]
        return step
