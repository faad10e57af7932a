"""Ops whose operand is built so that it can reach their pole, however the formula around them is spelled."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from itertools import count

from eagerdbg.analysis.lifting import Expr, Lifting
from eagerdbg.analysis.lifting.calls import Call
from eagerdbg.analysis.lint.matches import Match, find_matches, guard_rules
from eagerdbg.analysis.lint.ranges import Ranges, Zero
from eagerdbg.analysis.wording import line_of
from eagerdbg.engine.patterns import Rule

# The rule under which each op is listed.
POLES = {
    **dict.fromkeys(("log", "log1p"), "log-pole"),
    **dict.fromkeys(("sqrt", "pow"), "root-pole"),
    **dict.fromkeys(("div", "rsqrt"), "zero-divisor"),
    **dict.fromkeys(("acos", "asin", "atanh"), "arc-pole"),
}
# A probability is a fine divisor until a run has diverged, but a loss drives it to 0 under a log or a root.
_LEAST_HARMFUL = {"log-pole": Zero.SATURATION, "root-pole": Zero.SATURATION, "zero-divisor": Zero.CROSSING}


def find_poles(lifting: Lifting, ranges: Ranges) -> Iterator[Match]:
    for match in find_matches(lifting, _guards()):
        # A library's authors know what its operands can be, and the root inside `std` has a gradient of 0 at 0.
        is_exposed = any(call.is_users and call.name != "std" for call in lifting.calls.get(match.head.at, ()))
        if is_exposed and (reason := _reason(match, ranges)):
            yield replace(match, reason=reason)


def needs_gradient(pole: Match, ranges: Ranges) -> bool:
    """Whether it is sound unless training moves the operand, as a root, a grid's step and a relative error are."""
    x = _operand(pole)
    return pole.rule.name in ("root-pole", "arc-pole") or ranges[x].zero is Zero.CROSSING or x.size == 1


def operand_calls(pole: Match, ranges: Ranges) -> list[Call]:
    """Those that made the operand, and its 0. An `add` alone would not show a gradient, as it needs no op for one."""
    x = _operand(pole)
    return [call for at in (x.at, ranges[x].source) if at >= 0 for call in _calls_at(pole.lifting, at)]


@functools.cache
def _guards() -> list[Rule]:
    """The fix for a pole is the guard of its op."""
    of_poles = [rule for rule in guard_rules() if rule.patterns[0].op in POLES and rule.kind == "changes"]
    return [replace(rule, name=POLES[rule.patterns[0].op]) for rule in of_poles if rule.name != "guard-spread"]


def _operand(pole: Match) -> Expr:
    return pole.head.operands[1 if pole.head.node.op == "div" else 0]


def _calls_at(lifting: Lifting, node: int) -> list[Call]:
    """The node may lie inside an op such as `mse_loss`, whose own comes just after."""
    return next(calls for at in count(node) if (calls := lifting.calls.get(at)))


def _reason(pole: Match, ranges: Ranges) -> str | None:
    """Why the operand can reach the pole, if it can."""
    x, op = ranges[_operand(pole)], pole.head.node.op
    if pole.rule.name == "arc-pole":
        return f"x can reach {1 if x.high == 1 else -1}" if max(-x.low, x.high) == 1 else None
    if op == "log1p":
        return "x can reach -1" if x.low == -1 else None
    has_pole = op != "pow" or 0 < (pole.head.operands[1].node.scalar or 0) < 1
    if not has_pole or x.zero < _LEAST_HARMFUL[pole.rule.name]:
        return None
    source = _calls_at(pole.lifting, x.source)[0].execution.site
    advice = ", and is safer kept as a logarithm" if source.name in ("exp", "sigmoid", "softmax") else ""
    return f"{'y' if op == 'div' else 'x'} can reach 0 through the {source.name} at {line_of(source.stack)}{advice}"
