"""Attaches the recorder to the engine, as its observer."""

import dataclasses
import functools
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from eagerdbg.engine import observe
from eagerdbg.engine.errors import EngineError, user_frame
from eagerdbg.engine.graph import NO_ATTRS
from eagerdbg.engine.observe import Cell, Origin, Parameter, Run
from eagerdbg.engine.ops import OPS
from eagerdbg.engine.recorded import graph_notes
from eagerdbg.engine.shapes import Attrs
from eagerdbg.log.entries import Stack
from eagerdbg.log.layout import VIEW, Role
from eagerdbg.modes import Mode
from eagerdbg.recorder.adapters.calls import site_of
from eagerdbg.recorder.adapters.engine.backend import CPU, EngineBackend, follow_copy, tag_owner, tag_view
from eagerdbg.recorder.adapters.engine.calls import Calls
from eagerdbg.recorder.adapters.engine.training import Training
from eagerdbg.recorder.events import OUTPUTS, Call, Execution, Kept
from eagerdbg.recorder.recorder import Recorder
from eagerdbg.recorder.tensors import Effect, Tensors
from eagerdbg.recorder.values import Value

_VIEWS = {name for name, op in OPS.items() if op.view}
_PASS_ON = {"call", "cond", "while_loop"}  # Their results are those of the computations that they run.


def attach(recorder: Recorder, undo: ExitStack) -> None:
    undo.callback(observe.subscribe, observe.subscribe(RecordingObserver(recorder)))


class Token(NamedTuple):
    """It stays on the tape, which may outlast the recording that it belongs to."""

    recorder: Recorder
    execution: Execution


def _with_stack(method: Callable[..., Any]) -> Any:
    """Passes the program's stack as the first argument, and lets no error of ours reach the program."""

    @functools.wraps(method)
    def shielded(self: "RecordingObserver", *arguments: Any) -> Any:
        recorder = self.recorder
        if not recorder.active:
            return None
        try:
            return method(self, recorder.stacks.capture(user_frame(sys._getframe(1))), *arguments)
        except Exception as error:
            recorder.fail(error)
            return None

    return shielded


class _Running(threading.local):
    def __init__(self) -> None:
        self.names: list[str] = [""]  # Of the computations in progress, the innermost last.


class RecordingObserver(observe.Observer):
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._tensors = Tensors(recorder, EngineBackend())
        self._training = Training(self._tensors)
        self._calls = Calls(recorder)
        self._running = _Running()
        self._described: set[str] = set()  # The graph ids that this segment has.
        recorder.on_discontinuity.append(self._described.clear)

    @_with_stack
    def on_op(
        self, caller: Stack, op: str, operands: Sequence[Cell], attrs: Attrs, results: Sequence[Cell], origin: Origin
    ) -> Token | None:
        if not self._begin(caller, origin):
            return None
        effect = Effect.COMPUTES
        if op == "constant" and results[0].array.ndim:  # An array is data, and a number is written on purpose.
            op, effect = "enter", Effect.ENTERS
        elif op == "constant":
            attrs = {"value": results[0].array.item()}
        call, forward, cells, values = self._describe(caller, op, operands, attrs, origin)
        if op in _PASS_ON:
            self._pass_on(call, values, results)
            return None
        # A view of what lies strided may have to be a copy.
        if op in _VIEWS and cells and np.may_share_memory(results[0].array, cells[0].array):
            effect = Effect.VIEWS
            tag_view(results[0], cells[0])
        else:
            tag_owner(results[0], CPU if origin.sharding is None else str(origin.sharding))
        execution = self._tensors.record(call, effect, cells, values, results, (), forward)
        if self._training.by_hand:
            self._training.follow_gradients(call.site.phase, values, execution[OUTPUTS])
        return Token(self.recorder, execution)

    @_with_stack
    def on_failure(
        self, caller: Stack, op: str, operands: Sequence[Cell], attrs: Attrs, error: EngineError, origin: Origin
    ) -> None:
        if self._begin(caller, origin):
            given = {name: repr(value) for name, value in attrs.items()}  # They may be what was wrong.
            call, forward, _, values = self._describe(caller, op, operands, given, origin)
            self.recorder.commit_failure(call, forward, values, error)

    @_with_stack
    def on_input(self, caller: Stack, cell: Cell) -> None:
        origin = observe.eager_origin()
        if self._begin(caller, origin):
            phase = "data" if origin.phase == "forward" and not origin.module else origin.phase
            stack = self._calls.stack(caller, origin)
            call = self._calls.call("enter", (), NO_ATTRS, phase, stack)
            (value,) = self._tensors.record(call, Effect.ENTERS, (), [], (cell,))[OUTPUTS]
            self._training.entered = (value, stack) if phase == "data" else None

    @_with_stack
    def on_read(self, stack: Stack, cell: Cell) -> None:
        self.recorder.steps.before_op(stack)
        self._training.mark(cell, Role.READ, stack)

    @_with_stack
    def on_loss(self, stack: Stack, loss: Cell) -> None:
        self._training.loss(loss, stack)

    @_with_stack
    def on_parameter(self, stack: Stack, parameter: Parameter) -> None:
        if parameter.has_optimizer:
            self._training.found_optimizer()
        if self.recorder.recording:
            self._training.parameter(parameter, stack)

    @_with_stack
    def on_update(self, stack: Stack, optimizer: object, parameters: Sequence[Parameter]) -> None:
        self._training.before_update(optimizer, parameters, stack)

    @_with_stack
    def on_update_end(self, stack: Stack, optimizer: object, parameters: Sequence[Parameter]) -> None:
        self._training.end_update(optimizer, stack)

    @_with_stack
    def on_run(self, caller: Stack, run: Run) -> None:
        if self._begin(caller, run.origin):
            stack = self._calls.stack(caller, run.origin, self._running.names[-1])
            for cell in run.arguments:  # An array enters at the call, and not at the first op that reads it.
                self._tensors.operand(cell, stack)
        self._running.names.append(run.program.name)

    @_with_stack
    def on_run_end(self, caller: Stack, run: Run, results: Sequence[Cell] | None) -> None:
        self._running.names.pop()
        if not self.recorder.recording:
            return
        program, origin = run.program, run.origin
        if program.graph_id not in self._described:
            self._described.add(program.graph_id)
            self.recorder.note(graph_notes(run))
        stack = self._calls.stack(caller, origin, self._running.names[-1])
        call = self._calls.call(program.name, run.arguments, NO_ATTRS, _phase(origin), stack, None, program.graph_id)
        values = [self._tensors.operand(cell, stack) for cell in run.arguments if cell.number is None]
        self._pass_on(call, values, results or ())

    def _begin(self, caller: Stack, origin: Origin) -> bool:
        """Counts the step, and says whether it is being recorded."""
        if self._training.entered is not None:
            self._training.mark_input()
        if self.recorder.steps.updated_at is not None and origin.metadata is None:
            self._training.before_work(caller, starts_pass=origin.phase == "forward")
        return self.recorder.recording

    def _describe(
        self, caller: Stack, op: str, operands: Sequence[Cell], attrs: Attrs, origin: Origin
    ) -> tuple[Call, Execution | None, list[Cell], list[Value]]:
        """The call, its forward op, and the operands that are tensors, with their values."""
        stack = self._calls.stack(caller, origin, self._running.names[-1])
        cells = [cell for cell in operands if cell.number is None]
        values = [self._tensors.operand(cell, stack) for cell in cells]
        phase, token = _phase(origin), origin.forward
        may_update = origin.phase == "forward" and self._training.by_hand
        if may_update and self._training.is_update_by_hand(values, origin.module):
            phase = "optimizer"
        is_linked = phase == "backward" and token is not None and token.recorder is self.recorder
        forward = token.execution if is_linked else None
        return self._calls.call(op, operands, attrs, phase, stack, site_of(forward)), forward, cells, values

    def _pass_on(self, call: Call, operands: list[Value], results: Sequence[Cell]) -> None:
        """Its results are views, and later ops go on reading the originals, so that a NaN leads to the op inside."""
        views = []
        for cell in results:
            value = self._tensors.operand(cell, call.site.stack)
            follow_copy(cell)
            views.append(dataclasses.replace(value, flags=value.flags | VIEW, blames=None))
        self.recorder.backlog.commit(call, None, operands, views, 0)
        if self.recorder.mode is Mode.FULL_TENSOR:
            for view, cell in zip(views, results, strict=True):
                self.recorder.queue(Kept(view.id, cell.array.copy()))


def _phase(origin: Origin) -> str:
    """The backward pass of a computation runs its forward ops again, and they are forward ops all the same."""
    return origin.metadata.phase if origin.phase == "backward" and origin.metadata else origin.phase
