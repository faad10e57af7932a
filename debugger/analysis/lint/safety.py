"""When a formula that matches a built-in pattern is safe all the same, because of what its operands must be."""

from eagerdbg.analysis.lifting import Expr
from eagerdbg.analysis.lint.matches import Match, unstable_rules
from eagerdbg.analysis.lint.ranges import Ranges, has_epsilon, is_shifted

# They cure a loss of digits, and never a NaN or an infinity.
ONLY_ACCURACY = {"log1p", "expm1", "one-minus-cos"}
_COUNTING = {"arange", "linspace"}


def is_harmless(match: Match, ranges: Ranges) -> bool:
    if match.rule not in unstable_rules():
        return False
    if all(each.node.scalar is not None for each in match.symbols.values()):  # It gives the same number every time.
        return not any(call.execution.flags for call in match.lifting.calls[match.head.at])
    x = match.symbols["x" if "x" in match.symbols else "y"]
    match match.rule.name:
        case "softmax" | "logsumexp":
            return is_shifted(x)
        case "logaddexp":
            return is_shifted(x) and is_shifted(match.symbols["y"])
        case "sigmoid" if "x" in match.symbols:  # Its exponential is of -x.
            return -ranges[x].low < _overflow(x)
        case "sigmoid" | "sigmoid-ratio" | "softplus":
            return ranges[x].high < _overflow(x)
        case "xlogx" | "masked-sqrt" | "masked-log" | "masked-div":
            return has_epsilon(x) or ranges[x].low > 0
        case "acos":
            return max(-ranges[x].low, ranges[x].high) < 1
        case "edge-sqrt":
            return ranges[match.head.operands[0]].low > 0
        case "masked-softmax":
            return _keeps_the_largest(x, match.symbols["y"])
    if match.rule.name not in ONLY_ACCURACY:
        return False
    is_users = any(call.is_users for call in match.lifting.calls[match.head.at])
    return not is_users or _is_a_table(match, x) or _is_only_squared(match)


def _overflow(x: Expr) -> int:
    """Beyond this an exponential overflows float16, or else float32."""
    return 11 if x.node.dtype == "float16" else 88


def _keeps_the_largest(x: Expr, mask: Expr) -> bool:
    """The mask is made by ranking the scores themselves, as in top-k routing, so it hides no whole row."""
    is_threshold = any(each.node.scalar is not None for each in mask.operands)
    return mask.node.dtype == "bool" and not is_threshold and x.at in mask.graph.reach([mask.at], {x.at})


def _is_a_table(match: Match, x: Expr) -> bool:
    """It is made from counting and constants alone, as a window or a schedule is."""
    behind = (x.graph[at] for at in x.graph.reach([x.at]))
    leaves = {match.lifting.name_of(each) for each in behind if not each.operands and each.node.scalar is None}
    return bool(leaves) and leaves <= _COUNTING


def _is_only_squared(match: Match) -> bool:
    """Digits are lost only near 0, and a power such as the focal loss's makes that nearer still."""
    nodes = match.lifting.graph.nodes[: match.lifting.recorded_nodes]
    users = [each for each in nodes[match.head.at :] if match.head.at in each.operands]
    return bool(users) and all(each.op == "pow" and (nodes[each.operands[1]].scalar or 0) > 1 for each in users)
