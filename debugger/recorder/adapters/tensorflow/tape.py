"""Ties the ops of a backward pass to the forward op that they differentiate."""

import threading
from contextlib import ExitStack
from typing import Any

from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import backprop

from eagerdbg.recorder.events import STEP, Execution, with_forward

_MAX_LINKS = 1 << 16  # For a program that never finishes a step.


class Tape(threading.local):
    """A tape keeps the very tuple of attributes that the op callback was shown, which therefore identifies the op."""

    def __init__(self) -> None:
        self.forward: Execution | None = None  # Whose gradient function is running.
        self._step = 0
        # By the id of the attributes, which are kept so that it stays theirs. For this step, and the one before.
        self._current: dict[int, tuple[Any, Execution]] = {}
        self._previous: dict[int, tuple[Any, Execution]] = {}

    def attach(self, undo: ExitStack) -> None:
        pywrap_tfe.TFE_Py_RegisterGradientFunction(self._differentiate)
        undo.callback(pywrap_tfe.TFE_Py_RegisterGradientFunction, backprop._gradient_function)

    def remember(self, attributes: Any, execution: Execution) -> None:
        if not attributes or pywrap_tfe.TFE_Py_TapeSetIsEmpty():
            return
        step = execution[STEP]
        if step != self._step or len(self._current) >= _MAX_LINKS:
            self._step, self._previous, self._current = step, self._current, {}
        # Without its own forward op, so that higher derivatives form no chain without end.
        self._current[id(attributes)] = attributes, with_forward(execution, None)

    def _differentiate(self, op_name: str, attributes: Any, *rest: Any) -> Any:
        _, forward = self._current.get(id(attributes)) or self._previous.get(id(attributes)) or (None, None)
        outer, self.forward = self.forward, forward
        try:
            return backprop._gradient_function(op_name, attributes, *rest)
        finally:
            self.forward = outer
