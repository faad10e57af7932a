"""Walks the data flow backwards through non-finite tensors, and applies the rules of blame to what it finds."""

import heapq
from collections import Counter
from typing import NamedTuple

from eagerdbg import blame
from eagerdbg.analysis.explain.choices import chooses_from
from eagerdbg.analysis.explain.scans import Habits, row_from
from eagerdbg.analysis.explain.scene import Scene
from eagerdbg.blame import Blame, Blames, Operands, Operation, Source, Suspect
from eagerdbg.families import CHOICES, lane_operands
from eagerdbg.log.layout import NONFINITE, Arrival
from eagerdbg.trace.model import Execution, Tensor
from eagerdbg.trace.trace import Trace

LONG_WALK = 1000  # Tensors. Past this, a walk that keeps coming to the same call sites skips the steps that repeat.
_TWINS_TRIED = 16


class Carrier(NamedTuple):
    """A tensor that carried the harm, and the kind that it was there."""

    tensor: int
    kind: int


class _Visit(NamedTuple):
    tensor: Tensor
    producer: Execution | None
    parents: list[Tensor]
    is_repeat: bool = False  # Its one parent is the same tensor of an earlier step.


class Lineage:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.habits = Habits(trace)
        self._known: dict[int, tuple[Suspect, Blames]] = {}

    def blames(self, number: int) -> Blames:
        """Only the tensor's non-finite ancestors are visited, each once, and without recursion."""
        for visit in reversed(self._walk(number)):
            self._known[visit.tensor.id] = _suspect(visit.tensor), self._blame(visit)
        return self._known[number][1]

    def path(self, number: int, harm: Blame) -> list[Carrier]:
        """From the origin on."""
        path = [Carrier(number, next(kind for kind, each in self.blames(number).items() if each is harm))]
        while (parent := self.blame_of(path[-1]).parent) is not None:
            path.append(Carrier(*parent))
        return path[::-1]

    def blame_of(self, carrier: Carrier) -> Blame:
        return self.blames(carrier.tensor)[carrier.kind]

    def _walk(self, number: int) -> list[_Visit]:
        """The ancestors that have no blames yet, latest first."""
        if number in self._known:
            return []
        visits: list[_Visit] = []
        found, queue = {number: self.trace.tensor(number)}, [-number]
        met: Counter[object] = Counter()
        # Many walks that are each short of the limit add up too.
        patience = LONG_WALK if len(self._known) < 3 * LONG_WALK else LONG_WALK // 50
        while queue:
            tensor = found[-heapq.heappop(queue)]
            producer = self.trace.producer(tensor)
            twin = None
            if producer is not None:
                met[producer.site, tensor.spec] += 1
                if len(visits) > patience and met[producer.site, tensor.spec] > 1:
                    twin = self._earlier_twin(tensor, producer)
            visits.append(_Visit(tensor, producer, [twin] if twin else self.parents(tensor, producer), bool(twin)))
            for parent in visits[-1].parents:
                if parent.nonfinite and parent.id not in found and parent.id not in self._known:
                    found[parent.id] = parent
                    heapq.heappush(queue, -parent.id)
        return visits

    def _earlier_twin(self, tensor: Tensor, producer: Execution) -> Tensor | None:
        slot = tensor.id - producer.outputs[0]
        for row in self.habits.earlier_twins(row_from(self.trace, producer.index))[:_TWINS_TRIED].tolist():
            twin = self.trace.tensor(int(self.trace.ops["first_output"][row]) + slot)
            if twin.id < tensor.id and not (twin.flags ^ tensor.flags) & NONFINITE:
                return twin
        return None

    def parents(self, tensor: Tensor, producer: Execution | None) -> list[Tensor]:
        if producer is None:
            numbers = list(tensor.sighting.parents if tensor.sighting else ())
        else:
            slot = tensor.id - producer.outputs[0]
            lane = lane_operands(producer.site.op_type, len(producer.inputs), len(producer.outputs), slot)
            numbers = [producer.inputs[position] for position in lane]
        return [self.trace.tensor(number) for number in numbers if number < tensor.id]

    def _blame(self, visit: _Visit) -> Blames:
        tensor, producer, parents, is_repeat = visit
        tainted: Operands = [self._known[parent.id] for parent in parents if parent.nonfinite]
        if producer is None or is_repeat:
            arrival = tensor.sighting.arrival if tensor.sighting else Arrival.CARRIED
            return blame.blame_arrival(arrival, _suspect(tensor), tainted)
        op = Operation(
            producer.site.name,
            producer.site.phase == "backward",
            blame.constant_kinds(self.trace.arguments(producer)),
            self.habits.kinds_before(row_from(self.trace, producer.index)),
        )
        if op.name in CHOICES:
            tainted = self._chosen(producer, tensor, op.constants, tainted)
        blames = blame.blame_result(op, _suspect(tensor), tainted)
        if all(parent.storage for parent in parents):
            return blames
        # An operand's record is lost, so the op may only have passed on what it was given.
        return {kind: each if each.parent else each._replace(source=Source.UNKNOWN) for kind, each in blames.items()}

    def _chosen(self, choice: Execution, result: Tensor, constants: int, operands: Operands) -> Operands:
        """Where a computed value meets a mask or a marker of its kind, it keeps its blame only if it was chosen."""
        intended = constants
        for _, blames in operands:
            intended |= sum(kind for kind, each in blames.items() if each.source <= Source.DATA)
        chosen = [(operand, dict(blames)) for operand, blames in operands]
        for kind in blame.kinds_in(intended & result.flags):
            for operand, blames in chosen:
                if kind in blames and blames[kind].source > Source.DATA:
                    is_chosen = chooses_from(Scene(self.trace, choice, result, kind), operand.id)
                    if is_chosen is None:
                        blames[kind] = blames[kind]._replace(doubtful=True)
                    elif not is_chosen:
                        del blames[kind]
        return chosen


def _suspect(tensor: Tensor) -> Suspect:
    counts = tensor.counts
    return Suspect(tensor.id, tensor.flags, tensor.spec.size, counts.nan, counts.pos_inf + counts.neg_inf)
