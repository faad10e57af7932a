"""What `explain` returns."""

from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from eagerdbg.analysis.places import Place
from eagerdbg.trace.model import Json


class Reason(NamedTuple):
    kind: str  # A short, stable name, such as `log-of-zero`.
    text: str
    fix: str


@dataclass(frozen=True)
class Operand:
    """Of an op that raised."""

    tensor: int
    description: str  # Such as "float32[8, 4], the parameter head.weight".
    made: Place | None

    def as_json(self) -> Json:
        return {"tensor": self.tensor, "description": self.description, "made": self.made and self.made.as_json()}


@dataclass(frozen=True)
class Element:
    position: tuple[int, ...]
    operands: dict[str, float]
    result: float
    gradient: bool = False  # The operands are those of a forward op, and the result is part of its gradient.


@dataclass(frozen=True)
class Cause:
    place: Place
    kind: str
    reason: str
    fix: str
    elements: tuple[Element, ...] = ()  # The first few offending ones.
    samples: tuple[int, ...] = ()  # The rows of the batch that they belong to, when those are few.
    operands: tuple[Operand, ...] = ()
    rule: str | None = None  # The lint rule that the fix comes from.

    def adding(self, words: str) -> "Cause":
        return replace(self, reason=self.reason + words)

    def as_json(self) -> Json:
        return {
            **self.place.as_json(),
            "kind": self.kind,
            "reason": self.reason,
            "fix": self.fix,
            "rule": self.rule,
            "elements": [{**vars(element), "position": list(element.position)} for element in self.elements],
            "samples": list(self.samples),
            "operands": [operand.as_json() for operand in self.operands],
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
    advice: str = ""  # How to record again to learn more.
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
