"""Shape rules for the instructions that only a computation has: tuples, calls and control flow."""

from collections.abc import Callable, Sequence
from typing import Any

from eagerdbg.engine.errors import EngineError, require
from eagerdbg.engine.graph import NO_ATTRS, Computation, Signature, missing_parameter
from eagerdbg.engine.ops import OPS, find_op, infer
from eagerdbg.engine.shapes import BOOL, AnyShape, Attrs, Shape, integers

MAX_CALL_DEPTH = 100
MAX_TUPLE_DEPTH = 32

Shapes = tuple[AnyShape, ...]
Inferred = tuple[AnyShape, Attrs]

ALIASES = frozenset({"tuple", "get_element", "result"})  # They pass values along and execute nothing.


def first_argument(op: str) -> int:
    """The position of the first operand that the op hands to its computations. A predicate is no argument."""
    return 1 if op == "cond" else 0


def _tuple_depth(shape: AnyShape) -> int:
    return 0 if isinstance(shape, Shape) else 1 + max(map(_tuple_depth, shape), default=0)


def _tuple(shapes: Shapes) -> Inferred:
    require(_tuple_depth(shapes) <= MAX_TUPLE_DEPTH, f"tuples nest more than {MAX_TUPLE_DEPTH} deep")
    return shapes, NO_ATTRS


def _only(shapes: Shapes) -> AnyShape:
    require(len(shapes) == 1, "it takes one operand")
    return shapes[0]


def _get_element(shapes: Shapes, *, index: int) -> Inferred:
    elements: Any = _only(shapes)
    require(not isinstance(elements, Shape), "the operand is not a tuple")
    (index,) = integers([index])
    require(-len(elements) <= index < len(elements), f"the tuple has no element {index}")
    return elements[index], {"index": index % len(elements)}


def _applied(callee: Signature, arguments: Shapes) -> AnyShape:
    """The callee's result, once the arguments are known to fit."""
    gap = missing_parameter(callee.parameters)
    require(gap is None, f"{callee.name} has no parameter {gap} at this version")
    if callee.parameters != dict(enumerate(arguments)):
        raise EngineError(f"{callee} does not take ({', '.join(map(str, arguments))})")
    return callee.result


def _arrays(shapes: Shapes) -> list[Shape]:
    arrays = [shape for shape in shapes if isinstance(shape, Shape)]
    require(arrays and len(arrays) == len(shapes), "it takes arrays")
    return arrays


def _map(shapes: Shapes, function: Signature) -> Inferred:
    arrays = _arrays(shapes)
    require(len({array.dims for array in arrays}) == 1, "the operands must have the same dimensions")
    result = _applied(function, tuple(Shape((), array.dtype) for array in arrays))
    if not isinstance(result, Shape) or result.dims:
        raise EngineError(f"{function} must give a scalar")
    return Shape(arrays[0].dims, result.dtype), NO_ATTRS


def _reduce(shapes: Shapes, function: Signature, *, axis: Any = None) -> Inferred:
    require(len(shapes) == 2, "it takes an array and an initial value")
    array, initial = _arrays(shapes)
    scalar = Shape((), array.dtype)
    require(initial == scalar, f"the initial value must be {scalar}")
    require(_applied(function, (scalar, scalar)) == scalar, f"{function} must give {scalar}")
    reduced, attrs = OPS["sum"].rule(array, axis=axis)
    return Shape(reduced.dims, array.dtype), {"axis": attrs["axis"]}


def _while_loop(shapes: Shapes, test: Signature, body: Signature) -> Inferred:
    state = _only(shapes)
    require(_applied(test, shapes) == Shape((), BOOL), f"the test {test} must give a boolean scalar")
    require(_applied(body, shapes) == state, f"the body {body} must keep the state's shape")
    return state, NO_ATTRS


def _cond(shapes: Shapes, if_true: Signature, if_false: Signature) -> Inferred:
    require(shapes[:1] == (Shape((), BOOL),), "the predicate must be a boolean scalar")
    same = _applied(if_true, shapes[1:]) == _applied(if_false, shapes[1:])
    require(same, f"the branches {if_true} and {if_false} must give one shape")
    return if_true.result, NO_ATTRS


_RULES: dict[str, tuple[int, Callable[..., Inferred]]] = {  # op -> (number of callees, rule)
    "tuple": (0, _tuple),
    "get_element": (0, _get_element),
    "result": (0, lambda shapes: (_only(shapes), NO_ATTRS)),
    "call": (1, lambda shapes, callee: (_applied(callee, shapes), NO_ATTRS)),
    "map": (1, _map),
    "reduce": (1, _reduce),
    "while_loop": (2, _while_loop),
    "cond": (2, _cond),
}


def infer_instruction(op: str, shapes: Shapes, attrs: Attrs, callees: Sequence[Signature] = ()) -> Inferred:
    """The shape and canonical attributes of any instruction but a parameter or a constant."""
    count, rule = _RULES.get(op, (0, None))
    if len(callees) != count:
        raise EngineError(f"{op} takes {count} computations, not {len(callees)}")
    if rule is None:
        return infer(find_op(op), shapes, attrs)
    try:
        require(all(each.depth < MAX_CALL_DEPTH for each in callees), f"calls nest more than {MAX_CALL_DEPTH} deep")
        return rule(shapes, *callees, **attrs)
    except (EngineError, TypeError) as error:
        raise EngineError(f"{op}({', '.join(map(str, shapes))}): {error}") from None


def parameter_attrs(computation: Computation | None, number: int, name: str = "") -> Attrs:
    (number,) = integers([number])
    require(number >= 0, f"parameter {number}: numbers start at 0")
    require(computation is None or number not in computation.parameter_numbers, f"parameter {number} is declared twice")
    return {"number": number, "name": str(name)}
