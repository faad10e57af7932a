"""Writes a computation down op by op. Errors wait until `build()`, and point at the line of the failing op."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any

from numpy.typing import DTypeLike

from eagerdbg.engine import functions
from eagerdbg.engine.context import changed, context
from eagerdbg.engine.errors import BuildError, EngineError, user_frame
from eagerdbg.engine.graph import (
    NO_ATTRS,
    Computation,
    Instruction,
    Metadata,
    Sharding,
    Signature,
    VersionedHandle,
    missing_parameter,
)
from eagerdbg.engine.operand import Axis
from eagerdbg.engine.ops import OPS
from eagerdbg.engine.shapes import (
    AnyShape,
    Array,
    Attrs,
    Shape,
    checked_shape,
    is_number,
    number_array,
    shape_of,
    to_array,
)
from eagerdbg.engine.structure import first_argument, infer_instruction, parameter_attrs
from eagerdbg.engine.tracker import Tracker
from eagerdbg.engine.value import Value

Callee = int | VersionedHandle
_Stamp = tuple[Metadata, Sharding | None]
_NO_METADATA = Metadata()
_shared_metadata = lru_cache(maxsize=4096)(Metadata)


class Builder:
    """Besides the methods here it has one for each of the engine's functions: `builder.add(x, y)`, and so on."""

    def __init__(self, tracker: Tracker, name: str, *, fail_fast: bool = False) -> None:
        self.tracker, self.name, self.fail_fast = tracker, name, fail_fast
        self.first_error: BuildError | None = None
        self.current_metadata: Metadata | None = None
        self.current_sharding: Sharding | None = None
        self.current_forward: int | None = None  # The position of the op that is being differentiated.
        self._computation: Computation | None = None
        self._parent: Builder | None = None
        self._result: Value | None = None

    def __getattr__(self, name: str) -> Callable[..., Value]:
        function: Any = getattr(functions, name, None)
        if name.startswith("_") or getattr(function, "__module__", None) != functions.__name__:
            raise AttributeError(f"a builder has no op {name!r}")

        def method(*arguments: Any, **attrs: Any) -> Value:
            with changed(context, builder=self):
                return self.guarded(lambda: function(*arguments, **attrs))

        return method

    @property
    def computation(self) -> Computation:
        """Registered with the tracker when the first op needs it."""
        if self._computation is None:
            self._computation = self.tracker.resolve(self.tracker.new_computation(self.name))
        return self._computation

    def sub_builder(self, name: str) -> "Builder":
        child = Builder(self.tracker, name, fail_fast=self.fail_fast)
        child._parent = self
        return child

    def parameter(self, number: int, shape: AnyShape, name: str = "") -> Value:
        def declare() -> Value:
            return self._leaf("parameter", parameter_attrs(self._computation, number, name), checked_shape(shape))

        return self.guarded(declare)

    def constant(self, data: Any, dtype: DTypeLike | None = None) -> Value:
        return self.guarded(lambda: self._constant(to_array(data, dtype)), "constant: ")

    def op(self, name: str, /, *operands: Any, **attrs: Any) -> Value:
        """Appends any op of the table by name. Arrays and numbers among the operands become constants."""
        return self.guarded(lambda: self._add(name, operands, attrs))

    def tuple(self, *elements: Any) -> Value:
        return self.op("tuple", *elements)

    def get_element(self, value: Value, index: int) -> Value:
        return self.op("get_element", value, index=index)

    def call(self, computation: Callee, *arguments: Any) -> Value:
        return self.guarded(lambda: self._add("call", arguments, {}, [computation]))

    def map(self, computation: Callee, *arrays: Any) -> Value:
        return self.guarded(lambda: self._add("map", arrays, {}, [computation]))

    def reduce(self, computation: Callee, array: Any, initial: Any, axis: Axis = None) -> Value:
        return self.guarded(lambda: self._add("reduce", (array, initial), {"axis": axis}, [computation]))

    def while_loop(self, test: Callee, body: Callee, state: Any) -> Value:
        return self.guarded(lambda: self._add("while_loop", (state,), {}, [test, body]))

    def cond(self, predicate: Any, if_true: Callee, if_false: Callee, *arguments: Any) -> Value:
        return self.guarded(lambda: self._add("cond", (predicate, *arguments), {}, [if_true, if_false]))

    def shape_of(self, value: Value) -> AnyShape:
        """Raises for an invalid value, which has no shape."""
        if not value.valid:
            value.builder.check()
        if value.builder is not self:
            raise BuildError.here(f"the value belongs to the builder {value.builder.name!r}, not to {self.name!r}")
        return value.full_shape

    def set_result(self, value: Value) -> None:
        self._result = self.op("result", value)

    def set_metadata(self, op_type: str = "", name: str = "", source_file: str = "", source_line: int = 0) -> None:
        """Stamps the ops that follow. Without a source file each gets the line that adds it."""
        self.current_metadata = Metadata(op_type, name, source_file, source_line)

    def clear_metadata(self) -> None:
        self.current_metadata = None

    def metadata(
        self, op_type: str = "", name: str = "", source_file: str = "", source_line: int = 0
    ) -> AbstractContextManager[None]:
        return changed(self, current_metadata=Metadata(op_type, name, source_file, source_line))

    def set_sharding(self, sharding: Sharding | str) -> None:
        self.current_sharding = _as_sharding(sharding)

    def clear_sharding(self) -> None:
        self.current_sharding = None

    def sharding(self, sharding: Sharding | str) -> AbstractContextManager[None]:
        return changed(self, current_sharding=_as_sharding(sharding))

    def build(self) -> VersionedHandle:
        """The computation as it stands. The builder may go on to extend it."""
        if self.first_error is None and self._computation is None:
            self._fail(BuildError.here(f"the computation {self.name!r} has no ops"))
        self.check()
        gap = missing_parameter(self.computation.parameter_numbers)
        if gap is not None:
            self._fail(BuildError.here(f"the computation {self.name!r} has no parameter {gap}, but has later ones"))
        if self._result is not None and self._result.position != self.computation.version - 1:
            self.set_result(self._result)
        self._result = None
        self.check()
        return VersionedHandle(self.computation.handle, self.computation.version)

    def check(self) -> None:
        if self.first_error is not None:
            raise self.first_error

    def guarded(self, add: Callable[[], Value], label: str = "") -> Value:
        """Calls `add` unless an op has failed already, and keeps its error for `build()`."""
        if self.first_error is None:
            try:
                return add()
            except BuildError:
                raise
            except EngineError as error:
                self._fail(BuildError.here(f"{label}{error}"))
        if self.fail_fast:
            self.check()
        return Value(self)

    def _fail(self, error: BuildError) -> None:
        if self.first_error is None:
            self.first_error = error
            if self._parent is not None:
                self._parent._fail(BuildError(f"in {self.name}: {error.cause}", error.file, error.line, error.stack))

    def _add(self, op: str, operands: Sequence[Any], attrs: Attrs, computations: Sequence[Callee] = ()) -> Value:
        """Checks everything before it appends anything, so that a failing op leaves no constants behind."""
        callees = tuple(map(self.tracker.pin, computations))
        signatures = [self.tracker.signature(callee) for callee in callees]
        inputs = [operand if is_number(operand) else self._lift(op, operand) for operand in operands]
        if any(map(is_number, inputs)):
            inputs = _with_typed_numbers(op, inputs, signatures)
        shape, attrs = infer_instruction(op, tuple(map(_full_shape, inputs)), attrs, signatures)
        positions = tuple((x if isinstance(x, Value) else self._constant(x)).position for x in inputs)
        instruction = Instruction(op, positions, attrs, shape, *self._stamp(), callees, None, self.current_forward)
        return Value(self, self.computation.append(instruction, signatures), shape)

    def _lift(self, op: str, operand: Any) -> Any:
        if not isinstance(operand, Value):
            return to_array(operand)
        if operand.builder is not self:
            raise EngineError(f"{op}: an operand belongs to another builder, {operand.builder.name!r}")
        return operand

    def _constant(self, literal: Array) -> Value:
        literal.setflags(write=False)
        return self._leaf("constant", NO_ATTRS, shape_of(literal), literal)

    def _leaf(self, op: str, attrs: Attrs, shape: AnyShape, literal: Array | None = None) -> Value:
        instruction = Instruction(op, (), attrs, shape, *self._stamp(), (), literal, self.current_forward)
        return Value(self, self.computation.append(instruction), shape)

    def _stamp(self) -> _Stamp:
        metadata = self.current_metadata
        if metadata is None or not metadata.source_file:
            frame, given = user_frame(), metadata or _NO_METADATA
            file, line = frame.f_code.co_filename, frame.f_lineno
            metadata = _shared_metadata(given.op_type, given.name, file, line, context.module, given.phase)
        return metadata, self.current_sharding


def _full_shape(operand: Value | Array) -> AnyShape:
    return operand.full_shape if isinstance(operand, Value) else shape_of(operand)


def _with_typed_numbers(op: str, inputs: list[Any], callees: Sequence[Signature]) -> list[Any]:
    """A Python number takes its dtype from the operands beside it, or from the parameter that receives it."""
    shapes = [None if is_number(each) else _full_shape(each) for each in inputs]
    dtypes = [shape.dtype if isinstance(shape, Shape) else None for shape in shapes]

    def typed(position: int, number: float) -> Array:
        if op in OPS:
            return OPS[op].number_operand(number, position, dtypes)
        receiver = None
        if op == "reduce":
            receiver = shapes[0]
        elif callees:
            receiver = callees[0].parameters.get(position - first_argument(op))
        return number_array(number, [receiver.dtype] if isinstance(receiver, Shape) else [])

    return [typed(position, each) if is_number(each) else each for position, each in enumerate(inputs)]


def _as_sharding(sharding: Sharding | str) -> Sharding:
    return Sharding((sharding,)) if isinstance(sharding, str) else sharding
