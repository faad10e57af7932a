"""Two aligned runs, with the verdict on each pair of results."""

from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np

from eagerdbg.analysis.bulk import blocks
from eagerdbg.analysis.diff.alignment import Side, align
from eagerdbg.analysis.diff.evidence import Evidence, Match, Tolerance
from eagerdbg.analysis.diff.flow import KEEPS_VALUES, Flow, is_over_lists
from eagerdbg.analysis.diff.keys import Computed, is_among, mix, pair_up, take_or
from eagerdbg.log.layout import Role
from eagerdbg.trace.columns import Column, spans
from eagerdbg.trace.trace import Trace


class Comparison:
    def __init__(self, a: Trace, b: Trace, tolerance: Tolerance) -> None:
        self.a, self.b = Flow(a, "A"), Flow(b, "B")
        self.flows = self.a, self.b
        self.tolerance = tolerance
        self.evidence = Evidence(self.a, self.b, tolerance)
        self.alignment = align(self.a, self.b, self.evidence.exact)
        self.partner = self.alignment.a.partner
        self.paired = np.arange(len(self.a), dtype=self.a.position_type)[self.partner >= 0]
        self.on_lists = self.a.by_site(is_over_lists)
        self.ours, self.theirs = self._paired_results()
        self.result_match = self.evidence.match(self.ours, self.theirs)

        self.match = np.where(self.partner >= 0, np.uint8(Match.SAME), np.uint8(Match.ONLY_A))  # By node of A.
        for match in (Match.ALIKE, Match.UNSEEN, Match.DIFFERENT):
            self.match[self.a.producer[self.ours[self.result_match == match]]] = match
        self.differs = self.match == Match.DIFFERENT

    def _paired_results(self) -> tuple[Column, Column]:
        a, b = self.flows
        most = int(a.result_count.sum(dtype=np.int64))
        ours, theirs, end = np.empty(most, a.position_type), np.empty(most, b.position_type), 0
        for nodes, _ in self.pairs():
            first, second, _ = self.results_of(nodes)
            start, end = end, end + len(first)
            ours[start:end], theirs[start:end] = first, second
        return ours[:end], theirs[:end]

    def results_of(self, nodes: Column) -> tuple[Column, Column, Column]:
        """A's tensors and B's that these paired nodes made, side by side, and how many each has."""
        a, b, partners = *self.flows, self.partner[nodes]
        counts = np.minimum(a.result_count[nodes], b.result_count[partners])
        ours, theirs = spans(a.first_result[nodes], counts), spans(b.first_result[partners], counts)
        lanes = np.flatnonzero(np.repeat(self.on_lists[nodes], counts))
        theirs[lanes] = self._in_our_order(ours[lanes], theirs[lanes])
        return ours, theirs, counts

    def _in_our_order(self, ours: Column, theirs: Column) -> Column:
        """An op over a list of parameters may visit them in any order. Names pair its results, and then values."""
        a, b = self.flows
        nodes, ordered = a.producer[ours], theirs.copy()
        our_rest = their_rest = np.arange(len(ours))
        for our_keys, their_keys in (a.name_keys, b.name_keys), (self.content(a), self.content(b)):
            in_a, in_b = our_keys[ours[our_rest]], their_keys[theirs[their_rest]]
            first, second = pair_up(mix(nodes[our_rest], in_a), mix(nodes[their_rest], in_b), evenly=False)
            known = in_a[first] > 0
            first, second = first[known], second[known]
            ordered[our_rest[first]] = theirs[their_rest[second]]
            our_rest, their_rest = np.delete(our_rest, first), np.delete(their_rest, second)
        ordered[our_rest] = theirs[their_rest]
        return ordered

    def operands_of(self, flow: Flow, nodes: Column) -> tuple[Column, Column, Column]:
        """The operands of these paired nodes, their partners' beside them, and the node that takes each.

        A node whose partner has another number of operands is left out.
        """
        other, partner = self.other(flow), self.side(flow).partner
        nodes = nodes[flow.operand_count[nodes] == other.operand_count[partner[nodes]]]
        return flow.all_operands(nodes), other.all_operands(partner[nodes]), np.repeat(nodes, flow.operand_count[nodes])

    def content(self, flow: Flow) -> Computed:
        """By tensor: equal for values that the two traces cannot tell apart, and 0 where they say nothing."""
        return flow.content(self.evidence.exact)

    def pairs(self) -> Iterator[tuple[Column, Column]]:
        """The paired nodes of A and their partners, a block at a time."""
        for block in blocks(len(self.paired)):
            nodes = self.paired[block].astype(int)
            yield nodes, self.partner[nodes].astype(int)

    def side(self, flow: Flow) -> Side:
        return self.alignment.a if flow is self.a else self.alignment.b

    def other(self, flow: Flow) -> Flow:
        return self.b if flow is self.a else self.a

    def in_order(self, flow: Flow, own: int, other: int) -> tuple[int, int]:
        """A node of this run and one of the other, as A's and B's."""
        return (own, other) if flow is self.a else (other, own)

    def single(self, flow: Flow) -> Column:
        """By node: whether only this run has it, in a step that both traces hold."""
        return self.side(flow).single()

    def marked_in(self, flow: Flow, role: Role, step: int) -> Column:
        """The tensors that had this role in a step, as A counts."""
        tensors, rows = flow.marked(role)
        return tensors[self.steps_of_marks(flow, rows) == step]  # type: ignore[no-any-return]

    def steps_of_marks(self, flow: Flow, rows: Column) -> Column:
        """As A counts."""
        steps: Column = flow.trace.tables["marks"]["step"][rows].astype(np.int64)
        return steps + self.alignment.offset if flow is self.b else steps

    @cached_property
    def lookalikes(self) -> dict[Flow, Column]:
        """By node: reshapes and copies are everywhere, so two from other lines with other results prove no kinship."""
        ours = self.differs & ~self.alignment.a.same_code & self.a.named(KEEPS_VALUES)
        return {self.a: ours, self.b: take_or(ours, self.alignment.b.partner, False)}

    @property
    def error(self) -> Computed:
        """By node of A: the largest relative error in its results, or NaN."""
        return Computed(len(self.a), np.float64, self._errors)

    def _errors(self, nodes: Column) -> Column:
        error = np.where(self.match[nodes] == Match.SAME, 0.0, np.nan)
        at = np.flatnonzero((self.match[nodes] != Match.SAME) & (self.partner[nodes] >= 0))
        ours, theirs, counts = self.results_of(nodes[at])
        unequal = (self.evidence.match(ours, theirs) != Match.SAME) & (self.a.size[ours] == self.b.size[theirs])
        np.fmax.at(error, np.repeat(at, counts)[unequal], self.evidence.error(ours[unequal], theirs[unequal]))
        return error

    @cached_property
    def settled(self) -> dict[Flow, Column]:
        """By tensor: whether the other run has the same value, however it got there. No difference comes this way."""
        a, b = self.flows
        settled = {flow: flow.blank.copy() for flow in self.flows}
        for flow in self.flows:
            singles = np.flatnonzero(take_or(self.side(flow).partner < 0, flow.producer, False))
            if len(singles):
                own, others = self.content(flow)[singles], self.content(self.other(flow))[:]
                settled[flow][singles] |= (own > 0) & is_among(own, others)

        # Norms can agree by design, as after a normalisation, so they count only if all of an op's results agree.
        for block in blocks(len(self.ours)):
            ours, theirs = self.ours[block], self.theirs[block]
            agreed = (self.result_match[block] == Match.SAME) | (self.match[a.producer[ours]] <= Match.ALIKE)
            settled[a][ours[agreed]] = settled[b][theirs[agreed]] = True

        # Paired ops may get equal operands from ops that are no pair.
        for nodes, _ in self.pairs():
            ours, theirs, _ = self.operands_of(a, nodes)
            rerouted = take_or(self.partner, a.producer[ours], -1) != b.producer[theirs]
            ours, theirs = ours[rerouted], theirs[rerouted]
            agreed = self.evidence.match(ours, theirs) <= Match.ALIKE
            settled[a][ours[agreed]] = settled[b][theirs[agreed]] = True
        return settled

    def ancestors(self, flow: Flow, tensors: Iterable[int], open_: Column) -> Column:
        """In order, the nodes behind these tensors, as far back as tensors are `open_`."""
        # A memoryview is the quickest to index from Python, and this may visit half of a long run.
        producer, passable = flow.producer.data, open_.data
        first, count, operands = flow.first_operand.data, flow.operand_count.data, flow.operand_list.data
        compared = self.side(flow).compared
        waiting = np.append(compared, False)  # The last is for -1, the producer of a tensor that has none.
        unvisited = waiting.data
        pending = [producer[tensor] for tensor in tensors]
        while pending:
            node = pending.pop()
            if unvisited[node]:
                unvisited[node] = False
                start = first[node]
                for tensor in operands[start : start + count[node]]:
                    if passable[tensor]:
                        pending.append(producer[tensor])
        return np.flatnonzero(compared & ~waiting[:-1])

    def counterpart(self, flow: Flow, node: int) -> int:
        """The other run's node at this point: its partner, or else the one after that of the last paired node."""
        partner = self.side(flow).partner
        if partner[node] >= 0:
            return int(partner[node])
        earlier = np.flatnonzero(partner[:node] >= 0)
        return min(int(partner[earlier[-1]]) + 1, len(self.other(flow)) - 1) if len(earlier) else 0
