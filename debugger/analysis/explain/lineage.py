"""Walks the data flow backwards through non-finite tensors, and applies the rules of blame to what it finds."""

from eagerdbg import blame
from eagerdbg.blame import Blame, Blames, Operation, Source, Suspect
from eagerdbg.families import lane_operands
from eagerdbg.log.layout import Arrival
from eagerdbg.trace.model import Execution, Tensor
from eagerdbg.trace.trace import Trace


class Lineage:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self._known: dict[int, tuple[Suspect, Blames]] = {}

    def blames(self, number: int) -> Blames:
        """Only the tensor's non-finite ancestors are visited, each once, and without recursion."""
        unknown: dict[int, tuple[Tensor, Execution | None, list[Tensor]]] = {}
        frontier = [self.trace.tensor(number)]
        while frontier:
            tensor = frontier.pop()
            if tensor.id not in self._known and tensor.id not in unknown:
                producer = self.trace.producer(tensor)
                parents = self._parents(tensor, producer)
                unknown[tensor.id] = tensor, producer, parents
                frontier += [parent for parent in parents if parent.nonfinite]
        for each in sorted(unknown):
            self._known[each] = _suspect(unknown[each][0]), self._blame(*unknown[each])
        return self._known[number][1]

    def path(self, number: int, harm: Blame) -> list[tuple[int, int]]:
        """The tensors that carried the harm, each with the kind that it was there, from the origin on."""
        kind = next(kind for kind, each in self.blames(number).items() if each is harm)
        path = [(number, kind)]
        while (parent := self._known[path[-1][0]][1][path[-1][1]].parent) is not None:
            path.append(parent)
        return path[::-1]

    def _parents(self, tensor: Tensor, producer: Execution | None) -> list[Tensor]:
        if producer is None:
            numbers = list(tensor.sighting.parents if tensor.sighting else ())
        else:
            slot = tensor.id - producer.outputs[0]
            lane = lane_operands(producer.site.op_type, len(producer.inputs), len(producer.outputs), slot)
            numbers = [producer.inputs[position] for position in lane]
        return [self.trace.tensor(number) for number in numbers if number < tensor.id]

    def _blame(self, tensor: Tensor, producer: Execution | None, parents: list[Tensor]) -> Blames:
        tainted = [self._known[parent.id] for parent in parents if parent.nonfinite]
        if producer is None:
            arrival = tensor.sighting.arrival if tensor.sighting else Arrival.CARRIED
            return blame.blame_arrival(arrival, _suspect(tensor), tainted)
        site = producer.site
        op = Operation(site.name, site.phase == "backward", blame.constant_kinds(self.trace.arguments(producer)))
        blames = blame.blame_result(op, _suspect(tensor), tainted)
        if all(parent.storage for parent in parents):
            return blames
        # An operand's record is lost, so the op may only have passed on what it was given.
        return {kind: each if each.parent else each._replace(source=Source.UNKNOWN) for kind, each in blames.items()}


def _suspect(tensor: Tensor) -> Suspect:
    return Suspect(tensor.id, tensor.flags, tensor.spec.size, tensor.counts.nan)
