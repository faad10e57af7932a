"""Finds rules' patterns in a graph, in one pass from operands to users. It never edits the graph."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from eagerdbg.engine.graph import NO_ATTRS, Instruction
from eagerdbg.engine.ops import OPS
from eagerdbg.engine.patterns import GROUPS, WILDCARD, Apply, Condition, Rule, Symbol, Term, op_count
from eagerdbg.engine.shapes import Attrs, Shape

MAX_BINDINGS = 256  # For one pattern at one node.
_TRIES, _TRIES_PER_OPERAND = 10_000, 16  # Bounds the backtracking for one pattern at one node.
_MAX_SHARED_GROUP = 16  # Flattening through shared sums can double the operands at each level.

_name = lru_cache(maxsize=None)(str)  # NumPy takes microseconds to name a dtype.

Bindings = dict[str, Any]  # A symbol's node, an attribute's value, or the tuple of nodes of a `*rest`.


class Node(NamedTuple):
    """All that the matcher sees of an op. A graph is a sequence of nodes in which operands come before users."""

    op: str  # The engine's name for it. Any other name is a node that only a symbol can bind.
    operands: Sequence[int] = ()  # Positions in the graph.
    attrs: Attrs = NO_ATTRS  # Canonical: `axis` is a sorted tuple of non-negative numbers.
    dtype: str = ""
    scalar: float | None = None  # The value of an immutable scalar, and of nothing else.
    is_mask: bool = False  # It is known to hold -inf on purpose.


class Candidate(NamedTuple):
    kind: str  # "scalar", "intermediate" (part of a pattern) or "convertible" (a whole one).
    term: Term
    bindings: Bindings
    rule: Rule | None = None

    @property
    def size(self) -> int:
        """How many ops the pattern covers."""
        return op_count(self.term)


class Voter:
    """The patterns and sub-patterns headed by one op, with the rules that each completes."""

    def __init__(self) -> None:
        self.rules: dict[Apply, list[Rule]] = {}
        self.parts: set[Apply] = set()
        self._ballots: list[_Ballot] = []

    def seal(self) -> None:
        self._ballots = [_ballot(pattern, rules, pattern in self.parts) for pattern, rules in self.rules.items()]

    def vote(self, node: Node, forms: "Forms", found: Mapping[int, list[Candidate]]) -> list[Candidate]:
        """Sees only the op, its operands (in several forms for a sum or product) and their candidates."""
        offered = {id(each.term) for operands, _ in forms for at in operands for each in found.get(at, ())}
        votes = []
        for ballot in self._ballots:
            if ballot.needs <= offered and (start := _bind_attrs(ballot.pattern, node.attrs)) is not None:
                for bindings in _matches(ballot, forms, found, start):
                    if ballot.is_part:
                        votes.append(Candidate("intermediate", ballot.pattern, bindings))
                    votes += [Candidate("convertible", ballot.pattern, bindings, rule) for rule in ballot.rules]
        return votes


Forms = list[tuple[Sequence[int], bool]]  # Operands, and whether a `*rest` may take some of them.


class _Ballot(NamedTuple):
    pattern: Apply
    rules: list[Rule]
    is_part: bool
    needs: set[int]  # The identities of its sub-patterns.
    order: list[tuple[int, Term]]  # Its operands, the most selective first.
    commutative: bool


def _ballot(pattern: Apply, rules: list[Rule], is_part: bool) -> _Ballot:
    needs = {id(term) for term in pattern.operands if isinstance(term, Apply)}
    order = sorted(enumerate(pattern.operands), key=lambda pair: [float, Apply, Symbol].index(type(pair[1])))
    return _Ballot(pattern, rules, is_part, needs, order, OPS[pattern.op].commutative)


def make_voters(rules: Iterable[Rule]) -> dict[str, Voter]:
    """One voter for each op type. Equal sub-patterns become one object, which is matched once."""
    voters: dict[str, Voter] = {}
    interned: dict[Apply, Apply] = {}

    def enrol(pattern: Apply, rule: Rule | None) -> Apply:
        operands = tuple(enrol(term, None) if isinstance(term, Apply) else term for term in pattern.operands)
        pattern = interned.setdefault(pattern, Apply(pattern.op, operands, pattern.attrs, pattern.rest))
        voter = voters.setdefault(pattern.op, Voter())
        completed = voter.rules.setdefault(pattern, [])
        if rule is None:
            voter.parts.add(pattern)
        elif rule not in completed:
            completed.append(rule)
        return pattern

    for rule in rules:
        for pattern in rule.patterns:
            enrol(pattern, rule)
    for voter in voters.values():
        voter.seal()
    return voters


class Matcher:
    def __init__(self, voters: Mapping[str, Voter], scalarize: Callable[[Node], float | None] | None = None) -> None:
        self.voters = voters
        self.scalarize = scalarize or (lambda node: node.scalar)

    def match(self, graph: Sequence[Node]) -> dict[int, list[Candidate]]:
        """The candidates by position. A node without any is left out."""
        found: dict[int, list[Candidate]] = {}
        groups = _Groups(graph)
        for position, node in enumerate(graph):
            if (number := self.scalarize(node)) is not None:
                found[position] = [Candidate("scalar", float(number), {})]
            elif voter := self.voters.get(node.op):
                forms = groups.forms(position) if node.op in GROUPS else [(node.operands, False)]
                if votes := [vote for vote in voter.vote(node, forms, found) if _allowed(vote, graph)]:
                    found[position] = votes
        return found


class _Groups:
    """Connected sums, or products. One whose only user is of the same op lies inside that user's group."""

    def __init__(self, graph: Sequence[Node]) -> None:
        self._graph = graph
        uses = Counter(itertools.chain.from_iterable(node.operands for node in graph))
        self._inner = {
            at
            for node in graph
            if node.op in GROUPS
            for at in node.operands
            if uses[at] == 1 and graph[at].op == node.op
        }

    def forms(self, position: int) -> Forms:
        """As written, so that `x` can stand for a bracketed sum, and at a group's head also flattened."""
        graph, node = self._graph, self._graph[position]
        if position in self._inner:
            return [(node.operands, False)]
        if all(graph[at].op != node.op for at in node.operands):
            return [(node.operands, True)]
        own = list(self._flattened(position, self._inner.__contains__))
        whole = list(itertools.islice(self._flattened(position, _budget(_MAX_SHARED_GROUP)), _MAX_SHARED_GROUP + 1))
        forms: Forms = [(node.operands, False)] if len(own) > len(node.operands) else []
        return [*forms, (own, True), *([(whole, True)] if len(own) < len(whole) <= _MAX_SHARED_GROUP else [])]

    def _flattened(self, head: int, opens: Callable[[int], bool]) -> Iterator[int]:
        op, pending = self._graph[head].op, list(reversed(self._graph[head].operands))
        while pending:
            at = pending.pop()
            if self._graph[at].op == op and opens(at):
                pending += reversed(self._graph[at].operands)
            else:
                yield at


def _budget(count: int) -> Callable[[int], bool]:
    calls = itertools.count()
    return lambda _: next(calls) < count


def _matches(
    ballot: _Ballot, forms: Forms, found: Mapping[int, list[Candidate]], start: Bindings
) -> Iterable[Bindings]:
    pattern, distinct = ballot.pattern, {}
    for operands, may_rest in forms:
        fits = (
            may_rest and len(operands) >= len(pattern.operands)
            if pattern.rest
            else len(operands) == len(pattern.operands)
        )
        if fits:
            search = _any_order if ballot.commutative else _in_order
            for bindings in itertools.islice(search(ballot, operands, found, start), MAX_BINDINGS):
                distinct[frozenset(bindings.items())] = bindings
    return distinct.values()


def _in_order(
    ballot: _Ballot, operands: Sequence[int], found: Mapping[int, list[Candidate]], start: Bindings
) -> Iterator[Bindings]:
    partial = [start]
    for index, term in ballot.order:
        extended = (each for bindings in partial for each in _extend(term, operands[index], found, bindings))
        partial = list(itertools.islice(extended, MAX_BINDINGS))
    return iter(partial)


def _any_order(
    ballot: _Ballot, operands: Sequence[int], found: Mapping[int, list[Candidate]], start: Bindings
) -> Iterator[Bindings]:
    left = dict.fromkeys(operands, 0)  # Repeats of a node are interchangeable, so they are counted.
    for at in operands:
        left[at] += 1
    tries = itertools.count(-_TRIES - _TRIES_PER_OPERAND * len(operands))

    def assign(done: int, bindings: Bindings) -> Iterator[Bindings]:
        if done == len(ballot.order):
            rest = ballot.pattern.rest
            whole = (
                _bind(bindings, rest, tuple(at for at, count in left.items() for _ in range(count)))
                if rest
                else bindings
            )
            if whole is not None:
                yield whole
            return
        term = ballot.order[done][1]
        for at in [bindings[term.name]] if isinstance(term, Symbol) and term.name in bindings else left:
            if next(tries) >= 0:
                return
            if left.get(at):
                left[at] -= 1
                for extended in _extend(term, at, found, bindings):
                    yield from assign(done + 1, extended)
                left[at] += 1

    return assign(0, start)


def _extend(term: Term, at: int, found: Mapping[int, list[Candidate]], bindings: Bindings) -> list[Bindings]:
    """Each way in which `term` is the node `at`, given the bindings so far."""
    if isinstance(term, Symbol):
        bound = _bind(bindings, term.name, at)
        return [] if bound is None else [bound]
    candidates = found.get(at, ())
    if isinstance(term, float):
        return [bindings] if any(each.kind == "scalar" and _same_number(each.term, term) for each in candidates) else []
    return [
        {**bindings, **each.bindings}
        for each in candidates
        if each.term is term
        and each.rule is None
        and all(bindings.get(name, value) == value for name, value in each.bindings.items())
    ]


def _same_number(value: Any, written: float) -> bool:
    """A program's 0.1 has usually been rounded to float32."""
    return bool(value == written or (1e-37 < abs(written) < 1e38 and value == float(np.float32(written))))


def _bind(bindings: Bindings, name: str, value: Any) -> Bindings | None:
    if name == WILDCARD:
        return bindings
    return {**bindings, name: value} if bindings.get(name, value) == value else None


def _bind_attrs(pattern: Apply, attrs: Attrs) -> Bindings | None:
    bindings: Bindings | None = {}
    for key, wanted in pattern.attrs:
        actual = attrs.get(key)
        if isinstance(wanted, Symbol) and bindings is not None:
            bindings = _bind(bindings, wanted.name, actual)
        elif actual not in (wanted, (wanted,)):
            return None
    return bindings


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


def nodes_of(instructions: Iterable[Instruction]) -> list[Node]:
    """A computation as the matcher sees it."""
    graph: list[Node] = []
    for op, operands, attrs, shape, _, _, _, literal, _ in instructions:
        if not isinstance(shape, Shape):
            graph.append(Node(op, operands, attrs))
        elif literal is not None:
            scalar = None if literal.ndim else float(literal)
            graph.append(Node(op, (), attrs, _name(shape.dtype), scalar, bool((literal == -np.inf).any())))
        else:
            passes_on = op in ("where", "cast", "concat") or (op in OPS and OPS[op].view)
            is_mask = passes_on and any(graph[at].is_mask for at in operands)
            graph.append(Node(op, operands, attrs, _name(shape.dtype), None, is_mask))
    return graph
