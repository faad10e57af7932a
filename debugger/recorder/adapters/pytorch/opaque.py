"""Runs a piece of the program with the mode off, and records it as one op."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from eagerdbg.log.entries import Stack
from eagerdbg.recorder.adapters.pytorch.guards import never_compiled
from eagerdbg.recorder.adapters.pytorch.members import local_tensors_in, version_of
from eagerdbg.recorder.adapters.pytorch.mode import RecordingMode
from eagerdbg.recorder.adapters.pytorch.presence import active_mode, install, mode_removed, remove
from eagerdbg.recorder.events import CALL, Execution
from eagerdbg.recorder.tensors import Effect
from eagerdbg.recorder.values import Value

_MAX_NODES = 1 << 14


class _Opaque:
    """One execution, from before it runs to after."""

    def __init__(self, mode: RecordingMode, given: Any) -> None:
        self.mode = mode
        self.stack: Stack = mode.recorder.stacks.capture(sys._getframe())
        mode.recorder.steps.before_op(self.stack)
        self.operands = local_tensors_in(given) if mode.recorder.recording else []
        self.values: list[Value] = [mode.tensors.operand(tensor, self.stack) for tensor in self.operands]
        self.versions = list(map(version_of, self.operands))

    def record(self, op_type: str, graph_id: str, result: Any, node: Any = None) -> Execution | None:
        recorder = self.mode.recorder
        if not recorder.recording:
            return None
        written = [
            tensor for tensor, old in zip(self.operands, self.versions, strict=True) if version_of(tensor) != old
        ]
        made = [tensor for tensor in local_tensors_in(result) if not any(tensor is other for other in written)]
        forward = node and self.mode.forward_ops.find(node)
        phase = "backward" if node else "optimizer" if self.mode.training.is_update(written, self.stack) else "forward"
        derivative = node.name() if node else ""
        site = recorder.definitions.site(
            op_type,
            phase,
            self.stack,
            forward and forward[CALL].site.stack,
            derivative,
            graph_id,
            self.mode.calls.thread,
        )
        call = recorder.definitions.call(site, {"operands": [{"operand": n} for n in range(len(self.values))]})
        execution = self.mode.tensors.record(call, Effect.COMPUTES, self.operands, self.values, made, written, forward)
        if self.mode.forward_ops.has_new_nodes():
            self.mode.forward_ops.add(execution, _MAX_NODES)
        return execution


@never_compiled
def run_opaque(op_type: str, graph_id: str, function: Callable[..., Any], args: Sequence[Any]) -> Any:
    mode = active_mode()
    if mode is None:
        return function(*args)
    opaque = mode.recorder.attempt(_Opaque, mode, args)
    with mode_removed(mode):
        result = function(*args)
        if opaque:
            mode.recorder.attempt(opaque.record, op_type, graph_id, result)
    return result


def make_backward_opaque(node: Any, op_type: str, graph_id: str = "") -> None:
    """If the node raises, its second hook is skipped, and the autograd engine puts the mode back by itself."""
    running: list[tuple[RecordingMode, _Opaque | None]] = []

    def before(gradients: Any) -> None:
        if (mode := active_mode()) is not None:
            running.append((mode, mode.recorder.attempt(_Opaque, mode, gradients)))
            remove(mode)

    def after(results: Any, gradients: Any) -> None:
        if running:
            mode, opaque = running.pop()
            if opaque:
                mode.recorder.attempt(opaque.record, op_type, graph_id, results, torch._C._current_autograd_node())
            install(mode)

    node.register_prehook(before)
    node.register_hook(after)
