"""Eager tensors: each op runs at once, and goes on the tape, along which gradients are then found."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from eagerdbg.engine import observe
from eagerdbg.engine.context import changed, context
from eagerdbg.engine.errors import EngineError, GradientError, user_place
from eagerdbg.engine.observe import Cell, Parameter, execute, report_failure
from eagerdbg.engine.operand import Operand
from eagerdbg.engine.ops import Op, find_op, infer_for_arrays, pull_back
from eagerdbg.engine.shapes import Array, Attrs, Dims, DType, is_number, shape_of, to_array
from eagerdbg.engine.tape import Link, Step, ancestry


class Tensor(Operand):
    """An array whose elements never change: `assign` and `+=` give the tensor a new array."""

    __slots__ = ("__weakref__", "cell", "grad", "has_optimizer", "link", "name")

    def __init__(self, cell: Cell, link: Link | None = None) -> None:
        self.cell, self.link = cell, link
        self.name, self.has_optimizer = "", False
        self.grad: Tensor | None = None

    @property
    def shape(self) -> Dims:
        return self.cell.array.shape

    @property
    def dtype(self) -> DType:
        return self.cell.array.dtype

    @property
    def requires_grad(self) -> bool:
        return self.link is not None

    @property
    def is_parameter(self) -> bool:
        return self.link is not None and self.link.parameter is not None

    def apply(self, op: str, /, *operands: Any, **attrs: Any) -> "Tensor":
        return apply(op, *operands, **attrs)  # type: ignore[no-any-return]

    def compose(self, name: str, steps: Callable[[], "Tensor"]) -> "Tensor":
        try:
            return steps()
        except EngineError as error:
            place = f"{user_place()}: "
            raise EngineError(f"{place}{name}({shape_of(self.cell.array)}): {str(error).removeprefix(place)}") from None

    def numpy(self) -> Array:
        """A copy, which the caller may change."""
        return self._read().copy()

    def item(self) -> Any:
        if self.size != 1:
            raise EngineError(f"{user_place()}: {shape_of(self.cell.array)} is not a single number")
        return self._read().item()

    def tolist(self) -> Any:
        return self._read().tolist()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(self._read(), dtype)

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __str__(self) -> str:
        return str(self._read())

    def __repr__(self) -> str:
        return f"tensor({np.array2string(self._read(), separator=', ', prefix='tensor(')}, dtype={self.dtype})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and pickles hold the value, and neither the tape nor the observer's tag."""
        return (parameter, (self.cell.array, self.name)) if self.is_parameter else (tensor, (self.cell.array,))

    def _read(self) -> Array:
        if watching := observe.observer:
            watching.on_read(self.cell)
        return self.cell.array

    def assign(self, value: Any) -> "Tensor":
        """Takes on a new value of the same shape. A parameter stays a parameter, and no gradient flows through it."""
        if context.builder is not None:
            raise EngineError(f"{user_place()}: a computation cannot change a tensor; return the new value")
        new = value if isinstance(value, Tensor) else tensor(value, self.dtype)
        if new.shape != self.shape:
            raise EngineError(
                f"{user_place()}: cannot assign {shape_of(new.cell.array)} to {shape_of(self.cell.array)}"
            )
        if new.dtype != self.dtype:
            new = new.astype(self.dtype)
        elif new.is_parameter and not self.is_parameter:
            new = apply("identity", new)
        self.cell = new.cell
        if self.is_parameter:
            self._announce()
        else:
            self.link = new.link
        return self

    def _update(self, op: str, other: Any) -> "Tensor":
        if self.is_parameter and context.taping:
            raise EngineError(f"{user_place()}: change a parameter in place only under engine.no_grad()")
        result = apply(op, self, other)
        if self.dtype.kind != "f" and result.dtype.kind == "f":
            raise EngineError(f"{user_place()}: {op} gives {result.dtype}, which does not fit in {self.dtype}")
        return self.assign(result)

    def __iadd__(self, other: Any) -> "Tensor":  # type: ignore[misc, unused-ignore]
        return self._update("add", other)

    def __isub__(self, other: Any) -> "Tensor":  # type: ignore[misc, unused-ignore]
        return self._update("sub", other)

    def __imul__(self, other: Any) -> "Tensor":  # type: ignore[misc, unused-ignore]
        return self._update("mul", other)

    def __itruediv__(self, other: Any) -> "Tensor":  # type: ignore[misc, unused-ignore]
        return self._update("div", other)

    def as_parameter(self) -> Parameter:
        return Parameter(self.name, self.cell, None if self.grad is None else self.grad.cell, self.has_optimizer)

    def _announce(self) -> None:
        if watching := observe.observer:
            watching.on_parameter(self.as_parameter())

    def backward(self) -> None:
        """Adds this scalar's gradient to the `grad` of every parameter that it depends on."""
        if self.link is None:
            raise GradientError(f"{user_place()}: this tensor depends on no parameter")
        with changed(context, taping=False, phase="backward"):
            for link, gradient in backpropagate(self, ancestry(self.link)).items():
                if link.parameter is not None and (owner := link.parameter()) is not None:
                    owner.grad = Tensor(gradient.cell) if owner.grad is None else owner.grad + gradient
                    owner._announce()


def tensor(data: Any, dtype: DTypeLike | None = None) -> Tensor:
    """A tensor with a copy of the data. The dtype defaults to NumPy's choice."""
    cell = Cell(to_array(data, dtype))
    if watching := observe.observer:
        watching.on_input(cell)
    return Tensor(cell)


def parameter(data: Any, name: str = "", dtype: DTypeLike | None = None) -> Tensor:
    """A tensor to be trained: `backward` leaves its gradient in `grad`."""
    result = tensor(data, dtype)
    if result.dtype.kind != "f":
        raise GradientError(f"{user_place()}: a parameter must hold floats, not {result.dtype}")
    result.name = f"{context.module}.{name}" if name and context.module else name
    result.link = Link()
    result.link.parameter = weakref.ref(result)
    result._announce()
    return result


def apply(name: str, /, *operands: Any, **attrs: Any) -> Any:
    """Runs an op by name, or appends it to the computation that is being built or that an operand belongs to."""
    if context.builder is not None:
        return context.builder.op(name, *operands, **attrs)
    for operand in operands:
        if type(operand) is not Tensor and isinstance(operand, Operand):
            return operand.apply(name, *operands, **attrs)
    try:
        op = find_op(name)
        cells = _cells(op, operands)
        try:
            shape, canonical = infer_for_arrays(op, [cell.array for cell in cells], attrs)
        except EngineError as error:
            report_failure(name, cells, attrs, error, None)
            raise
        result, token = execute(op, cells, canonical, shape)
    except EngineError as error:
        raise EngineError(f"{user_place()}: {error}") from None
    return Tensor(result, None if name == "detach" else taped(op, operands, cells, canonical, result, token))


def taped(
    op: Op, operands: Sequence[Any], cells: Sequence[Cell], attrs: Attrs, result: Cell, token: Any
) -> Link | None:
    """The result's place on the tape, if a gradient can flow through it."""
    if context.taping and result.array.dtype.kind == "f":
        parents = [operand.link if type(operand) is Tensor else None for operand in operands]
        if any(parents):
            return Link(Step(op, cells, attrs, result, token, context.module), parents)
    return None


def _cells(op: Op, operands: Sequence[Any]) -> list[Cell]:
    """Python numbers come second, since they take their dtype from the others."""
    cells: list[Any] = [x.cell if type(x) is Tensor else None if is_number(x) else tensor(x).cell for x in operands]
    if None in cells:
        dtypes = [None if cell is None else cell.array.dtype for cell in cells]
        for position, operand in enumerate(operands):
            if cells[position] is None:
                cells[position] = Cell(op.number_operand(operand, position, dtypes), number=operand)
    return cells


def backpropagate(loss: Tensor, links: Sequence[Link], stops: Iterable[Link] = ()) -> dict[Link, Tensor]:
    """Walks `links`, latest first, and returns the gradients that arrive at parameters and at `stops`."""
    if loss.size != 1 or loss.dtype.kind != "f":
        raise GradientError(f"{user_place()}: only a float scalar has a gradient, not {shape_of(loss.cell.array)}")
    if loss.link is None:
        return {}
    if watching := observe.observer:
        watching.on_loss(loss.cell)
    wanted_links, kept = set(links), set(stops)
    with changed(context, phase="backward", module=context.module, forward=None):
        gradients = {loss.link: apply("seed", Tensor(loss.cell))}
        for link in links:
            if link.step is None or link in kept or link not in gradients:
                continue
            op, cells, attrs, result, token, module = link.step
            context.forward, context.module = token, module
            wanted = [parent in wanted_links for parent in link.parents]
            operands = list(map(Tensor, cells, link.parents))
            found = pull_back(op, wanted, gradients.pop(link), Tensor(result, link), operands, attrs)
            for parent, gradient in zip(link.parents, found, strict=True):
                if parent is not None and gradient is not None:
                    gradients[parent] = gradients[parent] + gradient if parent in gradients else gradient
    return gradients
