"""The rule language: `name [kind]: pattern => replacement if condition`, one rule a line, in Python's notation."""

import ast
import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.resources import files
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from eagerdbg.engine.errors import EngineError, RuleError, require
from eagerdbg.engine.ops import OPS, find_op, infer_for_arrays
from eagerdbg.engine.shapes import checked_dtype, to_array

GROUPS = ("add", "mul")
WILDCARD = "_"
MAX_RULE_LENGTH, MAX_DEPTH, MAX_ALTERNATIVES = 1000, 32, 256

_HEADER = re.compile(r"(?:([\w.-]+)\s*(?:\[\s*([\w-]+)\s*\])?\s*:)?(.*)", re.DOTALL)
_OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow", ast.MatMult: "matmul"},
    **{ast.Gt: "gt", ast.GtE: "ge", ast.Lt: "lt", ast.LtE: "le", ast.Eq: "eq", ast.NotEq: "ne", ast.USub: "neg"},
}
_CASTS = {"f16": "float16", "f32": "float32", "f64": "float64"}


@dataclass(frozen=True)
class Symbol:
    name: str


@dataclass(frozen=True)
class Apply:
    op: str
    operands: tuple["Term", ...]
    attrs: tuple[tuple[str, Any], ...] = ()  # A literal or a Symbol for each of the op's attributes.
    rest: str | None = None


Term: TypeAlias = Apply | Symbol | float


class Condition(NamedTuple):
    test: str  # One of `dtype`, `made_by`, `mask` and `aligned`.
    symbols: tuple[str, ...]
    words: tuple[str, ...]
    negated: bool


@dataclass(frozen=True, eq=False)
class Rule:
    name: str
    kind: str
    pattern_text: str
    rewrite: str  # The replacement as it was written.
    patterns: tuple[Apply, ...] = field(repr=False)  # One for each choice among the alternatives.
    replacement: Term = field(repr=False)
    conditions: tuple[Condition, ...] = field(repr=False)
    place: str


def builtin_rules(name: str) -> list[Rule]:
    """`safe`, which `simplify` uses by default, or one of the opt-in sets `algebra` and `unstable`."""
    if name not in ("safe", "algebra", "unstable"):
        raise RuleError(f"there are no built-in rules called {name!r}; choose safe, algebra or unstable")
    return parse_rules((files("eagerdbg.engine") / "rules" / f"{name}.rules").read_text("utf-8"), f"{name}.rules")


def load_rules(path: str | PathLike[str]) -> list[Rule]:
    try:
        text = Path(path).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise RuleError(f"cannot read the rules in {path}: {getattr(error, 'strerror', 'it is not UTF-8')}") from None
    return parse_rules(text, str(path))


def parse_rules(text: str, source: str = "<rules>") -> list[Rule]:
    rules = []
    for number, line in enumerate(text.splitlines(), 1):
        if code := line.partition("#")[0].strip():
            try:
                rules.append(_rule(code, f"{source}:{number}"))
            except EngineError as error:
                raise RuleError(f"{source}:{number}: {error}") from None
    return rules


def subterms(term: Term) -> Iterator[Term]:
    yield term
    if isinstance(term, Apply):
        for operand in term.operands:
            yield from subterms(operand)


def op_count(term: Term) -> int:
    return sum(max(len(each.operands) - 1, 1) if each.op in GROUPS else 1 for each in _applies(term))


def _applies(term: Term) -> list[Apply]:
    return [each for each in subterms(term) if isinstance(each, Apply)]


def _rule(code: str, place: str) -> Rule:
    require(len(code) <= MAX_RULE_LENGTH, f"a rule may have {MAX_RULE_LENGTH} characters at most")
    name, kind, body = _HEADER.fullmatch(code).groups()  # type: ignore[union-attr]
    require(body.count("=>") == 1, "expected one '=>' between a pattern and its replacement")
    left, right = (side.strip() for side in body.split("=>"))
    rewrite, *guard = (part.strip() for part in re.split(r"\bif\b", right, maxsplit=1))
    terms = _terms(_parse(left))
    patterns = [each for each in terms if isinstance(each, Apply)]
    require(len(patterns) == len(terms), f"the pattern {left!r} needs an op")
    replacement, *others = _terms(_parse(rewrite))
    require(not others, "a replacement cannot have alternatives")
    conditions = tuple(_conditions(_parse(guard[0]))) if guard else ()
    for pattern in patterns:
        _check_symbols(pattern, replacement, conditions)
    return Rule(name or left, kind or "", left, rewrite, tuple(patterns), replacement, conditions, place)


def _parse(text: str) -> ast.expr:
    try:
        return ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise EngineError(f"cannot read {text!r}: {getattr(error, 'msg', error)}") from None


def _terms(node: ast.expr, depth: int = 0) -> list[Term]:
    """What the expression stands for: several terms if it has alternatives, `a | b`."""
    require(depth < MAX_DEPTH, f"the expression nests more than {MAX_DEPTH} deep")
    match node:
        case ast.Constant(value=int() | float() as number):
            return [float(to_array(number, "float64"))]
        case ast.Name(id=name):
            return [math.inf if name == "inf" else Symbol(name)]
        case ast.BinOp(left, ast.BitOr(), right):
            return _terms(left, depth + 1) + _terms(right, depth + 1)
        case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]) if type(operator) in _OPERATORS:
            return _calls(_OPERATORS[type(operator)], [left, right], {}, depth)
        case ast.UnaryOp(ast.USub(), operand):
            return _calls("neg", [operand], {}, depth)
        case ast.Call(ast.Name(id=name), arguments, []) if name in _CASTS:
            return _calls("cast", arguments, {"dtype": _CASTS[name]}, depth)
        case ast.Call(ast.Name(id=name), arguments, keywords):
            return _calls(name, arguments, {str(each.arg): _attribute(each.value) for each in keywords}, depth)
    raise EngineError(f"{ast.unparse(node)!r} is not an op, a number or a symbol")


def _attribute(node: ast.expr) -> Any:
    if isinstance(node, ast.Name):
        return Symbol(node.id)
    try:
        value = ast.literal_eval(node)
        hash(value)
    except (ValueError, TypeError):
        raise EngineError(f"the attribute {ast.unparse(node)!r} is neither a literal nor a symbol") from None
    return value


def _calls(name: str, arguments: list[ast.expr], given: dict[str, Any], depth: int) -> list[Term]:
    op, rest = find_op(name), None
    match arguments[-1:]:
        case [ast.Starred(ast.Name(id=symbol))]:
            require(name in GROUPS, f"*{symbol} may only end a sum or a product")
            arguments, rest = arguments[:-1], symbol
    for key in given:
        require(key in op.attributes, f"{name} has no attribute {key!r}")
    if rest is None and not (name in GROUPS and len(arguments) >= 2):
        try:
            op.signature.bind(*arguments, **dict.fromkeys(op.attributes))
        except TypeError:
            raise EngineError(f"{name} does not take {len(arguments)} operands") from None
    # An attribute that is left out is the symbol of the same name, so that all of a rule's ops agree on `axis`.
    attrs = tuple((key, given.get(key, Symbol(key))) for key in op.attributes)
    choices = [_terms(argument, depth + 1) for argument in arguments]
    require(math.prod(map(len, choices)) <= MAX_ALTERNATIVES, f"there are over {MAX_ALTERNATIVES} alternatives")
    return [_normal(Apply(name, operands, attrs, rest)) for operands in itertools.product(*choices)]


def _normal(term: Apply) -> Term:
    """Folds numbers, so that `-1` is a scalar, and flattens `a + b + c` into one sum."""
    if term.op in GROUPS:
        operands: list[Term] = []
        for each in term.operands:
            inner = isinstance(each, Apply) and each.op == term.op and each.rest is None
            operands += each.operands if isinstance(each, Apply) and inner else [each]
        term = Apply(term.op, tuple(operands), (), term.rest)
    if term.attrs or term.rest or len(term.operands) > 2 or not all(isinstance(x, float) for x in term.operands):
        return term
    op, arrays = OPS[term.op], [to_array(number) for number in term.operands]
    return float(op.compute(arrays, {}, infer_for_arrays(op, arrays, {})[0], None))


def _conditions(node: ast.expr, negated: bool = False) -> Iterator[Condition]:
    match node:
        case ast.BoolOp(ast.And(), parts) if not negated:
            for part in parts:
                yield from _conditions(part)
        case ast.UnaryOp(ast.Not(), operand) if not negated:
            yield from _conditions(operand, True)
        case ast.Call(ast.Name(id=test), arguments, []) if all(isinstance(each, ast.Name) for each in arguments):
            yield _condition(test, tuple(map(ast.unparse, arguments)), negated)
        case _:
            raise EngineError(f"{ast.unparse(node)!r} is not a condition")


def _condition(test: str, names: tuple[str, ...], negated: bool) -> Condition:
    if test in ("dtype", "made_by") and len(names) > 1:
        words = (checked_dtype(word).name if test == "dtype" else find_op(word).name for word in names[1:])
        return Condition(test, names[:1], tuple(words), negated)
    known = (test, len(names)) in (("mask", 1), ("aligned", 2))
    require(known, "the conditions are dtype(x, ...), made_by(x, ...), mask(x) and aligned(axis, keepdims)")
    return Condition(test, names, (), negated)


def _roles(term: Term) -> Iterator[tuple[str, str]]:
    for each in subterms(term):
        if isinstance(each, Symbol):
            yield each.name, "an operand"
        elif isinstance(each, Apply):
            yield from ((value.name, "an attribute") for _, value in each.attrs if isinstance(value, Symbol))
            if each.rest:
                yield each.rest, "a rest"


def _check_symbols(pattern: Apply, replacement: Term, conditions: tuple[Condition, ...]) -> None:
    bound: dict[str, str] = {}
    for name, role in _roles(pattern):
        if name != WILDCARD and bound.setdefault(name, role) != role:
            raise EngineError(f"{name} is both {bound[name]} and {role}")
    defaulted = {
        key
        for each in _applies(replacement)
        for key, value in each.attrs
        if value == Symbol(key) and (known := OPS[each.op].signature.parameters[key]).default is not known.empty
    }
    uses = [(name, role) for name, role in _roles(replacement) if name in bound or name not in defaulted]
    for condition in conditions:
        uses += [(name, "an attribute" if condition.test == "aligned" else "an operand") for name in condition.symbols]
    for name, role in uses:
        require(name in bound, f"the symbol {name} is not bound by the pattern")
        require(bound[name] == role, f"{name} is {bound[name]} in the pattern, but is used as {role}")
