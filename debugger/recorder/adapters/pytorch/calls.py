"""Finds the call of an op: all that repeats whenever the same place runs it with the same arguments."""

from collections import Counter, defaultdict, deque
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from eagerdbg.log.entries import Site, Stack, Text
from eagerdbg.recorder.adapters.pytorch import places
from eagerdbg.recorder.adapters.pytorch.arguments import name_arguments
from eagerdbg.recorder.adapters.pytorch.ops import Op
from eagerdbg.recorder.adapters.pytorch.training import Observer, Training
from eagerdbg.recorder.events import Call, Execution
from eagerdbg.recorder.recorder import Recorder
from eagerdbg.recorder.tensors import Effect
from eagerdbg.vocabulary import common_name

# A site's first few sets of arguments are remembered for good. Others, such as Adam's step size, come and go.
_LASTING_VARIANTS = 8
_PASSING_VARIANTS = {"data": 1024, "forward": 1024, "backward": 1024, "optimizer": 32}
_AccumulateGrad = torch._C._functions.AccumulateGrad

Known = tuple[Call, Observer | None]  # With what else to do after each execution.


class Context(NamedTuple):
    """What decides an op's site. The mode puts these fields into a call's key."""

    op: Op
    stack: Stack
    differentiable: bool
    updating: bool
    # In a backward pass:
    node_type: type | None = None
    forward_site: Site | None = None
    grad_enabled: bool = False


def unrecorded(execution: Execution) -> None:
    """Marks the copy by which gloo delivers a collective's result. It would hide where that came from."""


class Calls:
    """Those of one thread."""

    def __init__(self, recorder: Recorder, training: Training, thread: str) -> None:
        self.known: dict[tuple[Any, ...], Known] = {}  # By signature, then context, then the names of the keywords.
        self._recorder = recorder
        self._training = training
        self.thread = thread
        self._places = places.Places()
        self._sites: dict[tuple[Any, ...], tuple[Site, Observer | None]] = {}  # By context.
        self._arguments = lru_cache(maxsize=1 << 10)(self._describe_arguments)  # Layers share them.
        self._variants: Counter[Site] = Counter()
        self._passing: defaultdict[str, deque[tuple[Any, ...]]] = defaultdict(deque)

    def add(self, key: tuple[Any, ...], argument_count: int, keywords: tuple[str, ...], node: Any) -> Known:
        signature, context = key[:argument_count], key[argument_count : len(key) - len(keywords)]
        if context not in self._sites:
            self._sites[context] = self._describe(Context(*context), node)
        site, observer = self._sites[context]
        arguments = self._arguments(context[0], signature, keywords)
        call = self._recorder.definitions.call_with(site, *arguments)
        self.known[key] = call, observer
        self._variants[site] += 1
        if self._variants[site] > _LASTING_VARIANTS:
            passing = self._passing[site.phase]
            passing.append(key)
            if len(passing) > _PASSING_VARIANTS[site.phase]:
                self.known.pop(passing.popleft(), None)
        return call, observer

    def _describe_arguments(self, op: Op, signature: tuple[Any, ...], keywords: tuple[str, ...]) -> tuple[Text, int]:
        return self._recorder.definitions.arguments(name_arguments(op, signature, keywords))

    def _describe(self, context: Context, node: Any) -> tuple[Site, Observer | None]:
        place, name = self._places.of(context.stack), common_name(context.op.name)
        phase = _phase(context, place)
        forward_stack, derivative = None, ""
        if node is not None and phase == "backward" and not place.in_hook:
            forward_stack = context.forward_site and self._forward_stack(context.forward_site, place)
            derivative = node.name()
        site = self._recorder.definitions.site(
            context.op.name, phase, context.stack, forward_stack, derivative, "", self.thread, context.differentiable
        )
        if place.in_collective and name == "copy":
            return site, unrecorded
        accumulated = self._training.accumulated if context.node_type is _AccumulateGrad else None
        return site, self._training.observer_for(name, phase) or accumulated

    def _forward_stack(self, forward: Site, place: places.Place) -> Stack:
        stack = forward.forward_stack or forward.stack  # A second derivative belongs to the same line as the first.
        frames = places.frames_outside_function(stack) if place.in_custom_function else None
        return stack if frames is None else self._recorder.stacks.make(frames, module=stack.module)


def _phase(context: Context, place: places.Place) -> str:
    if context.node_type is not None:
        return "forward" if context.grad_enabled and place.in_checkpoint else "backward"
    if context.updating:
        return "optimizer"
    if place.in_backward:
        return "backward"
    enters_outside_model = context.op.effect is Effect.ENTERS and not context.stack.module
    return "data" if place.in_data_loader or enters_outside_model else "forward"
