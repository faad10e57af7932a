"""`--watch`: checks only the loss and the gradients, and records the model's part of the first bad step again."""

import functools
import math
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from eagerdbg.log.entries import Stack
from eagerdbg.log.layout import Role
from eagerdbg.recorder.adapters.pytorch import presence
from eagerdbg.recorder.adapters.pytorch.guards import shielded
from eagerdbg.recorder.adapters.pytorch.members import local_tensor, tensors_in, version_of
from eagerdbg.recorder.adapters.pytorch.mode import RecordingMode
from eagerdbg.recorder.adapters.pytorch.optimizers import Trained
from eagerdbg.recorder.events import Kept
from eagerdbg.recorder.patches import replace_attribute
from eagerdbg.recorder.values import Measure
from eagerdbg.recorder.watch import Watcher

MAX_CALLS = 64  # Of top-level modules in one step.
MAX_SAVED_BYTES = 1 << 30
_MAX_FORMS = 1 << 12


@dataclass
class _ModelCall:
    """All that it takes to make a call of a top-level module again."""

    module: Any
    args: Any
    kwargs: Any
    stack: Stack
    versions: list[int]
    random_state: list[Any]
    autocast: list[tuple[str, Any]]
    output_gradients: dict[int, Any] = field(default_factory=dict)


class ModelWatcher:
    def __init__(self, mode: RecordingMode) -> None:
        self._mode = mode
        self._recorder = mode.recorder
        self._thread = threading.get_ident()
        self._calls: list[_ModelCall] = []
        self._losses: list[tuple[Any, Stack]] = []
        self._steps = Watcher(self._recorder)
        self._busy = False  # Inside a top-level module, a backward pass or the rerun.
        self._done = False
        self._measures: dict[Any, Measure] = {}

    def attach(self, undo: ExitStack) -> None:
        original, remember = torch.nn.Module._call_impl, shielded(self._recorder, self._remember)
        follow = shielded(self._recorder, _follow_gradients)

        @functools.wraps(original)
        def call(module: Any, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or self._busy or self._done or threading.get_ident() != self._thread:
                return original(module, *args, **kwargs)
            saved = remember(module, args, kwargs)
            self._busy = True
            try:
                result = original(module, *args, **kwargs)
            finally:
                self._busy = False
            if saved:
                follow(saved, result)
            return result

        replace_attribute(torch.nn.Module, "_call_impl", call, undo)
        self._recorder.on_step.append(self._calls.clear)

    def add_loss(self, loss: Any, stack: Stack) -> None:
        if not self._done and len(self._losses) < MAX_CALLS:
            self._losses.append((loss.detach(), stack))

    def check(self, trained: Trained, stack: Stack) -> None:
        """Call it with the parameters and gradients of an update that is about to be applied."""
        losses, self._losses = self._losses, []
        if self._done or not (losses or trained):
            return
        gradients = [gradient._values() if gradient.is_sparse else gradient for _, gradient in trained]
        if len(self._measures) > _MAX_FORMS:  # A sparse gradient has a new shape at every step.
            self._measures.clear()
        norms = self._norms(gradients)
        values = _numbers([loss for loss, _ in losses])
        if norms:
            self._steps.add_gradient_norms(norms)
        if values:
            self._steps.add_loss(values[-1])
        bad_losses = [each for each, value in zip(losses, values, strict=True) if not math.isfinite(value)]
        # A norm can overflow where the gradient does not.
        suspects = [gradient for gradient, norm in zip(gradients, norms, strict=True) if not math.isfinite(norm)]
        if bad_losses or not all(gradient.isfinite().all() for gradient in suspects):
            self._done = True
            self._record_again(bad_losses, trained, stack)

    def _norms(self, gradients: list[Any]) -> list[float]:
        """On the CPU the recorder's own reduction is the quickest; on a device, one launch for them all."""
        if not all(gradient.is_cpu for gradient in gradients):
            return _numbers([*torch._foreach_norm(gradients)])
        norms = []
        for gradient in gradients:
            form = gradient.shape, gradient.stride(), gradient.dtype
            if form not in self._measures:
                self._measures[form] = self._mode.tensors.backend.measure_for(gradient) or _any_norm
            norms.append(self._measures[form](gradient))
        return norms

    def _remember(self, module: Any, args: Any, kwargs: Any) -> _ModelCall | None:
        if not torch.is_grad_enabled() or torch._C._current_autograd_node() is not None:
            return None
        stack = self._recorder.stacks.capture(sys._getframe())
        self._recorder.steps.before_op(stack)
        if len(self._calls) >= MAX_CALLS or not (module._parameters or module._modules):
            return None
        inputs = tensors_in([args, kwargs])
        if any(tensor.requires_grad for tensor in inputs):
            args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
        versions = list(map(version_of, inputs))
        autocast = [
            (kind, torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)
        ]
        self._calls.append(_ModelCall(module, args, kwargs, stack, versions, _random_state(), autocast))
        return self._calls[-1]

    def _record_again(self, bad_losses: list[tuple[Any, Stack]], trained: Trained, stack: Stack) -> None:
        recorder, tensors = self._recorder, self._mode.tensors
        self._steps.record_this_step()
        awaited = recorder.breakpoints.awaits_fault if recorder.breakpoints else False
        if recorder.breakpoints:
            recorder.breakpoints.awaits_fault = False  # Not before the program's state is as it was.
        for call in self._calls:
            if _can_repeat(call):
                self._save(call)
                # What cannot be run again leaves the verdict unknown, and is no reason to stop the program.
                with (
                    suppress(Exception),
                    recorder.steps.frozen(),
                    _state_preserved(call.module),
                    recorder.stacks.called_from(sys._getframe(), call.stack),
                ):
                    self._repeat(call, loss_is_bad=bool(bad_losses))
        # If the rerun showed nothing, these are the damage, and their cause lies outside the trace.
        for loss, where in bad_losses:
            recorder.mark(tensors.operand(loss, where), Role.LOSS, where)
        self._mode.training.report_update(trained, stack)
        self._calls.clear()
        if recorder.breakpoints:
            recorder.breakpoints.awaits_fault = awaited
        recorder.look_for_fault()

    def _save(self, call: _ModelCall) -> None:
        """Keep the weights, the inputs and the random state in the trace."""
        tensors, room = self._mode.tensors, MAX_SAVED_BYTES // len(self._calls)
        inputs = tensors_in([call.args, call.kwargs])
        for tensor in inputs:
            tensors.enter(tensor, call.stack)
        for tensor in call.random_state:
            tensors.name(tensor, Role.BUFFER, self._recorder.definitions.text("<random state>"), call.stack)
        for tensor in map(
            local_tensor, [*call.random_state, *inputs, *call.module.state_dict(keep_vars=True).values()]
        ):
            array = None if tensor is None or tensor.nbytes > room else tensors.backend.to_numpy(tensor)
            if array is not None:
                room -= array.nbytes
                self._recorder.queue(Kept(tensors.operand(tensor, call.stack).id, array.copy()))
                self._recorder.drain()

    def _repeat(self, call: _ModelCall, loss_is_bad: bool) -> None:
        module = _without_communication(call.module)
        parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        gradients_are_finite = all(gradient.isfinite().all() for gradient in call.output_gradients.values())
        _set_random_state(call.random_state)
        with ExitStack() as context, self._mode.training.suspended(), torch.enable_grad():
            presence.install(self._mode)
            context.callback(presence.remove, self._mode)
            with ExitStack() as autocasts, torch._C._EnableTorchFunction():  # A default device works through that.
                for kind, dtype in call.autocast:
                    autocasts.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
                outputs = tensors_in(module(*call.args, **call.kwargs))
            tensors = self._mode.tensors
            if loss_is_bad:
                for position in call.output_gradients:
                    self._recorder.mark(tensors.operand(outputs[position], call.stack), Role.OUTPUT, call.stack)
            elif call.output_gradients and gradients_are_finite and parameters:
                used = [outputs[position] for position in call.output_gradients]
                found = torch.autograd.grad(used, parameters, [*call.output_gradients.values()], allow_unused=True)
                pairs = [pair for pair in zip(parameters, found, strict=True) if pair[1] is not None]
                self._mode.training.report_update(pairs, call.stack)


def _follow_gradients(call: _ModelCall, result: Any) -> None:
    for position, output in enumerate(tensors_in(result)):
        if output.grad_fn is not None:
            output.register_hook(functools.partial(_keep_gradient, call.output_gradients, position))


def _keep_gradient(gradients: dict[int, Any], position: int, gradient: Any) -> None:
    if gradient is not None:
        gradients[position] = gradient.detach()


def _any_norm(tensor: Any) -> float:
    return float(torch.linalg.vector_norm(tensor))


def _numbers(scalars: list[Any]) -> list[float]:
    """With one wait for the device, however many there are."""
    if all(each.is_cpu for each in scalars):
        return [each.item() for each in scalars]
    device = scalars[0].device
    numbers: list[float] = torch._C.TensorBase.tolist(
        torch.stack([each if each.device == device else each.to(device) for each in scalars])
    )
    return numbers


def _can_repeat(call: _ModelCall) -> bool:
    """Not if the inputs have been overwritten, or if the other ranks would have to take part."""
    if list(map(version_of, tensors_in([call.args, call.kwargs]))) != call.versions:
        return False
    kinds = [type(module) for module in _without_communication(call.module).modules()]
    sharded = any(type(parameter) is not torch.nn.Parameter for parameter in call.module.parameters())
    return not sharded and not any(
        word in kind.__name__ for kind in kinds for word in ("SyncBatchNorm", "FSDP", "Sharded")
    )


def _without_communication(module: Any) -> Any:
    return module.module if isinstance(module, torch.nn.parallel.DistributedDataParallel) else module


def _random_state() -> list[Any]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]


def _set_random_state(state: list[Any]) -> None:
    torch.set_rng_state(state[0])
    if len(state) > 1:
        torch.cuda.set_rng_state(state[1])


@contextmanager
def _state_preserved(model: Any) -> Iterator[None]:
    """The rerun works on copies of the buffers, and whatever it assigns to a module or draws at random is undone."""
    with ExitStack() as restore:
        restore.callback(_set_random_state, _random_state())
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        for module in model.modules():
            for members in (vars(module), module._buffers):
                restore.callback(_put_back, members, dict(members))
            module._buffers.update({name: each.clone() for name, each in module._buffers.items() if each is not None})
        yield


def _put_back(members: dict[str, Any], original: dict[str, Any]) -> None:
    members.clear()
    members.update(original)
