"""A stretch of ops that only one of the runs has."""

from dataclasses import dataclass
from functools import cached_property

from eagerdbg.analysis.diff.comparison import Comparison
from eagerdbg.analysis.diff.findings import Parting
from eagerdbg.analysis.diff.flow import KEEPS_VALUES, Flow
from eagerdbg.analysis.diff.keys import take_or
from eagerdbg.analysis.diff.phrases import line_at, op_of
from eagerdbg.analysis.wording import listing
from eagerdbg.log.layout import VIEW
from eagerdbg.trace.model import Site

_CONSTANTS = {"fill", "zeros", "ones", "empty"}
_LONGEST = 2000  # Of a longer detour, only the last nodes are looked at.


@dataclass(frozen=True)
class Detour:
    """`nodes` are in order. `end` is where they meet the other run again."""

    both: Comparison
    flow: Flow
    nodes: list[int]
    end: int

    @classmethod
    def behind(cls, both: Comparison, flow: Flow, tensors: list[int], end: int) -> "Detour":
        own = take_or(both.single(flow) | both.lookalikes[flow], flow.producer, False)
        # A sign flip or a transpose has the norm of its operand, so norms alone do not close a detour.
        open_ = own & ~(both.settled[flow] if both.evidence.exact else flow.blank)
        nodes = both.ancestors(flow, [tensor for tensor in tensors if own[tensor]], open_)
        return cls(both, flow, nodes[-_LONGEST:].tolist(), end)

    @cached_property
    def sites(self) -> dict[int, Site]:
        return {node: self.flow.site(node) for node in self.nodes}

    @cached_property
    def working(self) -> list[int]:
        """The nodes that do more than pass values on."""
        return [node for node, site in self.sites.items() if site.name not in KEEPS_VALUES]

    @cached_property
    def start(self) -> int:
        """The first node that computes on what both runs share, rather than on constants of its own."""
        flow = self.flow
        on_shared: set[int] = set()
        for node in self.nodes:
            for tensor in flow.operands(node):
                source = flow.producer[tensor]
                shared = source not in self.sites and flow.floating[tensor] and flow.site(source).name not in _CONSTANTS
                if shared or source in on_shared:
                    on_shared.add(node)
        choices = [node for node in self.working if node in on_shared] or self.working or self.nodes
        computing = [node for node in choices if not flow.flags[flow.first_result[node]] & VIEW]
        return (computing or choices or [self.end])[0]

    def told(self) -> str:
        nodes = [node for node in self.working if node >= self.start]
        ops, lines = (listing(phrase(self.flow, node) for node in nodes) for phrase in (op_of, line_at))
        return f"{ops} at {lines}"

    def parting(self, own: int, other: int, kind: str, reason: str, fix: str = "") -> Parting:
        return Parting(*self.both.in_order(self.flow, own, other), kind, reason, fix)
