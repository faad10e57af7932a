"""What `diff` returns."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from eagerdbg.analysis.diff.comparison import Comparison
from eagerdbg.analysis.diff.fixes import usual_fix
from eagerdbg.analysis.places import Place
from eagerdbg.trace.model import Json


class Parting(NamedTuple):
    """Where the runs part, as a node of each."""

    a: int
    b: int
    kind: str  # A short, stable name for the reason. docs/verdicts.md lists them.
    reason: str
    fix: str = ""  # If there is a closer one than that of its kind.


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

    def errors(self) -> Json:
        return {name: getattr(self, name) for name in ("ops", "differing", "median_error", "largest_error")}

    def losses(self) -> Json:
        return {"loss_a": self.loss_a, "loss_b": self.loss_b}


@dataclass(frozen=True)
class Difference:
    verdict: Literal["same", "different", "unknown"]
    kind: str
    reason: str
    a: Place | None = None
    b: Place | None = None
    settings: list[Setting] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    by_step: list[Growth] = field(default_factory=list)
    by_module: list[Growth] = field(default_factory=list)
    ranks: tuple[int | None, int | None] = (None, None)
    comparison: Comparison | None = field(default=None, repr=False, compare=False)
    own_fix: str = ""

    @classmethod
    def at(cls, both: Comparison, parting: Parting) -> "Difference":
        a, b = both.a.place(parting.a), both.b.place(parting.b)
        return cls("different", parting.kind, parting.reason, a, b, own_fix=parting.fix)

    @property
    def fix(self) -> str:
        phases = {place.site.phase for place in (self.a, self.b) if place is not None}
        return self.own_fix or usual_fix(self.kind, in_optimizer=phases == {"optimizer"})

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
            "by_step": [{"step": each.where, **each.errors(), **each.losses()} for each in self.by_step],
            "by_module": [{"module": each.where, **each.errors()} for each in self.by_module],
            "ranks": list(self.ranks),
        }
