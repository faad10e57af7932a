"""What `replay` returns."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from eagerdbg.trace.model import Execution, Json


def is_upstream_gradient(op: Execution, failing: Execution) -> bool:
    """It belongs to another derivative. That gradient only scales what goes wrong in this one."""
    return bool(op.site.derivative) and op.forward != failing.forward


class OpError(NamedTuple):
    """How one op's result in the recorded dtype differs from that of the float64 run."""

    execution: Execution
    dtype: str
    error: float  # The largest difference over the largest magnitude, among the finite elements.
    lost: int  # Elements that are 0, NaN or infinite in the recorded dtype only.
    beyond_tolerance: bool
    recorded: float | None  # These two are of the element that leads to the offending one, where there is just one.
    in_float64: float | None
    by_framework: bool  # The engine lacks the op.
    only_scales: bool  # It reaches the failing op only through the gradient that comes from another derivative.

    def as_json(self) -> Json:
        fields = self._asdict()
        return {**fields.pop("execution").as_json(), **fields}


class Finiteness(NamedTuple):
    value: bool
    gradient: bool


@dataclass(frozen=True)
class Trial:
    """A formula and its rewrite, run in the recorded dtypes on the recorded numbers."""

    rule: str
    kind: str
    pattern: str
    fix: str
    before: Finiteness | None  # None when its operands were not kept.
    after: Finiteness | None

    def as_json(self) -> Json:
        before, after = (each and each._asdict() for each in (self.before, self.after))
        return {**vars(self), "before": before, "after": after, "finite": self.after and all(self.after)}


@dataclass(frozen=True)
class Replay:
    verdict: Literal["precision", "formula", "finite", "nothing", "unknown"]
    summary: str
    execution: Execution | None = None
    reproduced: bool = False
    finite_in_float64: bool | None = None
    position: tuple[int, ...] | None = None  # Of the first offending element.
    ops: list[OpError] = field(default_factory=list)
    rewrite: Trial | None = None
    script: str | None = field(default=None, repr=False)
    notes: list[str] = field(default_factory=list)
    advice: str = ""  # What would let it tell more.
    rank: int | None = None  # Of the process that ran the execution.

    @property
    def first_beyond_tolerance(self) -> OpError | None:
        return next((op for op in self.ops if op.beyond_tolerance), None)

    def as_json(self) -> Json:
        first = self.first_beyond_tolerance
        return {
            "reproduced": self.reproduced,
            "finite_in_float64": self.finite_in_float64,
            "verdict": self.verdict,
            "summary": self.summary,
            "op": self.execution and self.execution.as_json(),
            "rank": self.rank,
            "position": self.position and list(self.position),
            "first_beyond_tolerance": first and first.as_json(),
            "ops": [op.as_json() for op in self.ops],
            "rewrite": self.rewrite and self.rewrite.as_json(),
            "notes": self.notes,
            "advice": self.advice or None,
        }
