"""What a builder gives for each op: a place in its computation, with the operators of a tensor."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from eagerdbg.engine.context import context
from eagerdbg.engine.errors import BuildError, EngineError
from eagerdbg.engine.graph import (
    VersionedHandle,
)
from eagerdbg.engine.operand import Operand
from eagerdbg.engine.shapes import (
    FLOAT32,
    AnyShape,
    Array,
    Dims,
    DType,
    Shape,
)

if TYPE_CHECKING:
    from eagerdbg.engine.builder import Builder

_STAND_IN = Shape((), FLOAT32)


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
        raise BuildError.here("a value has no truth until its computation runs; use where, cond or while_loop")

    def item(self) -> float:
        raise BuildError.here("a value has no elements until its computation runs; return it instead")

    __float__ = numpy = item

    def __array__(self, *_: Any, **__: Any) -> Array:
        raise EngineError("a value has no elements until its computation runs")

    def __repr__(self) -> str:
        return f"<{self.builder.name}%{self.position} {self.full_shape}>" if self.valid else "<invalid value>"
