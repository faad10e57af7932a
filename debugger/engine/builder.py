"""Writes a computation down op by op. Errors wait until `build()`, and point at the line of the failing op."""

import traceback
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
from eagerdbg.engine.operand import Axis, Operand
from eagerdbg.engine.ops import OPS
from eagerdbg.engine.shapes import (
    FLOAT32,
    AnyShape,
    Array,
    Attrs,
    Dims,
    DType,
    Shape,
    checked_shape,
    is_number,
    number_array,
    shape_of,
    to_array,
)
from eagerdbg.engine.structure import infer_instruction, parameter_attrs
from eagerdbg.engine.tracker import Tracker

Callee = int | VersionedHandle
Stamp = tuple[Metadata, Sharding | None]
_STAND_IN = Shape((), FLOAT32)
_NO_METADATA = Metadata()
_shared_metadata = lru_cache(maxsize=4096)(Metadata)


class Value(Operand):
    """The result of one instruction. An invalid one looks like a float32 scalar, so that code using it goes on."""

    __slots__ = ("builder", "full_shape", "position")

    def __init__(self, builder: "Builder", position: int = -1, full_shape: AnyShape = _STAND_IN) -> None:
        self.builder, self.position, self.full_shape = builder, position, full_shape

    @property
    def valid(self) -> bool:
        return self.position >= 0

    @property
    def shape(self) -> Dims:
        return self._array_shape().dims

    @property
    def dtype(self) -> DType:
        return self._array_shape().dtype

    def _array_shape(self) -> Shape:
        if not isinstance(self.full_shape, Shape):
            raise EngineError(f"the value is a tuple, {self.full_shape}")
        return self.full_shape

    def apply(self, op: str, /, *operands: Any, **attrs: Any) -> "Value":
        builder: Builder = context.builder or self.builder
        return builder.op(op, *operands, **attrs)

    def compose(self, name: str, steps: Callable[[], "Value"]) -> "Value":
        return self.builder.guarded(steps, f"{name}({self.full_shape}): ")

    def prefix(self) -> VersionedHandle:
        if not self.valid:
            self.builder.check()
        return VersionedHandle(self.builder.computation.handle, self.position + 1)

    def __getitem__(self, key: Any) -> "Value":
        return super().__getitem__(key) if isinstance(self.full_shape, Shape) else self.builder.get_element(self, key)

    def __len__(self) -> int:
        self.builder.check()  # No length can stand in for an unknown one.
        return super().__len__() if isinstance(self.full_shape, Shape) else len(self.full_shape)

    def __bool__(self) -> bool:
        raise _error("a value has no truth until its computation runs; use where, cond or while_loop")

    def item(self) -> float:
        raise _error("a value has no elements until its computation runs; return it instead")

    __float__ = numpy = item

    def __array__(self, *_: Any, **__: Any) -> Array:
        raise EngineError("a value has no elements until its computation runs")

    def __repr__(self) -> str:
        return f"<{self.builder.name}%{self.position} {self.full_shape}>" if self.valid else "<invalid value>"


def _error(cause: str) -> BuildError:
    frame = user_frame()
    return BuildError(cause, frame.f_code.co_filename, frame.f_lineno, traceback.extract_stack(frame))


class Builder:
    """Besides the methods here it has one for each of the engine's functions: `builder.add(x, y)`, and so on."""

    def __init__(self, tracker: Tracker, name: str, *, fail_fast: bool = False) -> None:
        self.tracker, self.name, self.fail_fast = tracker, name, fail_fast
        self.first_error: BuildError | None = None
        self.current_metadata: Metadata | None = None
        self.current_sharding: Sharding | None = None
        self.current_forward: int | None = None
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
            raise _error(f"the value belongs to the builder {value.builder.name!r}, not to {self.name!r}")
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
            self._fail(_error(f"the computation {self.name!r} has no ops"))
        self.check()
        gap = missing_parameter(self.computation.parameter_numbers)
        if gap is not None:
            self._fail(_error(f"the computation {self.name!r} has no parameter {gap}, but has later ones"))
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
                self._fail(_error(f"{label}{error}"))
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

    def _stamp(self) -> Stamp:
        metadata = self.current_metadata
        if metadata is None or not metadata.source_file:
            frame, (op_type, name, *_, phase) = user_frame(), metadata or _NO_METADATA
            metadata = _shared_metadata(op_type, name, frame.f_code.co_filename, frame.f_lineno, context.module, phase)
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
        receiver = callees[0].parameters.get(position - (op == "cond")) if callees else None
        receiver = shapes[0] if op == "reduce" else receiver
        return number_array(number, [receiver.dtype] if isinstance(receiver, Shape) else [])

    return [typed(position, each) if is_number(each) else each for position, each in enumerate(inputs)]


def _as_sharding(sharding: Sharding | str) -> Sharding:
    return Sharding((sharding,)) if isinstance(sharding, str) else sharding
