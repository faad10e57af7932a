"""Finds the ways in which one pattern fits one node, given the candidates of its operands."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from eagerdbg.engine.nodes import Form
from eagerdbg.engine.ops import OPS
from eagerdbg.engine.patterns import WILDCARD, Apply, Rule, Symbol, Term, op_count
from eagerdbg.engine.shapes import Attrs

MAX_BINDINGS = 256  # For one pattern at one node.
_TRIES, _TRIES_PER_OPERAND = 10_000, 16  # Bounds the backtracking for one pattern at one node.
_MOST_SELECTIVE_FIRST = [float, Apply, Symbol]

Bindings = dict[str, Any]  # A symbol's node, an attribute's value, or the tuple of nodes of a `*rest`.


class Candidate(NamedTuple):
    kind: str  # "scalar", "intermediate" (part of a pattern) or "convertible" (a whole one).
    term: Term
    bindings: Bindings
    rule: Rule | None = None

    @property
    def size(self) -> int:
        """How many ops the pattern covers."""
        return op_count(self.term)


Found = Mapping[int, list[Candidate]]  # By the node's position.


class Ballot:
    """A pattern, with what it is wanted for and what speeds up the search for it."""

    def __init__(self, pattern: Apply) -> None:
        self.pattern = pattern
        self.rules: list[Rule] = []  # Those that it completes.
        self.is_part = False
        self.needs = {id(term) for term in pattern.operands if isinstance(term, Apply)}
        self.order = sorted(enumerate(pattern.operands), key=lambda pair: _MOST_SELECTIVE_FIRST.index(type(pair[1])))


def matches(ballot: Ballot, attrs: Attrs, forms: Sequence[Form], found: Found) -> Iterable[Bindings]:
    pattern, distinct = ballot.pattern, {}
    if (start := _bind_attrs(pattern, attrs)) is None:
        return ()
    search = _any_order if OPS[pattern.op].commutative else _in_order
    for operands, may_rest in forms:
        spare = len(operands) - len(pattern.operands)
        fits = may_rest and spare >= 0 if pattern.rest else spare == 0
        if fits:
            for bindings in itertools.islice(search(ballot, operands, found, start), MAX_BINDINGS):
                distinct[frozenset(bindings.items())] = bindings
    return distinct.values()


def _in_order(ballot: Ballot, operands: Sequence[int], found: Found, start: Bindings) -> Iterator[Bindings]:
    partial = [start]
    for index, term in ballot.order:
        extended = (each for bindings in partial for each in _extend(term, operands[index], found, bindings))
        partial = list(itertools.islice(extended, MAX_BINDINGS))
    return iter(partial)


def _any_order(ballot: Ballot, operands: Sequence[int], found: Found, start: Bindings) -> Iterator[Bindings]:
    left = dict.fromkeys(operands, 0)  # Repeats of a node are interchangeable, so they are counted.
    for at in operands:
        left[at] += 1
    tries, limit = itertools.count(), _TRIES + _TRIES_PER_OPERAND * len(operands)

    def assign(done: int, bindings: Bindings) -> Iterator[Bindings]:
        if done == len(ballot.order):
            whole: Bindings | None = bindings
            if rest := ballot.pattern.rest:
                whole = _bind(bindings, rest, tuple(at for at, count in left.items() for _ in range(count)))
            if whole is not None:
                yield whole
            return
        _, term = ballot.order[done]
        choices = [bindings[term.name]] if isinstance(term, Symbol) and term.name in bindings else left
        for at in choices:
            if next(tries) >= limit:
                return
            if left.get(at):
                left[at] -= 1
                for extended in _extend(term, at, found, bindings):
                    yield from assign(done + 1, extended)
                left[at] += 1

    return assign(0, start)


def _extend(term: Term, at: int, found: Found, bindings: Bindings) -> list[Bindings]:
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
