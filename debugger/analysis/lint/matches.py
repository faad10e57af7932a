"""Runs rules over lifted executions, and writes each match and its rewrite in the user's framework."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from eagerdbg.analysis.lifting import Expr, Lifting
from eagerdbg.analysis.lifting.calls import Call
from eagerdbg.analysis.lifting.graph import FLOATS, SCALAR, Unsupported
from eagerdbg.analysis.lifting.spelling import DIALECTS, spell
from eagerdbg.engine.binding import Candidate
from eagerdbg.engine.errors import EngineError
from eagerdbg.engine.matcher import Matcher, make_voters
from eagerdbg.engine.patterns import GROUPS, Apply, Rule, Symbol, Term, builtin_rules, parse_rules, subterms


@functools.cache
def _rules_in(name: str) -> list[Rule]:
    return parse_rules((files("eagerdbg.analysis.lint") / name).read_text("utf-8"), name)


@functools.cache
def unstable_rules() -> list[Rule]:
    return [*builtin_rules("unstable"), *_rules_in("variants.rules")]


def guard_rules() -> list[Rule]:
    return _rules_in("guards.rules")


@dataclass(frozen=True, eq=False)
class Match:
    lifting: Lifting
    rule: Rule
    head: Expr
    symbols: dict[str, Expr]
    inside: list[int]  # The nodes of the pattern's ops, the head last.
    rewrite: Expr | None  # None when a user's replacement does not fit these operands.
    reason: str = ""  # For an op at its pole, how the operand gets there.

    def texts(self, framework: str) -> tuple[str, str]:
        """The pattern and its rewrite, as source."""
        if not self.rule.patterns:  # A chain of ops, which is written out already.
            return self.rule.pattern_text, self.rule.rewrite
        names = {expr.at: name for name, expr in self.symbols.items()}

        def name_of(expr: Expr) -> str | None:
            return names.get(expr.at) or (None if expr.node.operands else "_")

        dialect = DIALECTS[framework]
        rewrite = self.rule.rewrite if self.rewrite is None else spell(self.rewrite, dialect, name_of)
        return spell(self.head, dialect, name_of), rewrite

    def calls(self, head: Call) -> list[Call]:
        """The recorded ops that make up the pattern. Where a node was computed twice, the one nearer to `head`."""
        earlier = (
            [call for call in self.lifting.calls.get(at, ()) if call.execution.index <= head.execution.index]
            for at in self.inside[:-1]
        )
        return [*(calls[-1] for calls in earlier if calls), head]


def find_matches(lifting: Lifting, rules: Sequence[Rule]) -> list[Match]:
    """The largest match at each node, or the earlier rule's among equals. Some may lie inside others."""
    order = {rule: position for position, rule in enumerate(rules)}
    matches = []
    for at, candidates in Matcher(make_voters(rules)).match(list(lifting.graph.nodes)).items():
        whole = [(each, each.rule) for each in candidates if each.rule is not None]
        if whole and lifting.graph.nodes[at].dtype in FLOATS:
            candidate, rule = min(whole, key=lambda pair: (-pair[0].size, order[pair[1]]))
            matches.append(_match(lifting, at, candidate, rule))
    return matches


def _match(lifting: Lifting, at: int, candidate: Candidate, rule: Rule) -> Match:
    graph, bindings = lifting.graph, candidate.bindings
    symbols = {name: graph[node] for name, node in _bound_nodes(candidate)}
    inside = _inside(graph[at], {expr.at for expr in symbols.values()}, 2 * candidate.size)
    graph.float_dtype = graph.nodes[at].dtype
    try:
        rewrite = graph.operand(_instantiate(rule.replacement, bindings, graph[at]))
    except (EngineError, Unsupported):
        rewrite = None
    symbols |= {f"_{node}": graph[node] for node in _wildcards(graph[at], inside, symbols)}
    return Match(lifting, rule, graph[at], symbols, inside, rewrite)


def _bound_nodes(candidate: Candidate) -> Iterator[tuple[str, int]]:
    for term in subterms(candidate.term):
        if isinstance(term, Symbol) and term.name in candidate.bindings:
            yield term.name, candidate.bindings[term.name]
        elif isinstance(term, Apply) and term.rest in candidate.bindings:
            yield from ((f"{term.rest}{count}", at) for count, at in enumerate(candidate.bindings[term.rest], 1))


def _inside(head: Expr, bound: set[int], depth: int) -> list[int]:
    found, level = set(), {head.at}
    for _ in range(depth):
        found |= level
        operands = {at for each in level for at in head.graph.nodes[each].operands}
        level = {at for at in operands - bound if head.graph.nodes[at].operands}
    return sorted(found)


def _wildcards(head: Expr, inside: list[int], symbols: dict[str, Expr]) -> set[int]:
    nodes, known = head.graph.nodes, {*inside, *(expr.at for expr in symbols.values())}
    return {at for each in inside for at in nodes[each].operands if at not in known and nodes[at].op != SCALAR}


def _instantiate(term: Term, bindings: dict[str, Any], head: Expr) -> Any:
    graph = head.graph
    if isinstance(term, Symbol):
        return graph[bindings[term.name]]
    if not isinstance(term, Apply):
        return int(term) if term.is_integer() and abs(term) < 1e6 else term
    operands = [graph.operand(_instantiate(each, bindings, head)) for each in term.operands]
    operands += [graph[at] for at in bindings.get(term.rest or "", ())]
    attrs = {key: bindings.get(value.name) if isinstance(value, Symbol) else value for key, value in term.attrs}
    dtypes = [each.node.dtype for each in operands if each.node.op != SCALAR and each.node.dtype in FLOATS]
    graph.float_dtype = max(dtypes, key=FLOATS.index, default=head.node.dtype)
    if term.op in GROUPS:
        return functools.reduce(
            functools.partial(graph.apply, term.op), operands or [graph.operand(int(term.op == "mul"))]
        )
    return graph.apply(term.op, *operands, **{key: value for key, value in attrs.items() if value is not None})
