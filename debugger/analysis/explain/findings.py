"""What `explain` returns."""

from dataclasses import dataclass, field
from typing import Literal

from eagerdbg.trace.model import Execution, Json, Sighting, Site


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

    def as_json(self) -> Json:
        return {"index": self.index, "step": self.step, **self.site.as_json()}


@dataclass(frozen=True)
class Element:
    position: tuple[int, ...]
    operands: dict[str, float]  # By parameter name.
    result: float


@dataclass(frozen=True)
class Cause:
    place: Place
    kind: str  # A short, stable name for the reason, such as `log-of-zero`.
    reason: str
    fix: str
    elements: tuple[Element, ...] = ()  # The first few offending ones.
    samples: tuple[int, ...] = ()  # The rows of the batch that they belong to, when those are few.

    def as_json(self) -> Json:
        return {
            **self.place.as_json(),
            "kind": self.kind,
            "reason": self.reason,
            "fix": self.fix,
            "elements": [{**vars(element), "position": list(element.position)} for element in self.elements],
            "samples": list(self.samples),
        }


@dataclass(frozen=True)
class Link:
    """One tensor on the way from the cause to the damage."""

    place: Place
    tensor: int
    kind: str  # NaN, inf or -inf.

    def as_json(self) -> Json:
        return {**self.place.as_json(), "tensor": self.tensor, "kind": self.kind}


@dataclass(frozen=True)
class Damage:
    what: str  # Such as "the gradient of head.weight".
    kind: str
    step: int
    tensor: int


@dataclass(frozen=True)
class Explanation:
    verdict: Literal["fault", "healthy", "unknown"]
    summary: str
    cause: Cause | None = None
    damage: Damage | None = None
    path: list[Link] = field(default_factory=list)
    context: list[str] = field(default_factory=list)
    advice: str = ""  # For `unknown`: what would settle it.
    rank: int | None = None

    def as_json(self) -> Json:
        rank = {} if self.rank is None else {"rank": self.rank}
        return {
            "verdict": self.verdict,
            "cause": self.cause and {**self.cause.as_json(), **rank},
            "summary": self.summary,
            "damage": self.damage and vars(self.damage),
            "path": [link.as_json() for link in self.path],
            "context": self.context,
            "advice": self.advice or None,
        }
