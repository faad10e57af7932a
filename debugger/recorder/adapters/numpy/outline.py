"""Finds the parts of a training loop in source code. NumPy has no optimizers or losses, so this goes by idiom."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"_*(?:{pattern})_*\d*", re.IGNORECASE)


_LEARNING_RATE = _words(r"(\w+_)?(lr|learn(ing)?_?rate|step_?size)(_\w+)?")
_RATE = _words(r"alpha|eta|rate|step|mu|epsilon")
_CHANGE = _words(r"(\w+_)?(grad|gradient|delta|update|step|velocity|vel|direction)s?(_\w+)?|v_?[wb]?|d_?[wb]|solve")
_GRADIENT = re.compile(
    r"(\w+_)?(grad|gradient|delta)s?(_\w+|[A-Z\d]\w*)?|d_\w+|d[A-Z]\w*|d(w|b|z|h|logits|scores|out)\d*"
)
_OPTIMIZER_STATE = _words(r"[mvs]_?(hat|t|[wb]|corr\w*)?|(\w+_)?(cache|velocity|vel|momentum|moments?|accum\w*|sq_avg)")
_COUNTERS = _words(
    r"(\w+_)?(loss|cost|total|sum|count|counter|time|score|reward|return|error|err)(e?s)?(_\w+)?|[tijkn]"
)
_LOSS = _words(r"(train_|training_|batch_|step_)?(loss|cost|nll|mse)")
_BACKWARD = _words(r"(\w+_)?(backward|backprop)\w*")
_STEP = _words(r"(\w+_)?steps?")
_ROUND = _words(r"(\w+_)?(step|epoch|iter|iteration|episode|sweep|generation|round)s?|it|ep")
_MEMBERS = _words(r"(\w+_)?(layer|param|parameter|module|weight|grad)s?")

_Function = ast.FunctionDef | ast.AsyncFunctionDef
AnyLoop = ast.For | ast.While


@dataclass(eq=False)
class Loop:
    lines: range
    counts_steps: bool  # It says `step`.
    counts_rounds: bool  # It says that, or `epoch`, `iteration` and the like.
    over_members: bool  # It goes through the layers or parameters of one update.


class Outline:
    def __init__(self, tree: ast.Module) -> None:
        self.updates: dict[ast.AST, str] = {}  # The node that changes a parameter, and the parameter's name.
        self.losses: set[ast.AST] = set()  # Assignments.
        self.phases: dict[int, str] = {}  # By line, where it is not the forward pass.
        for block in _repeated_blocks(tree):
            self._read_block(block)
        self.loops = {node: self._describe(node) for node in ast.walk(tree) if isinstance(node, AnyLoop)}
        if not any(loop.counts_rounds for loop in self.loops.values()):
            self._take_the_last_reporting_loop(tree)
        for node in ast.walk(tree):
            if isinstance(node, _Function) and _BACKWARD.fullmatch(node.name):
                self.phases = dict.fromkeys(_lines(node), "backward") | self.phases

    def loops_around(self, line: int) -> list[Loop]:
        """From the innermost."""
        return sorted((loop for loop in self.loops.values() if line in loop.lines), key=lambda loop: len(loop.lines))

    def _read_block(self, block: list[ast.stmt]) -> None:
        simple = [each for each in block if isinstance(each, (ast.Assign, ast.AugAssign, ast.Return))]
        updates = {statement: dict(_updates_in(statement)) for statement in simple}
        for statement, found in updates.items():
            self.updates |= found
            name = _last_name(target) if (target := _target(statement)) else ""
            if found or (any(updates.values()) and _OPTIMIZER_STATE.fullmatch(name)):
                self.phases |= dict.fromkeys(_lines(statement), "optimizer")
            elif _GRADIENT.fullmatch(name) and (self.updates or any(updates.values()) or "grad" in name):
                self.phases |= dict.fromkeys(_lines(statement), "backward")
            if isinstance(statement, ast.Assign) and isinstance(target, ast.Name) and _LOSS.fullmatch(name):
                self.losses.add(statement)

    def _describe(self, node: AnyLoop) -> Loop:
        header = [node.target, node.iter] if isinstance(node, ast.For) else [node.test]
        words = [name for part in header for name in _names(part)]
        variables = set(_names(node.target)) if isinstance(node, ast.For) else set()
        changed = (self.updates[each] for each in ast.walk(node) if each in self.updates)
        indexes_parameter = any(variables.intersection(re.findall(r"\w+", parameter)) for parameter in changed)
        rounds = any(map(_ROUND.fullmatch, words))
        over_members = not rounds and (indexes_parameter or any(map(_MEMBERS.fullmatch, words)))
        return Loop(_lines(node), any(map(_STEP.fullmatch, variables)), rounds, over_members)

    def _take_the_last_reporting_loop(self, tree: ast.Module) -> None:
        """With no better clue, the loop that counts is the last of the script's own that prints as it goes."""
        guarded = [each.body for each in tree.body if isinstance(each, ast.If)]
        mains = [each.body for each in tree.body if isinstance(each, _Function) and each.name == "main"]
        loops = [each for block in [tree.body, *guarded, *mains] for each in block if isinstance(each, AnyLoop)]
        reporting = [each for each in loops if "print" in _names(each) and len(each.body) > 1]
        if reporting:
            self.loops[max(reporting, key=lambda each: each.lineno)].counts_rounds = True


def _repeated_blocks(tree: ast.Module) -> Iterator[list[ast.stmt]]:
    """The statement lists inside functions and loops. What runs only once trains nothing."""
    pending: list[tuple[ast.AST, bool]] = [(tree, False)]
    for node, repeats in pending:
        repeats = repeats or isinstance(node, _Function | AnyLoop)
        pending += [(child, repeats) for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr)]
        if repeats:
            yield from (getattr(node, field, []) for field in ("body", "orelse"))


def _target(statement: ast.stmt) -> ast.expr | None:
    return statement.targets[0] if isinstance(statement, ast.Assign) else getattr(statement, "target", None)


def _updates_in(statement: ast.stmt) -> Iterator[tuple[ast.AST, str]]:
    """`w -= lr * g`, `w = w + velocity`, and `w - lr * g` wherever it stands."""
    target = _target(statement)
    if isinstance(statement, ast.AugAssign):
        if _is_update(statement.target, statement.op, statement.value):
            yield statement, ast.unparse(statement.target)
        return
    for node in ast.walk(statement):
        if isinstance(node, ast.BinOp) and isinstance(node.left, (ast.Name, ast.Attribute, ast.Subscript)):
            parameter = ast.unparse(node.left)
            own = target is not None and node is getattr(statement, "value", None) and parameter == ast.unparse(target)
            has_rate = any(map(_LEARNING_RATE.fullmatch, map(_last_name, _factors(node.right))))
            if (own or has_rate) and _is_update(node.left, node.op, node.right):
                yield node, parameter


def _is_update(target: ast.expr, op: ast.operator, change: ast.expr) -> bool:
    name, factors = _last_name(target), _factors(change)
    is_other_state = any(kind.fullmatch(name) for kind in (_GRADIENT, _COUNTERS)) or name.lower().startswith("veloc")
    if not isinstance(op, (ast.Add, ast.Sub)) or is_other_state:
        return False
    names = [_last_name(factor) for factor in factors]
    if len(factors) > 1 and any(_LEARNING_RATE.fullmatch(each) or _RATE.fullmatch(each) for each in names):
        return True
    if len(factors) > 1 and isinstance(op, ast.Sub) and any(map(_is_small_number, factors[:1])):
        return True
    return any(_CHANGE.fullmatch(each) for each in names) and not _OPTIMIZER_STATE.fullmatch(name)


def _is_small_number(node: ast.expr) -> bool:
    """0.5 is left out, as it opens every Gaussian log-density."""
    return isinstance(node, ast.Constant) and isinstance(node.value, float) and 0 < node.value < 1 and node.value != 0.5


def _factors(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.UnaryOp):
        return _factors(node.operand)
    if isinstance(node, ast.BinOp) and isinstance(node.op, (ast.Mult, ast.Div, ast.MatMult)):
        return [*_factors(node.left), *_factors(node.right)]
    return [node]


def _last_name(node: ast.AST) -> str:
    """`W` for `self.W[i]`, `lr` for `config["lr"]`, `solve` for `np.linalg.solve(a, b)`."""
    if isinstance(node, ast.Subscript):
        key = node.slice.value if isinstance(node.slice, ast.Constant) else None
        return key if isinstance(key, str) and _LEARNING_RATE.fullmatch(key) else _last_name(node.value)
    if isinstance(node, ast.Call):
        return _last_name(node.func)
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def _names(node: ast.AST) -> list[str]:
    return [_last_name(each) for each in ast.walk(node) if isinstance(each, (ast.Name, ast.Attribute))]


def _lines(node: ast.stmt) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)
