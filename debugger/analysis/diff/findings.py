"""What `diff` returns."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from eagerdbg.analysis.diff.comparison import Comparison
from eagerdbg.analysis.explain.findings import Place
from eagerdbg.trace.model import Json


class Parting(NamedTuple):
    """Where the runs part, as a node of each."""

    a: int
    b: int
    kind: str  # A short, stable name for the reason. docs/diff.md lists them.
    reason: str
    fix: str = ""


class Setting(NamedTuple):
    name: str
    a: str
    b: str


class Growth(NamedTuple):
    """The paired ops of one step or one module."""

    where: int | str
    ops: int
    differing: int
    median_error: float | None  # Among those that are not equal.
    largest_error: float | None
    loss_a: float | None = None
    loss_b: float | None = None


@dataclass(frozen=True)
class Difference:
    verdict: Literal["same", "different", "unknown"]
    kind: str
    reason: str
    a: Place | None = None
    b: Place | None = None
    fix: str = ""
    settings: list[Setting] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    by_step: list[Growth] = field(default_factory=list)
    by_module: list[Growth] = field(default_factory=list)
    ranks: tuple[int | None, int | None] = (None, None)
    comparison: Comparison | None = field(default=None, repr=False, compare=False)

    def as_json(self) -> Json:
        return {
            "verdict": self.verdict,
            "a": self.a and self.a.as_json(),
            "b": self.b and self.b.as_json(),
            "reason": self.reason,
            "kind": self.kind,
            "fix": self.fix or None,
            "settings": [setting._asdict() for setting in self.settings],
            "notes": self.notes,
            "by_step": [_growth_json("step", growth) for growth in self.by_step],
            "by_module": [_growth_json("module", growth) for growth in self.by_module],
            "ranks": list(self.ranks),
        }


def _growth_json(unit: str, growth: Growth) -> Json:
    names = [unit, *growth._fields[1 : None if unit == "step" else -2]]
    return dict(zip(names, growth, strict=False))
