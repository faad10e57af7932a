"""`computation`: turns a Python function into a tracked computation."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from eagerdbg.engine.builder import Builder
from eagerdbg.engine.context import changed, context
from eagerdbg.engine.eager import Tensor, taped, tensor
from eagerdbg.engine.errors import EngineError, user_place
from eagerdbg.engine.executor import Executable
from eagerdbg.engine.gradients import Reverser
from eagerdbg.engine.graph import NO_ATTRS, VersionedHandle
from eagerdbg.engine.operand import Operand
from eagerdbg.engine.ops import OPS, Op
from eagerdbg.engine.shapes import Attrs, Path, Shape, leaves, shape_of
from eagerdbg.engine.tracker import Config, Tracker
from eagerdbg.engine.transforms import Function
from eagerdbg.engine.tree import tree_leaves, tree_like, tree_map
from eagerdbg.engine.value import Value

default_tracker = Tracker()


class _Tracer(Builder):
    """Makes a parameter of each tensor that the function reaches on its own, so that later runs see its updates."""

    def __init__(self, tracker: Tracker, name: str) -> None:
        super().__init__(tracker, name, fail_fast=True)
        self.captured: dict[Tensor, Value] = {}

    def next_parameter(self, shape: Shape, name: str = "") -> Value:
        return self.parameter(len(self.computation.parameter_numbers), shape, name)

    def _lift(self, op: str, operand: Any) -> Any:
        lifted = self._capture(operand) if isinstance(operand, Tensor) else super()._lift(op, operand)
        if context.taping or not isinstance(lifted, Value) or not isinstance(lifted.full_shape, Shape):
            return lifted
        with changed(context, taping=True):  # The function is inside `no_grad`.
            return lifted.detach()

    def _capture(self, outside: Tensor) -> Value:
        if outside not in self.captured:
            with changed(self, current_forward=None):
                self.captured[outside] = self.next_parameter(shape_of(outside.cell.array), outside.name)
        return self.captured[outside]


class _Runner:
    """Runs one built computation on eager tensors, and puts the run on the tape."""

    def __init__(self, tracker: Tracker, handle: VersionedHandle, config: Config | None) -> None:
        self._tracker, self.handle, self._config = tracker, handle, config
        self._pullbacks: dict[VersionedHandle, _Runner] = {}
        self._reverser = Reverser(tracker)
        signature = tracker.signature(handle)
        self._ops = [  # One for each result. The tape reads only its name and gradient.
            Op(signature.name, OPS["identity"].kernel, OPS["identity"].rule, functools.partial(self._gradient, path))
            for path, _ in leaves(signature.result)
        ]

    @functools.cached_property
    def _executable(self) -> Executable:
        return Executable(self._tracker.lower(self.handle, self._config))

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        cells = [each.cell for each in inputs]
        results, token = self._executable.run_cells(cells)
        pairs = zip(self._ops, tree_leaves(results), strict=True)
        return [Tensor(cell, taped(op, inputs, cells, NO_ATTRS, cell, token)) for op, cell in pairs]

    def _gradient(
        self, path: Path, wanted: Sequence[bool], g: Tensor, out: Tensor, operands: Sequence[Tensor], attrs: Attrs
    ) -> list[Tensor | None]:
        slots = [(number, ()) for number, want in enumerate(wanted) if want]
        back, reached = self._reverser.pullback(self.handle, [path], slots)
        if back not in self._pullbacks:
            self._pullbacks[back] = _Runner(self._tracker, back, self._config)
        found = dict(zip(slots, self._pullbacks[back]([*operands, g]), strict=True))
        return [found[number, ()] if (number, ()) in reached else None for number in range(len(operands))]


class _Trace(NamedTuple):
    runner: _Runner
    captured: list[Tensor]  # They follow the arguments' arrays among its parameters.
    outline: Any  # The containers of the function's result.


class TrackedFunction:
    """Traced once for each combination of argument shapes and other argument values, then run as one computation."""

    def __init__(self, function: Function, name: str, tracker: Tracker, config: Config | None) -> None:
        functools.update_wrapper(self, function)
        self.tracker, self._function, self._name, self._config = tracker, function, name, config
        self._traces: dict[Any, _Trace] = {}

    def __get__(self, instance: object, owner: type) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        arrays = [leaf for leaf in tree_leaves((arguments, named)) if _is_array(leaf)]
        builder = context.builder or next((x.builder for x in arrays if isinstance(x, Value)), None)
        if builder is not None and builder.tracker is not self.tracker:
            return self._function(*arguments, **named)
        runner, captured, outline = self._trace(arguments, named)
        if builder is None:
            return tree_like(outline, runner([x if isinstance(x, Tensor) else tensor(x) for x in (*arrays, *captured)]))
        result = builder.call(runner.handle, *arrays, *captured)
        return tree_like(outline, [result] if isinstance(result.full_shape, Shape) else result)

    def build(self, *arguments: Any, **named: Any) -> VersionedHandle:
        """The computation for these arguments. Its parameters are their arrays, then the tensors that it captures."""
        return self._trace(arguments, named).runner.handle

    def _trace(self, arguments: Any, named: Any) -> _Trace:
        given = (arguments, named)
        facts = (Shape(x.shape, x.dtype) if _is_array(x) else (type(x), x) for x in tree_leaves(given))
        key = (context.module, repr(_outline(given)), *facts)
        try:
            known = self._traces.get(key)
        except TypeError as error:
            raise EngineError(f"{user_place()}: an argument of {self._name} is no array, and has an {error}") from None
        return known or self._traces.setdefault(key, self._new_trace(given))

    def _new_trace(self, given: Any) -> _Trace:
        tracer = _Tracer(self.tracker, self._name)

        def stand_in(leaf: Any) -> Any:
            return tracer.next_parameter(Shape(leaf.shape, leaf.dtype)) if _is_array(leaf) else leaf

        with changed(context, builder=tracer, taping=True):
            arguments, named = tree_map(stand_in, given)
            result = self._function(*arguments, **named)
            results = tree_leaves(result)
            if not results or any(each is None for each in results):
                raise EngineError(f"{user_place()}: {self._name} must return tensors")
            tracer.set_result(results[0] if len(results) == 1 else tracer.tuple(*results))
        return _Trace(_Runner(self.tracker, tracer.build(), self._config), list(tracer.captured), _outline(result))


def _outline(tree: Any) -> Any:
    return tree_map(lambda _: 0, tree)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, Operand | np.ndarray | np.generic)


def computation(
    function: Function | None = None, *, name: str = "", tracker: Tracker | None = None, config: Config | None = None
) -> Any:
    """Decorates a function so that it runs as one tracked computation, in a planned arena."""

    def decorate(function: Function) -> TrackedFunction:
        label = name or getattr(function, "__name__", type(function).__name__)
        return TrackedFunction(function, label, tracker or default_tracker, config)

    return decorate if function is None else decorate(function)
