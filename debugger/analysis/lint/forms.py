"""One form for the many ways in which programs and frameworks write the same thing, so that one rule finds them all."""

import contextlib

from eagerdbg.analysis.lifting import Expr, Graph
from eagerdbg.engine.errors import EngineError
from eagerdbg.engine.ops.table import broadcast_dims
from eagerdbg.engine.shapes import Attrs, Dims
from eagerdbg.families import ELEMENTWISE

_BROADCASTING = ELEMENTWISE - {"cast"} | {"where", "gt", "ge", "lt", "le", "eq", "ne"}
_POWERS = {0.5: "sqrt", -0.5: "rsqrt"}
_MIRRORED = {"lt": "gt", "le": "ge"}
_SATURATING = {"div", "sigmoid", "softmax", "tanh"}  # A quotient may be any of the others, written out.
_TOWARDS_A_LOG = {"log", "log1p", "neg", "pow", "sub"}
_LOST_IN_FLOAT16 = 2.0**-25


def _without_lost_epsilon(x: Expr) -> Expr:
    """In float16, 0 + 1e-8 is 0."""
    rest = [each for each in x.operands if not 0 < (each.node.scalar or 0) <= _LOST_IN_FLOAT16]
    return rest[0] if x.node.op in ("add", "maximum") and len(rest) == 1 else x


def _tensors_first(operands: list[Expr]) -> list[Expr]:
    return sorted(operands, key=lambda each: each.node.scalar is not None)


def _saturates(x: Expr) -> bool:
    """It is a probability or a tanh, or is on the way from one to a log."""
    while x.node.op in _TOWARDS_A_LOG:
        x = _tensors_first(x.operands)[0]
    return x.node.op in _SATURATING


class NormalGraph(Graph):
    def build(self, op: str, operands: list[Expr], attrs: Attrs, dtype: str, dims: Dims) -> Expr:
        if op in _BROADCASTING:
            sources = [each.operands[0] if each.node.op == "broadcast" else each for each in operands]
            operands = sources if broadcast_dims(*(each.shape for each in sources)) == dims else operands
        simpler = self._with_axes_kept(operands[0], dims) if op == "reshape" else self._simpler(op, operands)
        if simpler is not None and simpler.shape == dims and simpler.node.dtype == dtype:
            return simpler
        if op == "log" and dtype == "float16":
            operands = [_without_lost_epsilon(operands[0])]
        built = super().build(op, operands, attrs, dtype, dims)
        if op in _TOWARDS_A_LOG:
            self._repeat_on_whole(built, operands)
        elif op == "div" and operands[1].node.op == "sum":
            self._divide_wholes(built, *operands)
        return built

    def _divide_wholes(self, built: Expr, x: Expr, total: Expr) -> None:
        """A contrastive loss picks what it divides, or what it sums, from a matrix of exponentials."""
        (summed,) = total.operands
        top, terms = self.whole(x), self.whole(summed)
        is_picked = x.at in self.wholes or summed.at in self.wholes
        if not (is_picked and top.node.op == terms.node.op == "exp" and terms.ndim == summed.ndim):
            return
        keepdims = top.at == terms.at or total.node.attrs["keepdims"]  # So that one matrix makes a softmax.
        with contextlib.suppress(EngineError):  # The wholes may not broadcast.
            self.wholes[built.at] = (top / terms.sum(total.node.attrs["axis"], keepdims)).at

    def _repeat_on_whole(self, built: Expr, operands: list[Expr]) -> None:
        """`log(softmax(x)[i])` is part of `log(softmax(x))`, which is added beside it for the rules to find."""
        part, *others = _tensors_first(operands)
        is_only_tensor = all(each.node.scalar is not None for each in others)
        if is_only_tensor and part.at in self.wholes and _saturates(whole := self.whole(part)):
            repeated = [whole if each.at == part.at else each for each in operands]
            self.wholes[built.at] = self.build(built.node.op, repeated, {}, built.node.dtype, whole.shape).at

    def _simpler(self, op: str, operands: list[Expr]) -> Expr | None:
        if len(operands) != 2:
            return None
        x, y = operands
        if op in ("add", "mul") and x.node.scalar is not None:
            x, y = y, x
        if op in _MIRRORED and x.node.scalar is not None:
            return self.apply(_MIRRORED[op], y, x)
        match op, y.node.scalar:
            case "mul" | "div" | "pow", 1:
                return x
            case "mul", -1:
                return -x
            case "pow", int() | float() as exponent if exponent <= -1:
                return 1 / x**-exponent
            case "pow", 0.5 | -0.5 as exponent:
                return self.apply(_POWERS[exponent], x)
            case "add", -1:
                return x - 1
            case "add", 1 if x.node.op == "neg":
                return 1 - x.operands[0]
            case "mul", int() | float() if x.node.op == "div" and x.operands[0].node.scalar == 1:
                return y / x.operands[1]  # PyTorch turns `2 / x` into a reciprocal and a product.
        return None

    def _with_axes_kept(self, x: Expr, dims: Dims) -> Expr | None:
        """`x.sum(-1).unsqueeze(-1)` is `x.sum(-1, keepdim=True)`, also with a root in between."""
        node = x.node
        if node.op == "sqrt" and x.operands[0].node.op != "sqrt":
            inner = self._with_axes_kept(x.operands[0], dims)
            return None if inner is None else inner.sqrt()
        if node.attrs.get("keepdims", True):
            return None
        kept = tuple(1 if axis in node.attrs["axis"] else size for axis, size in enumerate(x.operands[0].shape))
        return self.apply(node.op, *x.operands, **{**node.attrs, "keepdims": True}) if kept == dims else None
