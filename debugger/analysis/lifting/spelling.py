"""Writes nodes as Python source in the user's framework. Nothing from a trace gets in but numbers and known names."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from eagerdbg.analysis.lifting.graph import SCALAR, Expr, Unsupported, held_as
from eagerdbg.engine.shapes import Dims

_ATOM, _POWER, _SIGN, _PRODUCT, _SUM, _COMPARISON = range(6)
_OPERATORS = {
    **{"add": ("+", _SUM), "sub": ("-", _SUM), "mul": ("*", _PRODUCT), "div": ("/", _PRODUCT)},
    **{"matmul": ("@", _PRODUCT), "pow": ("**", _POWER), "logical_and": ("&", _SUM), "logical_or": ("|", _SUM)},
    **{"gt": (">", _COMPARISON), "ge": (">=", _COMPARISON), "lt": ("<", _COMPARISON), "le": ("<=", _COMPARISON)},
    **{"eq": ("==", _COMPARISON), "ne": ("!=", _COMPARISON)},
}
_EVERYWHERE = "abs cos exp floor maximum minimum sign sin sqrt tanh where"
_REDUCTIONS = "max mean min prod sum"


class Dialect(NamedTuple):
    """In a template, `{0}` is the first operand, `{all}` all of them, and `{axes}` the axis and keepdims."""

    prefix: str
    imports: str
    same: str  # The ops that the framework's module has under the engine's names.
    templates: dict[str, str]
    axis: str = "axis"
    keepdims: str = "keepdims"
    array: str = "np.array({values}, dtype=np.{dtype})"
    gradient: tuple[str, str, str] | None = None  # Before the ops, their indentation, and after them.


_SHAPES = {"reshape": "{prefix}.reshape({0}, {dims})", "broadcast": "{prefix}.broadcast_to({0}, {dims})"}

DIALECTS = {
    "torch": Dialect(
        "torch",
        "import torch",
        f"{_EVERYWHERE} acos asin atanh erf expm1 hypot isfinite log log1p logaddexp relu rsqrt sigmoid",
        {
            **_SHAPES,
            **{op: f"torch.{op}({{0}}{{axes}})" for op in ("mean", "prod", "sum")},
            **{op: f"torch.{op}({{0}}, dim={{axis}})" for op in ("softmax", "log_softmax")},
            **{op: f"torch.nn.functional.{op}({{0}})" for op in ("softplus", "silu")},
            "softmax_over_axes": "torch.exp({atom} - torch.logsumexp({0}, dim={axis}, keepdim=True))",
            "log_softmax_over_axes": "({atom} - torch.logsumexp({0}, dim={axis}, keepdim=True))",
            "max": "torch.amax({0}{axes})",
            "min": "torch.amin({0}{axes})",
            "logsumexp": "torch.logsumexp({0}, dim={axis}{keepdims})",
            "var": "torch.var({0}{axes}, correction={ddof})",
            "norm": "torch.linalg.vector_norm({0}{axes})",
            "clip": "torch.clamp({all})",
            "gather": "torch.gather({0}, {axis}, {1})",
            "maximum_with_number": "torch.clamp({0}, min={1})",
            "minimum_with_number": "torch.clamp({0}, max={1})",
            "transpose": "torch.permute({0}, {order})",
            "cast": "{atom}.to(torch.{dtype})",
        },
        axis="dim",
        keepdims="keepdim",
        array="torch.tensor({values}, dtype=torch.{dtype})",
        gradient=("{source}.requires_grad_()", "", "torch.autograd.grad({result}, {source}, {seed})[0]"),
    ),
    "numpy": Dialect(
        "np",
        "import numpy as np",
        f"{_EVERYWHERE} clip expm1 hypot isfinite log log1p logaddexp",
        {
            **_SHAPES,
            **{op: f"np.{op}({{0}}{{axes}})" for op in _REDUCTIONS.split()},
            **{op: f"scipy.special.{op}({{0}}, axis={{axis}})" for op in ("softmax", "log_softmax")},
            "acos": "np.arccos({0})",
            "asin": "np.arcsin({0})",
            "atanh": "np.arctanh({0})",
            "erf": "scipy.special.erf({0})",
            "relu": "np.maximum({0}, 0)",
            "rsqrt": "np.reciprocal(np.sqrt({0}))",
            "sigmoid": "scipy.special.expit({0})",
            "softplus": "np.logaddexp(0, {0})",
            "logsumexp": "scipy.special.logsumexp({0}{axes})",
            "var": "np.var({0}{axes}, ddof={ddof})",
            "norm": "np.linalg.norm({0}{axes})",
            "transpose": "np.transpose({0}, {order})",
            "cast": "{atom}.astype(np.{dtype})",
        },
    ),
    "tensorflow": Dialect(
        "tf",
        "import tensorflow as tf",
        f"{_EVERYWHERE} acos asin atanh sigmoid",
        {
            **_SHAPES,
            **{op: f"tf.reduce_{op}({{0}}{{axes}})" for op in (*_REDUCTIONS.split(), "logsumexp")},
            **{op: f"tf.math.{op}({{0}})" for op in ("erf", "expm1", "log", "log1p", "rsqrt", "softplus")},
            **{op: f"tf.nn.{op}({{0}}, axis={{axis}})" for op in ("softmax", "log_softmax")},
            **{op: f"tf.nn.{op}({{0}})" for op in ("relu", "silu")},
            **{op: f"tf.experimental.numpy.{op}({{all}})" for op in ("hypot", "logaddexp")},
            "softmax_over_axes": "tf.exp({atom} - tf.reduce_logsumexp({0}, axis={axis}, keepdims=True))",
            "log_softmax_over_axes": "({atom} - tf.reduce_logsumexp({0}, axis={axis}, keepdims=True))",
            "var": "tf.math.reduce_variance({0}{axes})",
            "norm": "tf.norm({0}{axes})",
            "clip": "tf.clip_by_value({all})",
            "transpose": "tf.transpose({0}, {order})",
            "cast": "tf.cast({0}, tf.{dtype})",
        },
        array="tf.constant({values}, dtype=tf.{dtype})",
        gradient=(
            "with tf.GradientTape() as tape:\n    tape.watch({source})",
            "    ",
            "tape.gradient({result}, {source}, {seed})",
        ),
    ),
    "engine": Dialect(
        "engine",
        "from eagerdbg import engine",
        f"{_EVERYWHERE} acos asin atanh clip erf expm1 hypot log log1p logaddexp relu rsqrt sigmoid silu softplus",
        {
            **{op: f"engine.{op}({{0}}{{axes}})" for op in (*_REDUCTIONS.split(), "logsumexp", "norm")},
            **{op: f"engine.{op}({{0}}, axis={{axis}})" for op in ("softmax", "log_softmax")},
            "var": "engine.var({0}{axes}, ddof={ddof})",
            "cast": 'engine.cast({0}, "{dtype}")',
        },
    ),
}


def literal(value: Any) -> str:
    """A number, or nested lists of them."""
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if value is None or isinstance(value, (bool, int, float)):
        return repr(value)
    raise Unsupported("an argument is not a number")


def can_spell(dialect: Dialect, op: str) -> bool:
    return op in (*_OPERATORS, "neg", "logical_not", *dialect.same.split(), *dialect.templates)


def spell(
    expr: Expr, dialect: Dialect, name_of: Callable[[Expr], str | None], dims: Mapping[int, Dims] | None = None
) -> str:
    """An expression, down to the nodes that have a name. `dims` are those of nodes that have been cut down."""
    return _Speller(dialect, name_of, dims or {}).spell(expr)[0]


class _Speller(NamedTuple):
    dialect: Dialect
    name_of: Callable[[Expr], str | None]
    dims: Mapping[int, Dims]

    def spell(self, expr: Expr) -> tuple[str, int]:
        """The text, and how loosely it binds."""
        op, operands = expr.node.op, expr.operands
        if op == SCALAR:
            text = literal(expr.node.scalar)
            return text, _SIGN if text.startswith("-") else _ATOM
        if (name := self.name_of(expr)) is not None:
            return name, _ATOM
        if op in ("neg", "logical_not"):
            return ("-" if op == "neg" else "~") + self._within(operands[0], _POWER), _SIGN
        if op in _OPERATORS:
            sign, level = _OPERATORS[op]
            left = self._within(operands[0], level if level in (_SUM, _PRODUCT) and sign not in "&|" else level - 1)
            return f"{left} {sign} {self._within(operands[1], level - 1)}", level
        return self._function(expr), _ATOM

    def _within(self, expr: Expr, loosest: int) -> str:
        text, level = self.spell(expr)
        return text if level <= loosest else f"({text})"

    def _function(self, expr: Expr) -> str:
        dialect, op, operands = self.dialect, expr.node.op, expr.operands
        numbers = [each.node.op == SCALAR for each in operands]
        if any(numbers) and f"{op}_with_number" in dialect.templates:
            op, operands = f"{op}_with_number", operands[::-1] if numbers[0] else operands
        if f"{op}_over_axes" in dialect.templates and len(expr.node.attrs["axis"]) > 1:
            op = f"{op}_over_axes"
        texts = [self.spell(each)[0] for each in operands]
        atom = self._within(operands[0], _ATOM)
        if all(numbers):  # Functions of tensors do not take plain numbers.
            atom = texts[0] = dialect.array.format(values=texts[0], dtype=_dtype(expr.node.dtype))
        default = "{prefix}.{op}({all})" if op in dialect.same.split() else "{op}({all})"
        fields = {"prefix": dialect.prefix, "op": op, "all": ", ".join(texts), "atom": atom}
        return dialect.templates.get(op, default).format(*texts, **fields, **self._attributes(expr))

    def _attributes(self, expr: Expr) -> dict[str, str]:
        attrs, rank = expr.node.attrs, expr.operands[0].ndim
        axes = attrs.get("axis", ())
        axes = axes if isinstance(axes, tuple) else (axes,)
        axis = "-1" if axes == (rank - 1,) else repr(axes[0] if len(axes) == 1 else axes)
        keepdims = f", {self.dialect.keepdims}=True" if attrs.get("keepdims") else ""
        return {
            "axis": axis,
            "keepdims": keepdims,
            "axes": "" if len(axes) == rank and not keepdims else f", {self.dialect.axis}={axis}{keepdims}",
            "ddof": literal(attrs.get("ddof")),
            "dims": literal(self.dims.get(expr.at, expr.shape)),
            "order": literal(attrs.get("axes")),
            "dtype": _dtype(expr.node.dtype),
        }


def _dtype(name: str) -> str:
    held_as(name)
    return name
