"""`--watch`: checks only the losses and the gradients, and records from the first bad one to the end of its step."""

import math
import time
from collections.abc import Iterable
from typing import Any

from numpy.typing import NDArray

from eagerdbg.log.layout import HAS_GRADIENTS, HAS_LOSS
from eagerdbg.recorder.events import StepEnd, StepStatistics
from eagerdbg.recorder.recorder import Recorder
from eagerdbg.recorder.summaries import summarise


class Watcher:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._statistics = StepStatistics(parameter_norm=math.nan)
        self._step = recorder.steps.current
        self._recorded_step: int | None = None  # Its statistics come from its marks.
        recorder.on_step.append(self._next_step)
        recorder.on_close.append(self._next_step)

    def loss(self, loss: NDArray[Any]) -> None:
        self.add_loss(self.check(loss))

    def gradients(self, gradients: Iterable[NDArray[Any]]) -> None:
        self.add_gradient_norms(map(self.check, gradients))

    def check(self, array: NDArray[Any]) -> float:
        """Its norm, or its value if it is one number."""
        _, norm, _ = summarise(array)
        if not math.isfinite(norm):
            self.record_this_step()
        return norm

    def add_loss(self, loss: float) -> None:
        self._statistics.loss = loss
        self._statistics.flags |= HAS_LOSS

    def add_gradient_norms(self, norms: Iterable[float]) -> None:
        self._statistics.gradient_norm = math.hypot(self._statistics.gradient_norm, *norms)
        self._statistics.flags |= HAS_GRADIENTS

    def record_this_step(self) -> None:
        """Unless an earlier one has been recorded."""
        if self._recorded_step is None:
            self._recorded_step = self._step
            self._recorder.set_paused(False)

    def _next_step(self) -> None:
        if self._statistics.flags and self._step != self._recorded_step:
            self._recorder.queue(StepEnd(self._recorder.executions, self._step, time.time(), self._statistics))
        self._statistics, self._step = StepStatistics(parameter_norm=math.nan), self._recorder.steps.current
