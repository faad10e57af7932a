"""What an op is: a NumPy kernel, a shape rule and a gradient."""

import difflib
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from types import MappingProxyType
from typing import Any, TypeVar

import numpy as np

from eagerdbg.engine.errors import EngineError, GradientError
from eagerdbg.engine.operand import Operand
from eagerdbg.engine.shapes import FLOAT16, FLOAT32, FLOAT64, Array, Attrs, Dims, DType, Shape, number_array, shape_of

T = TypeVar("T", bound=Operand)
Inferred = tuple[Shape, Attrs]
Kernel = Callable[..., Any]
Gradient = Callable[[Sequence[bool], Any, Any, Sequence[Any], Attrs], Sequence[Any]]


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    # (out, *arrays, **attrs) fills `out`. A view's kernel is (array, **attrs) and returns the view.
    kernel: Kernel
    # (*shapes, **attrs) gives the result's shape and the attributes in their one canonical spelling.
    rule: Callable[..., Inferred]
    # (wanted, gradient of the result, result, operands, attrs) gives a gradient or None for each operand.
    gradient: Gradient | None = None
    view: bool = False
    commutative: bool = False
    scratch: bool = False  # The kernel takes `scratch=`, an array like its first operand in the working dtype.
    promoted_from: int | None = 0  # The operands from here on lend their dtype to Python numbers among them.

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.rule)

    @cached_property
    def attributes(self) -> tuple[str, ...]:
        return tuple(name for name, each in self.signature.parameters.items() if each.kind is each.KEYWORD_ONLY)

    def number_operand(self, number: float, position: int, dtypes: Sequence[DType | None]) -> Array:
        """A Python number as the operand at `position`. In `dtypes`, None stands for a number."""
        first = len(dtypes) if self.promoted_from is None or position < self.promoted_from else self.promoted_from
        return _number(repr(number), number, tuple([dtype for dtype in dtypes[first:] if dtype is not None]))

    def scratch_shape(self, operand: Shape, result: Shape) -> Shape:
        return Shape(operand.dims, working_dtype(result.dtype))

    def compute(
        self, arrays: Sequence[Array], attrs: Attrs, shape: Shape, out: Array | None, scratch: Array | None = None
    ) -> Array:
        """The result, in `out` if there is one. NaN and infinities arise silently."""
        if self.view:
            view: Array = self.kernel(*arrays, **attrs)
            if out is None:
                return view
            np.copyto(out, view)
            return out
        if out is None:
            out = np.empty(*shape)
        if self.scratch:
            scratch = np.empty(arrays[0].shape, working_dtype(shape.dtype)) if scratch is None else scratch
            attrs = {**attrs, "scratch": scratch}
        try:
            with np.errstate(all="ignore"):
                self.kernel(out, *arrays, **attrs)
        except (IndexError, ValueError) as error:  # What only the values reveal, such as an index out of range.
            raise EngineError(f"{self.name}: {error}") from None
        return out


@lru_cache(maxsize=1024)
def _number(spelling: str, number: float, beside: tuple[DType, ...]) -> Array:
    """The spelling keeps 1 and 1.0, and 0.0 and -0.0, apart in the cache."""
    array = number_array(number, beside)
    array.setflags(write=False)
    return array


OPS: dict[str, Op] = {}


def define(name: str, kernel: Kernel, rule: Callable[..., Inferred], gradient: Gradient | None, **traits: Any) -> None:
    OPS[name] = Op(name, kernel, rule, gradient, **traits)


def find_op(name: str) -> Op:
    if name not in OPS:
        close = difflib.get_close_matches(name, OPS, n=1)
        raise EngineError(f"there is no op {name!r}" + (f"; did you mean {close[0]!r}?" if close else ""))
    return OPS[name]


def infer(op: Op, shapes: tuple[Any, ...], attrs: Attrs) -> Inferred:
    """The result's shape and the canonical attributes, or an error that names the op and the operand shapes."""
    try:
        return _infer(op, shapes, *attrs.items())
    except TypeError:  # An attribute given as a list cannot be a key of the cache.
        return _infer.__wrapped__(op, shapes, *attrs.items())


def infer_for_arrays(op: Op, arrays: Sequence[Array], attrs: Attrs) -> Inferred:
    """`infer` for eager ops, whose cost is mostly overhead: it makes no Shape until the cache misses."""
    try:
        return _infer_plain(op, tuple([(array.shape, array.dtype) for array in arrays]), *attrs.items())
    except TypeError:
        return infer(op, tuple(map(shape_of, arrays)), attrs)


@lru_cache(maxsize=4096)
def _infer_plain(op: Op, shapes: tuple[tuple[Dims, DType], ...], *attrs: tuple[str, Any]) -> Inferred:
    return _infer(op, tuple(map(Shape._make, shapes)), *attrs)


@lru_cache(maxsize=4096)
def _infer(op: Op, shapes: tuple[Any, ...], *attrs: tuple[str, Any]) -> Inferred:
    try:
        if not all(isinstance(shape, Shape) for shape in shapes):
            raise EngineError("an operand is a tuple")
        op.signature.bind(*shapes, **dict(attrs))
        shape, canonical = op.rule(*shapes, **dict(attrs))
    except (EngineError, TypeError, ValueError) as error:
        raise EngineError(f"{op.name}({', '.join(map(str, shapes))}): {error}") from None
    return shape, MappingProxyType(canonical)


def per_operand(*rules: Callable[..., Any] | None) -> Gradient:
    """One rule `(g, out, *operands, **attrs)` for each leading operand. None means that no gradient flows there."""

    def gradient(wanted: Sequence[bool], g: Any, out: Any, operands: Sequence[Any], attrs: Attrs) -> list[Any]:
        found = [
            rule(g, out, *operands, **attrs) if rule and want else None
            for rule, want in zip(rules, wanted, strict=False)
        ]
        return found + [None] * (len(operands) - len(found))

    return gradient


def pull_back(op: Op, wanted: Sequence[bool], g: T, out: T, operands: Sequence[T], attrs: Attrs) -> list[T | None]:
    """The gradients of the wanted operands, each with its operand's shape and dtype."""
    if op.gradient is None:
        raise GradientError(f"{op.name} has no gradient rule")
    found = op.gradient(wanted, g, out, operands, attrs)
    return [None if each is None else _fitted(each, operand) for each, operand in zip(found, operands, strict=True)]


def _fitted(g: T, operand: T) -> T:
    """Undoes broadcasting and promotion."""
    dims = operand.shape
    if g.shape != dims:
        if extra := g.ndim - len(dims):
            g = g.sum(tuple(range(extra)))
        if stretched := tuple(axis for axis, size in enumerate(dims) if size != g.shape[axis]):
            g = g.sum(stretched, keepdims=True)
    return g if g.dtype == operand.dtype else g.astype(operand.dtype)


def working_dtype(dtype: DType) -> DType:
    """As in PyTorch, a float16 op computes in float32 and rounds once."""
    return FLOAT32 if dtype == FLOAT16 else dtype


def widened(kernel: Kernel) -> Kernel:
    """Hands the kernel its operands and result in the result's working dtype."""

    def run(out: Array, *arrays: Array, **attrs: Any) -> None:
        dtype = working_dtype(out.dtype)
        wide = out if dtype is out.dtype else np.empty(out.shape, dtype)
        for array in arrays:
            if array.dtype is not dtype:
                arrays = tuple(each.astype(dtype, copy=False) for each in arrays)
                break
        kernel(wide, *arrays, **attrs)
        if wide is not out:
            out[...] = wide

    return run


def common_dtype(*shapes: Shape) -> DType:
    return np.result_type(*(shape.dtype for shape in shapes))


def float_dtype(*shapes: Shape) -> DType:
    dtype = common_dtype(*shapes)
    return dtype if dtype.kind == "f" else FLOAT64


def broadcast_dims(*dims: Dims) -> Dims:
    try:
        return np.broadcast_shapes(*dims)
    except ValueError:
        raise EngineError("the shapes do not broadcast") from None
