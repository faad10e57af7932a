"""The point of a run that a finding names."""

from dataclasses import dataclass, replace

from eagerdbg.trace.model import Execution, Json, Sighting, Site, Tensor
from eagerdbg.trace.trace import Trace


@dataclass(frozen=True)
class Place:
    """An execution, or the point at which a tensor was first seen."""

    index: int
    step: int
    site: Site

    @classmethod
    def of(cls, where: Execution | Sighting) -> "Place":
        if isinstance(where, Execution):
            return cls(where.index, where.step, where.site)
        return cls(where.index, where.step, Site("", "data", where.stack, where.stack))

    def in_phase(self, phase: str) -> "Place":
        """For what a recorder cannot always tell as it runs, such as an update that the program writes itself."""
        return replace(self, site=replace(self.site, phase=phase))

    def as_json(self) -> Json:
        return {"index": self.index, "step": self.step, **self.site.as_json()}


def place_of(trace: Trace, tensor: Tensor) -> Place | None:
    where = trace.producer(tensor) or tensor.sighting
    return Place.of(where) if where else None
