"""Tests the suggested rewrite on the numbers that made the formula fail."""

import numpy as np

from eagerdbg.analysis.lifting import Expr, Lifting
from eagerdbg.analysis.lifting.graph import FLOATS, SCALAR, Unsupported
from eagerdbg.analysis.lint import Suggestion, suggest_rewrite
from eagerdbg.analysis.lint.matches import guard_rules
from eagerdbg.analysis.replay.findings import Finiteness, Trial
from eagerdbg.analysis.replay.recovery import Recovery
from eagerdbg.analysis.replay.running import Arrays, Runner
from eagerdbg.trace.model import Execution
from eagerdbg.trace.trace import Trace


def try_rewrite(trace: Trace, execution: Execution, use_framework: bool) -> Trial | None:
    """That of the lint rules, whether it helps or not. Failing that, a guard on the op, if it does help."""
    if suggestion := suggest_rewrite(trace, execution):
        return _trial(suggestion, use_framework)
    guard = suggest_rewrite(trace, execution, guard_rules(), is_head=True)
    trial = guard and _trial(guard, use_framework)
    helps = trial and trial.before and trial.after and not all(trial.before) and all(trial.after)
    return trial if helps else None


def _trial(suggestion: Suggestion, use_framework: bool) -> Trial:
    match = suggestion.match
    operands = [each.at for each in match.symbols.values() if each.node.op != SCALAR]
    values = Recovery(match.lifting, operands, use_framework).values if operands else {}
    given = {at: values[at] for at in operands if at in values}
    before = after = None
    if match.rewrite is not None and len(given) == len(set(operands)):
        before, after = (_finiteness(match.lifting, root.at, given) for root in _roots(suggestion, match.rewrite))
    return Trial(suggestion.rule, suggestion.kind, suggestion.pattern, suggestion.fix, before, after)


def _roots(suggestion: Suggestion, rewrite: Expr) -> tuple[Expr, Expr]:
    """The pattern and its rewrite, each with the failing op on top if that comes after the pattern."""
    head, graph = suggestion.match.head, rewrite.graph
    if suggestion.focus <= head.at:
        return head, rewrite
    copies = {head.at: rewrite.at}
    for at in graph.reach([suggestion.focus], copies):
        node = graph.nodes[at]
        if at not in copies and not copies.keys().isdisjoint(node.operands):
            operands = tuple(copies.get(each, each) for each in node.operands)
            copies[at] = graph.add(node._replace(operands=operands), graph.dims[at]).at
    return graph[suggestion.focus], graph[copies.get(suggestion.focus, suggestion.focus)]


def _finiteness(lifting: Lifting, root: int, given: Arrays) -> Finiteness | None:
    """A mask's -inf may stay in the value, as it does in a `log_softmax`."""
    runner, nodes = Runner(lifting), lifting.graph.nodes
    try:
        value = runner.run([root], given)[root]
        sources = [at for at in given if nodes[at].dtype in FLOATS]
        gradients = runner.gradients(root, given, sources) if sources else []
    except Unsupported:
        return None
    masked = [np.isneginf(array) for array in given.values() if array.shape == value.shape and array.dtype.kind == "f"]
    is_fine = np.isfinite(value) | (np.isneginf(value) & np.logical_or.reduce(masked, initial=False))
    return Finiteness(bool(is_fine.all()), all(np.isfinite(each).all() for each in gradients))
