"""Rewrites a module's syntax tree so that its ops pass through gates. `gates` shows the result.

Nodes are never changed in place below a statement, since the plain and the instrumented branch share them.
"""

import ast
import copy
import sys
from collections.abc import Callable
from typing import Any

from eagerdbg.recorder.adapters.numpy.gatecode import GateCode, Node
from eagerdbg.recorder.adapters.numpy.outline import AnyLoop, Loop, Outline

# By the names of the `operator` module.
_OPERATORS: dict[type, str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod",
    ast.Pow: "pow", ast.MatMult: "matmul", ast.LShift: "lshift", ast.RShift: "rshift", ast.BitAnd: "and",
    ast.BitOr: "or", ast.BitXor: "xor", ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert",
    ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne",
}  # fmt: skip
_ARRAY_ATTRIBUTES = {"T", "mT", "real", "imag", "values"}
# What they hold runs later, repeatedly or not at all, so it gets gates of its own.
_OWN_GATES = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp, ast.IfExp, ast.BoolOp)
_NOT_CODE = {"annotation", "returns", "decorator_list", "type_params", "pattern", "args", "bases", "keywords"}
_COMPILERS = {"jit", "njit", "guvectorize", "cfunc", "stencil", "jitclass", "compile", "script", "kernel", "overload"}
_MAX_NESTING = 6  # Each level of gates doubles the code inside it.


class Rewriter(ast.NodeTransformer):
    def __init__(self, outline: Outline, salt: str) -> None:
        self.gates: dict[str, Loop | None] = {}  # By the string constant that holds each one's place.
        self._outline = outline
        self._salt = salt
        self._nesting = 0
        self._plain_forms: dict[ast.AST, Any] = {}

    def generic_visit(self, node: ast.AST) -> ast.AST:
        """A statement, or a part of one that is not an expression."""
        for field, child in ast.iter_fields(node):
            if field in _NOT_CODE or type(node).__name__ == "TypeAlias":
                continue
            if isinstance(child, list):
                setattr(node, field, [self._part(each, field) for each in child])
            else:
                setattr(node, field, self._part(child, field))
        return node

    def _part(self, node: Any, field: str) -> Any:
        if not isinstance(node, ast.expr):
            return self.visit(node) if isinstance(node, ast.AST) else node
        if isinstance(getattr(node, "ctx", None), (ast.Store, ast.Del)):
            return self._target(node)
        return self._gated(node, "unpack" if field == "iter" else None)

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.ClassDef) -> ast.AST:
        names = {ast.unparse(getattr(each, "func", each)).rpartition(".")[2] for each in node.decorator_list}
        return node if names & _COMPILERS else self.generic_visit(node)

    visit_ClassDef = visit_FunctionDef

    def visit_For(self, node: AnyLoop) -> ast.AST:
        self.generic_visit(node)
        code = self._code(node, self._outline.loops[node])
        node.body.insert(0, code.when_awake(code.ask("iterate")))
        return node

    visit_While = visit_For

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> ast.AST:
        self.generic_visit(node)
        code = self._code(node)
        node.body.insert(0, code.when_awake(code.ask("note", "caught")))
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        target = node.targets[0]
        if len(node.targets) == 1 and isinstance(target, ast.Subscript):
            code = self._code(target)
            operands = [self._watched(each, code) for each in (node.value, target.value, target.slice)]
            store = code.assign(_replaced(target, value=code.pop(), slice=code.pop()), code.pop())
            return code.either(code.within(code.ask("store", *operands), store), self._plain(node))
        unpacks = any(isinstance(each, (ast.Tuple, ast.List)) for each in node.targets)
        event = "loss" if node in self._outline.losses else "unpack" if unpacks else None
        return _replaced(node, targets=list(map(self._target, node.targets)), value=self._gated(node.value, event))

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        code, target = self._code(node), node.target
        name, parameter = "i" + _OPERATORS[type(node.op)], self._outline.updates.get(node)
        change = self._watched(node.value, code)
        operation = code.call(code.attribute(code.gate("operators"), name), code.pop(), code.pop())
        old: Any = _replaced(target, ctx=ast.Load())
        if isinstance(target, ast.Name):
            op = code.operate(name, parameter, old, change)
            return code.either(code.assign(target, code.method(op, "done", operation)), self._plain(node))
        fields = ["value", "slice"] if isinstance(target, ast.Subscript) else ["value"]
        popped = {field: code.at(target).pop() for field in fields}
        op = code.ask("augment", *[self._watched(getattr(target, field), code) for field in fields])
        op = code.method(op, "loaded", _replaced(old, **popped))
        op = code.method(code.method(op, "combine", name, parameter, change), "combined", operation)
        return code.either(code.within(op, code.assign(_replaced(target, **popped), code.pop())), self._plain(node))

    def _target(self, node: ast.expr) -> ast.expr:
        if isinstance(node, (ast.Tuple, ast.List)):
            return _replaced(node, elts=list(map(self._target, node.elts)))
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            code = self._code(node)
            watched = code.ask("target", self._watched(node.value, code))
            return _replaced(node, value=code.choose(watched, self._plain(node.value)), slice=self._plain(node.slice))
        return node

    def _code(self, node: ast.AST, loop: Loop | None = None) -> GateCode:
        key = f"<gate {self._salt} {len(self.gates)}>"
        self.gates[key] = loop
        return GateCode(key, node)

    def _gated(self, node: ast.expr, event: str | None = None) -> ast.expr:
        """With an `event`, the gate is also shown the expression's value."""
        if self._nesting >= _MAX_NESTING or _is_literal(node):
            return node
        if isinstance(node, ast.Starred):
            return _replaced(node, value=self._gated(node.value))
        code, doubles = self._code(node), bool(event) or not isinstance(node, _OWN_GATES)
        self._nesting += doubles
        watched = self._watched(node, code)
        self._nesting -= doubles
        if event:
            watched = code.ask("note", event, watched)
        plain: ast.expr = self._plain(node)
        return code.choose(watched, plain) if code.used else plain

    def _plain(self, node: Any) -> Any:
        """As it was written, but for the parts that have gates of their own."""
        if node not in self._plain_forms:
            if isinstance(node, _OWN_GATES):
                self._plain_forms[node] = self._with_own_gates(node)
            else:
                self._plain_forms[node] = _mapped(node, self._plain)
        return self._plain_forms[node]

    def _with_own_gates(self, node: Any) -> Any:
        def part(child: Any) -> Any:
            if isinstance(child, ast.comprehension):
                return _replaced(child, iter=self._gated(child.iter, "unpack"), ifs=list(map(self._gated, child.ifs)))
            return self._gated(child) if isinstance(child, ast.expr) else child

        return _mapped(node, part)

    def _watched(self, node: Any, code: GateCode) -> Any:
        if isinstance(node, _OWN_GATES) or _is_literal(node):
            return self._plain(node)
        here = code.at(node)
        if isinstance(node, ast.Call):
            return self._call(node, here)
        if isinstance(node, ast.FormattedValue):
            value = here.ask("note", "shown", self._watched(node.value, code))
            return _replaced(node, value=value, format_spec=node.format_spec and self._plain(node.format_spec))
        name, operands, popped = _as_operator(node, here)
        if not name:
            return _mapped(node, lambda child: self._watched(child, code))
        operands = [self._watched(each, code) for each in operands]
        return here.method(here.operate(name, self._outline.updates.get(node), *operands), "done", popped)

    def _call(self, node: ast.Call, code: GateCode) -> Any:
        function: Any = node.func
        if isinstance(function, ast.Attribute):
            code = code.at(_as_method_call(node, function))
            owner = self._watched(function.value, code)
            if function.attr == "resize":  # It refuses an array that anything else refers to, as a bound method does.
                return _replaced(self._plain(node), func=_replaced(function, value=code.ask("note", "release", owner)))
            function = _replaced(function, value=owner)
        else:
            function = self._watched(function, code)
        forms, parts, args = [], [], list[ast.expr]()
        for argument in node.args:
            starred = isinstance(argument, ast.Starred)
            part = self._watched(argument, code)
            if starred and (len(node.args) > 1 or isinstance(part.value, ast.GeneratorExp)):
                part = code.placed(ast.Tuple([part], ast.Load()))  # Unpack it now, before the arguments after it.
            elif starred:
                part = part.value
            forms.append("*" * starred)
            parts.append(part)
            args.append(_replaced(argument, value=code.pop()) if starred else code.pop())
        forms += [keyword.arg or "**" for keyword in node.keywords]
        parts += [self._watched(keyword.value, code) for keyword in node.keywords]
        keywords = [_replaced(keyword, value=code.pop()) for keyword in node.keywords]
        popped = code.spanning(ast.Call(code.pop(), args, keywords))
        return code.method(code.ask("call", tuple(forms), function, *parts), "done", popped)


def _as_operator(node: ast.AST, code: GateCode) -> tuple[str | None, list[ast.expr], ast.AST]:
    """Its name, its operands, and the same node working on popped operands."""
    if isinstance(node, ast.BinOp):
        return _OPERATORS[type(node.op)], [node.left, node.right], _replaced(node, left=code.pop(), right=code.pop())
    if isinstance(node, ast.UnaryOp):
        return _OPERATORS.get(type(node.op)), [node.operand], _replaced(node, operand=code.pop())
    if isinstance(node, ast.Compare) and len(node.ops) == 1:
        popped = _replaced(node, left=code.pop(), comparators=[code.pop()])
        return _OPERATORS.get(type(node.ops[0])), [node.left, *node.comparators], popped
    if isinstance(node, ast.Subscript):
        return "getitem", [node.value, node.slice], _replaced(node, value=code.pop(), slice=code.pop())
    if isinstance(node, ast.Attribute) and node.attr in _ARRAY_ATTRIBUTES:
        return node.attr, [node.value], _replaced(node, value=code.pop())
    return None, [], node


def _as_method_call(call: ast.Call, method: ast.Attribute) -> ast.Call:
    """Python places a call in a chain of methods at the method's name."""
    unpacks = any(isinstance(each, ast.Starred) for each in call.args) or any(not each.arg for each in call.keywords)
    if method.lineno == method.end_lineno or unpacks or (call.keywords and sys.version_info < (3, 11)):
        return call
    return _replaced(call, lineno=method.end_lineno, col_offset=(method.end_col_offset or 0) - len(method.attr))


def _is_literal(node: ast.AST) -> bool:
    """The compiler folds these, and would not if they were instrumented."""
    if isinstance(node, ast.BinOp):
        return _is_literal(node.right) and _is_literal(node.left)
    return _is_literal(node.operand) if isinstance(node, ast.UnaryOp) else isinstance(node, ast.Constant)


def _replaced(node: Node, **fields: Any) -> Node:
    new = copy.copy(node)
    vars(new).update(fields)
    return new


def _mapped(node: Node, change: Callable[[Any], Any]) -> Node:
    """A copy, with `change` applied to each child."""

    def each(child: Any) -> Any:
        if isinstance(child, list):
            return list(map(each, child))
        return change(child) if isinstance(child, ast.AST) and child._fields else child

    return _replaced(node, **{field: each(child) for field, child in ast.iter_fields(node)})
