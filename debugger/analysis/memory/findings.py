"""What `memory` finds, as plain data. Sizes are in bytes."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from eagerdbg.analysis.places import Place
from eagerdbg.trace.model import Json, Spec


@dataclass(frozen=True)
class Buffer:
    """One storage, described by the first tensor that lay in it."""

    place: Place
    tensor: int
    spec: Spec
    nbytes: int
    kind: str
    name: str  # Of a parameter, a module's buffer or a gradient.
    module: str

    def as_json(self) -> Json:
        facts = {"tensor": self.tensor, "dtype": self.spec.dtype, "shape": list(self.spec.shape), "kind": self.kind}
        names = {"name": self.name or None, "module": self.module or None}
        return {**self.place.as_json(), **facts, **names, "bytes": self.nbytes}


class Share(NamedTuple):
    """The buffers of one kind, line or module."""

    label: str
    nbytes: int
    buffers: int
    example: Buffer


Holder = Literal["unknown", "graph", "running total", "retained graph", "gradient graph", "concat"]
_FIXES: dict[Holder, str] = {
    "unknown": "unless you mean to collect them, look for the list, cache, hook or reference cycle that holds them",
    "graph": "if you append or sum this tensor, keep `.item()` or `.detach()`; evaluate under `no_grad()`",
    "running total": "store or add the `.item()` or `.detach()` of the value here; evaluate under `no_grad()`",
    "retained graph": "`.detach()` what this line takes over from the last step, and drop `retain_graph=True`",
    "gradient graph": "after `create_graph=True`, set each `.grad` to None and `.detach()` any gradient that you keep",
    "concat": "keep a running total or only the latest part, or write them out",
}


class Pile(NamedTuple):
    """Buffers that one op makes again and again while the earlier ones live on."""

    oldest: Buffer
    buffers: int  # At its highest, as is `nbytes`. Both include what its autograd graph holds.
    nbytes: int
    rounds: int
    unit: str  # What a round is: "step", "call" of the model, or "turn" of a loop.
    upstream: int  # How many other ops' results pile up with it, because its graph holds them.
    holder: Holder = "unknown"
    # The op that joins each round's graph to the last one's or, if the holder is unknown, that detached the tensor.
    holder_place: Place | None = None
    is_read_later: bool = False  # The oldest is read after the newest was made.

    @property
    def attached(self) -> bool:
        """It seems to have its autograd graph still."""
        return self.holder not in ("unknown", "concat")

    @property
    def running_total(self) -> Place | None:
        return self.holder_place if self.attached else None

    @property
    def detached_at(self) -> Place | None:
        return None if self.attached else self.holder_place

    @property
    def fix(self) -> str:
        return _FIXES[self.holder]

    def as_json(self) -> Json:
        return {
            **self.oldest.as_json(),
            "buffers": self.buffers,
            "bytes": self.nbytes,
            "bytes_per_round": self.nbytes // self.rounds,
            "rounds": self.rounds,
            "unit": self.unit,
            "attached": self.attached,
            "holder": self.holder,
            "detached_at": self.detached_at and self.detached_at.as_json(),
            "upstream": self.upstream,
            "running_total": self.running_total and self.running_total.as_json(),
            "fix": self.fix,
        }


class GrowingGraph(NamedTuple):
    """An op that joins each step's autograd graph to the last one's. The graph's nodes are no tensors."""

    place: Place
    steps: int

    @property
    def fix(self) -> str:
        return "update this under `no_grad()`, or from the `.detach()` or `.item()` of the new value"

    def as_json(self) -> Json:
        return {**self.place.as_json(), "steps": self.steps, "fix": self.fix}


class UnusedGraph(NamedTuple):
    """What the model's runs from one line have saved for a backward pass that never comes."""

    largest: Buffer
    buffers: int
    nbytes: int

    @property
    def fix(self) -> str:
        return "run this under `torch.no_grad()`; `model.eval()` does not turn gradients off"

    def as_json(self) -> Json:
        facts = {"buffers": self.buffers, "bytes": self.nbytes, "fix": self.fix}
        return {**self.largest.as_json(), **facts, "call": self.largest.place.site.stack.calling_frame.as_json()}


class Pinned(NamedTuple):
    """Buffers from one op that live on while only small views of them are in use."""

    base: Buffer
    view: Buffer
    buffers: int
    nbytes: int
    view_bytes: int

    @property
    def fix(self) -> str:
        return "keep a copy of the view (`.clone()` or `.copy()`), so that the rest can be freed"

    def as_json(self) -> Json:
        sizes = {"buffers": self.buffers, "bytes": self.nbytes, "view_bytes": self.view_bytes}
        return {**self.base.as_json(), **sizes, "view": self.view.as_json(), "fix": self.fix}


class Plan(NamedTuple):
    """One arena for the buffers of the executions `first` to `last`, among which is the peak."""

    nbytes: int
    buffers: int
    first: int
    last: int


class Moment(NamedTuple):
    """The highest point of a stretch of the run."""

    index_: int
    step: int
    nbytes: int


@dataclass(frozen=True)
class DeviceMemory:
    device: str
    peak_bytes: int
    peak: Place
    alive: int  # Buffers, at the peak. The lists that follow are of those, the largest first.
    by_kind: list[Share]
    by_line: list[Share]
    by_module: list[Share]
    largest: list[Buffer]
    needed_bytes: int  # The peak if each buffer were freed right after its last use.
    plan: Plan
    timeline: list[Moment]
    steps: tuple[int, int]  # The first and the last of the timeline.
    piles: list[Pile]
    pinned: list[Pinned]
    unused_graphs: list[UnusedGraph]  # But for those that are a pile.

    def as_json(self) -> Json:
        return {
            "device": self.device,
            "peak_bytes": self.peak_bytes,
            "peak": self.peak.as_json(),
            "planned_bytes": self.plan.nbytes,
            "plan": {"buffers": self.plan.buffers, "first_index": self.plan.first, "last_index": self.plan.last},
            "needed_bytes": self.needed_bytes,
            "alive": self.alive,
            "by_kind": [_sized(each, kind=each.label) for each in self.by_kind],
            "by_line": [_sized(each, **each.example.place.as_json()) for each in self.by_line],
            "by_module": [_sized(each, module=each.label or None) for each in self.by_module],
            "largest": [each.as_json() for each in self.largest],
            "piles": [each.as_json() for each in self.piles],
            "pinned": [each.as_json() for each in self.pinned],
            "unused_graphs": [each.as_json() for each in self.unused_graphs],
            "timeline": [{"index": index, "step": step, "bytes": nbytes} for index, step, nbytes in self.timeline],
        }


@dataclass(frozen=True)
class MemoryReport:
    devices: list[DeviceMemory]  # Accelerators first, and then by their peaks.
    growing_graphs: list[GrowingGraph]  # But for those that hold a pile.
    inferred: bool  # Lifetimes end at the last read, because the trace has no frees.
    caveats: list[str]
    rank: int | None

    @property
    def main(self) -> DeviceMemory:
        return self.devices[0]

    def as_json(self) -> Json:
        return {
            **self.main.as_json(),
            "growing_graphs": [each.as_json() for each in self.growing_graphs],
            "lifetimes": "inferred" if self.inferred else "recorded",
            "caveats": self.caveats,
            "rank": self.rank,
            "other_devices": [each.as_json() for each in self.devices[1:]],
        }


def _sized(share: Share, **facts: Any) -> Json:
    return {**facts, "bytes": share.nbytes, "buffers": share.buffers}
