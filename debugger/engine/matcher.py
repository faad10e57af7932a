"""Finds rules' patterns in a graph, in one pass from operands to users. It never edits the graph."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from eagerdbg.engine.binding import Ballot, Candidate, Found, matches
from eagerdbg.engine.nodes import Form, Groups, Node
from eagerdbg.engine.patterns import GROUPS, Apply, Condition, Rule


class Voter:
    """The patterns and sub-patterns headed by one op, with the rules that each completes."""

    def __init__(self) -> None:
        self._ballots: dict[Apply, Ballot] = {}

    def enrol(self, pattern: Apply, rule: Rule | None) -> None:
        """With no rule, the pattern is part of a larger one."""
        ballot = self._ballots.setdefault(pattern, Ballot(pattern))
        if rule is None:
            ballot.is_part = True
        elif rule not in ballot.rules:
            ballot.rules.append(rule)

    def vote(self, node: Node, forms: Sequence[Form], found: Found) -> list[Candidate]:
        """Sees only the op, its operands (in several forms for a sum or product) and their candidates."""
        offered = {id(each.term) for operands, _ in forms for at in operands for each in found.get(at, ())}
        votes = []
        for ballot in self._ballots.values():
            if ballot.needs <= offered:
                for bindings in matches(ballot, node.attrs, forms, found):
                    if ballot.is_part:
                        votes.append(Candidate("intermediate", ballot.pattern, bindings))
                    votes += [Candidate("convertible", ballot.pattern, bindings, rule) for rule in ballot.rules]
        return votes


def make_voters(rules: Iterable[Rule]) -> dict[str, Voter]:
    """One voter for each op type. Equal sub-patterns become one object, which is matched once."""
    voters: dict[str, Voter] = {}
    interned: dict[Apply, Apply] = {}

    def enrol(pattern: Apply, rule: Rule | None) -> Apply:
        operands = tuple(enrol(term, None) if isinstance(term, Apply) else term for term in pattern.operands)
        pattern = interned.setdefault(pattern, Apply(pattern.op, operands, pattern.attrs, pattern.rest))
        voters.setdefault(pattern.op, Voter()).enrol(pattern, rule)
        return pattern

    for rule in rules:
        for pattern in rule.patterns:
            enrol(pattern, rule)
    return voters


class Matcher:
    def __init__(self, voters: Mapping[str, Voter], scalarize: Callable[[Node], float | None] | None = None) -> None:
        self.voters = voters
        self.scalarize = scalarize or (lambda node: node.scalar)

    def match(self, graph: Sequence[Node]) -> dict[int, list[Candidate]]:
        """The candidates by position. A node without any is left out."""
        found: dict[int, list[Candidate]] = {}
        groups = Groups(graph)
        for position, node in enumerate(graph):
            if (number := self.scalarize(node)) is not None:
                found[position] = [Candidate("scalar", float(number), {})]
            elif voter := self.voters.get(node.op):
                forms = groups.forms(position) if node.op in GROUPS else [(node.operands, False)]
                if votes := [vote for vote in voter.vote(node, forms, found) if _allowed(vote, graph)]:
                    found[position] = votes
        return found


def _allowed(vote: Candidate, graph: Sequence[Node]) -> bool:
    conditions = vote.rule.conditions if vote.rule else ()
    return all(
        _holds(each, [vote.bindings[name] for name in each.symbols], graph) != each.negated for each in conditions
    )


def _holds(condition: Condition, bound: list[Any], graph: Sequence[Node]) -> bool:
    if condition.test == "aligned":  # Broadcasting puts the reduction back on the axes that it came from.
        axis, keepdims = bound
        return bool(keepdims) or axis is None or axis == tuple(range(len(axis)))
    node: Node = graph[bound[0]]
    if condition.test == "mask":
        return node.is_mask
    return (node.dtype if condition.test == "dtype" else node.op) in condition.words
