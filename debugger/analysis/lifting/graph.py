"""A graph of engine ops in the recorded dtypes, which may be ones that NumPy lacks."""

from collections.abc import Callable, Container, Iterable
from typing import Any

import numpy as np

from eagerdbg.engine.graph import NO_ATTRS
from eagerdbg.engine.nodes import Node
from eagerdbg.engine.operand import Operand
from eagerdbg.engine.ops import find_op, infer
from eagerdbg.engine.shapes import FLOAT32, Attrs, Dims, DType, Shape
from eagerdbg.errors import EagerdbgError

# The nodes that are not engine ops.
INPUT, SCALAR, FOREIGN = "input", "scalar", "foreign"

EPSILON = {"float16": 2.0**-11, "bfloat16": 2.0**-8, "float32": 2.0**-24, "float64": 2.0**-53}  # Of one rounding.
FLOATS = tuple(EPSILON)
HELD_AS = {"bfloat16": FLOAT32, **{np.dtype(code).name: np.dtype(code) for code in "?bhilqBHILQefd"}}
_SCALAR_DTYPES = {bool: "bool", int: "int64", float: "float32"}


class Unsupported(EagerdbgError):
    """An op, an argument or a dtype that cannot be said in the engine's terms."""


def held_as(dtype: str) -> DType:
    if dtype not in HELD_AS:
        raise Unsupported(f"the engine lacks the dtype {dtype}")
    return HELD_AS[dtype]


class Graph:
    """Operands come before their users, and the same op on the same operands is one node."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.dims: list[Dims] = []
        self.float_dtype = "float32"  # Of the float ops added next. Each framework promotes in its own way.
        # For a node that holds some or all of another's elements, in any order or dtype: that other node.
        self.wholes: dict[int, int] = {}
        self._positions: dict[Any, int] = {}

    def __getitem__(self, at: int) -> "Expr":
        return Expr(self, at)

    def add(self, node: Node, dims: Dims) -> "Expr":
        key = node.op, tuple(node.operands), tuple(node.attrs.items()), node.dtype, repr(node.scalar)
        if key not in self._positions:
            self._positions[key] = len(self.nodes)
            self.nodes.append(node)
            self.dims.append(dims)
        return Expr(self, self._positions[key])

    def operand(self, given: Any) -> "Expr":
        if isinstance(given, Expr):
            return given
        if type(given) not in _SCALAR_DTYPES or (type(given) is int and abs(given) >= 2**63):
            raise Unsupported("an operand is neither a tensor nor a number")
        return self.add(Node(SCALAR, (), NO_ATTRS, _SCALAR_DTYPES[type(given)], given), ())

    def apply(self, op: str, /, *operands: Any, **attrs: Any) -> "Expr":
        given = [self.operand(each) for each in operands]
        if op == "cast":
            dtype = str(attrs.get("dtype"))
            held_as(dtype)
            return self.build(op, given[:1], {"dtype": dtype}, dtype, given[0].shape)
        shape, canonical = infer(find_op(op), tuple(Shape(each.shape, each.dtype) for each in given), attrs)
        dtype = self.float_dtype if shape.dtype.kind == "f" else shape.dtype.name
        return self.build(op, given, canonical, dtype, shape.dims)

    def build(self, op: str, operands: list["Expr"], attrs: Attrs, dtype: str, dims: Dims) -> "Expr":
        return self.add(Node(op, tuple(each.at for each in operands), attrs, dtype), dims)

    def whole(self, x: "Expr") -> "Expr":
        """What `x` was picked from, or else itself."""
        return self[self.wholes.get(x.at, x.at)]

    def reach(self, roots: Iterable[int], stops: Container[int] = ()) -> list[int]:
        """The roots and all that they are computed from, in order. It includes `stops` but does not pass them."""
        found, pending = set(), list(roots)
        while pending:
            if (at := pending.pop()) not in found:
                found.add(at)
                pending += () if at in stops else self.nodes[at].operands
        return sorted(found)


class Expr(Operand):
    """A node with the engine's operators, so that a translation reads like the formula that it stands for."""

    __slots__ = ("at", "graph")

    def __init__(self, graph: Graph, at: int) -> None:
        self.graph, self.at = graph, at

    @property
    def node(self) -> Node:
        return self.graph.nodes[self.at]

    @property
    def operands(self) -> list["Expr"]:
        return [self.graph[at] for at in self.node.operands]

    @property
    def shape(self) -> Dims:
        return self.graph.dims[self.at]

    @property
    def dtype(self) -> DType:
        return held_as(self.node.dtype)

    def apply(self, op: str, /, *operands: Any, **attrs: Any) -> "Expr":
        return self.graph.apply(op, *operands, **attrs)

    def compose(self, name: str, steps: Callable[[], "Expr"]) -> "Expr":
        return steps()
