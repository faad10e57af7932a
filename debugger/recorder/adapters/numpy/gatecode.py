"""The pieces of syntax with which rewritten code talks to a gate."""

import ast
from typing import Any, TypeVar

Node = TypeVar("Node", bound=ast.AST)


class GateCode:
    """Builds the nodes that talk to one gate, placed where the code that they stand for begins."""

    def __init__(self, key: str, node: Any, root: "GateCode | None" = None) -> None:
        self._key, self._node, self._root = key, node, root or self
        self.used = False

    def at(self, node: ast.AST) -> "GateCode":
        return GateCode(self._key, node if hasattr(node, "lineno") else self._node, self._root)

    def placed(self, new: Node) -> Node:
        line, column = self._node.lineno, self._node.col_offset
        vars(new).update(lineno=line, end_lineno=line, col_offset=column, end_col_offset=column)
        return new

    def spanning(self, new: Node) -> Node:
        """For a node that can raise in the original's stead."""
        return ast.copy_location(new, self._node)

    def attribute(self, owner: ast.expr, name: str) -> ast.expr:
        return self.placed(ast.Attribute(owner, name, ast.Load()))

    def gate(self, name: str) -> ast.expr:
        return self.attribute(self.placed(ast.Constant(self._key)), name)

    def call(self, function: ast.expr, *arguments: Any) -> ast.expr:
        nodes = [each if isinstance(each, ast.expr) else self.placed(ast.Constant(each)) for each in arguments]
        return self.spanning(ast.Call(function, nodes, []))

    def method(self, owner: ast.expr, name: str, *arguments: Any) -> ast.expr:
        return self.call(self.attribute(owner, name), *arguments)

    def ask(self, name: str, *arguments: Any) -> ast.expr:
        self._root.used = True
        return self.call(self.gate(name), *arguments)

    def operate(self, name: str, parameter: str | None, *operands: ast.expr) -> ast.expr:
        """`parameter` is the one that this operator updates, if any."""
        return self.ask("update", name, parameter, *operands) if parameter else self.ask("operate", name, *operands)

    def pop(self) -> ast.expr:
        return self.method(self.gate("operands"), "pop")

    def assign(self, target: ast.expr, value: ast.expr) -> ast.stmt:
        return self.spanning(ast.Assign([target], value))

    def within(self, manager: ast.expr, statement: ast.stmt) -> ast.stmt:
        return self.placed(ast.With([ast.withitem(manager, None)], [statement]))

    def choose(self, watched: ast.expr, plain: ast.expr) -> ast.expr:
        return ast.copy_location(ast.IfExp(self.gate("awake"), watched, plain), plain)

    def either(self, watched: ast.stmt, *plain: ast.stmt) -> ast.stmt:
        return self.placed(ast.If(self.gate("awake"), [watched], list(plain)))

    def when_awake(self, call: ast.expr) -> ast.stmt:
        return self.either(self.placed(ast.Expr(call)))
