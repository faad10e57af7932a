"""The rule that matches around one execution. It reads a few hundred ops, whatever the size of the trace."""

from collections.abc import Sequence
from typing import NamedTuple

from eagerdbg.analysis.lifting import ancestry, lift
from eagerdbg.analysis.lifting.calls import Call, is_written_by_hand
from eagerdbg.analysis.lint.forms import NormalGraph
from eagerdbg.analysis.lint.matches import Match, find_matches, unstable_rules
from eagerdbg.analysis.lint.ranges import Ranges
from eagerdbg.analysis.lint.safety import ONLY_ACCURACY, is_harmless
from eagerdbg.engine.patterns import Rule
from eagerdbg.trace.model import Execution
from eagerdbg.trace.trace import Trace

_ROWS_AHEAD = 256  # That are searched for users of the op,
_USERS = 12  # until there are this many.
_ANCESTORS = 120
_ELEMENTS = 1 << 28  # Of the ancestors together.


class Suggestion(NamedTuple):
    rule: str
    kind: str  # exact, widen, edge or changes.
    pattern: str  # These two are source in the user's framework.
    fix: str
    execution: Execution  # The pattern's outermost op.
    match: Match
    focus: int  # The node of the op that was asked about.


def suggest_rewrite(
    trace: Trace, execution: Execution, rules: Sequence[Rule] | None = None, is_head: bool = False
) -> Suggestion | None:
    """The largest pattern of which this op is a part, or, for an op of a framework's derivative, its forward op.

    `rules` replace the built-in ones. With `is_head`, the op has to be the pattern's outermost.
    """
    focus = execution if is_written_by_hand(execution.site) else trace.forward_of(execution)
    if focus is None or not focus.outputs:
        return None
    indexes = ancestry(trace, [focus, *([] if is_head else _users(trace, focus))], _ANCESTORS, _ELEMENTS)
    lifting = lift(trace, indexes, NormalGraph())
    results = {lifting.node_of.get(number) for number in focus.outputs}
    results |= {whole for at, whole in lifting.graph.wholes.items() if at in results}
    ranges = Ranges(lifting)
    found: list[tuple[Match, Call]] = [
        (match, call)
        for match in find_matches(lifting, unstable_rules() if rules is None else rules)
        if _explains(match, results) and match.rule.name not in ONLY_ACCURACY and not is_harmless(match, ranges)
        for call in lifting.calls.get(match.head.at, ())
        if call.execution.index == focus.index or not is_head
    ]
    if not found:
        return None
    match, call = max(found, key=lambda pair: (len(pair[0].inside), -abs(pair[1].execution.index - focus.index)))
    pattern, fix = match.texts(call.framework)
    node = lifting.node_of[focus.outputs[0]]
    return Suggestion(match.rule.name, match.rule.kind, pattern, fix, call.execution, match, node)


def _explains(match: Match, results: set[int | None]) -> bool:
    """A variance that cancels is finite: it is the root of it that fails."""
    nodes = match.lifting.graph.nodes
    roots = [nodes[at] for at in results if at is not None and nodes[at].op in ("sqrt", "rsqrt", "log")]
    sources = {at for root in roots for each in root.operands for at in (each, *nodes[each].operands)}
    return not results.isdisjoint(match.inside) or (match.rule.name == "variance" and match.head.at in sources)


def _users(trace: Trace, execution: Execution) -> list[Execution]:
    """The first few ops that the execution's results flow into."""
    first = (trace.row_of(execution.index) or 0) + 1
    flowing, users = set(execution.outputs), []
    for row in range(first, min(first + _ROWS_AHEAD, len(trace))):
        user = trace.execution_at(row)
        if not flowing.isdisjoint(user.inputs) and is_written_by_hand(user.site):
            users.append(user)
            flowing.update(user.outputs)
        if len(users) == _USERS:
            break
    return users
