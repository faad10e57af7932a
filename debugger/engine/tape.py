"""The record of eager ops from which their gradients are found."""

import itertools
import weakref
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from eagerdbg.engine.observe import Cell
from eagerdbg.engine.ops import Op
from eagerdbg.engine.shapes import Attrs

if TYPE_CHECKING:
    from eagerdbg.engine.eager import Tensor

_serials = itertools.count()


class Step(NamedTuple):
    """An op on the tape, with the values that it saw, whatever has been assigned to their tensors since."""

    op: Op
    operands: Sequence[Cell]
    attrs: Attrs
    result: Cell
    token: Any  # The observer's.
    module: str


class Link:
    """A tensor's place on the tape. A parameter's has no step."""

    __slots__ = ("parameter", "parents", "serial", "step")

    def __init__(self, step: Step | None = None, parents: Sequence["Link | None"] = ()) -> None:
        self.step, self.parents, self.serial = step, parents, next(_serials)
        self.parameter: weakref.ref[Tensor] | None = None


def ancestry(start: Link) -> list[Link]:
    """Everything on the tape that `start` depends on, latest first."""
    seen, pending = {start}, [start]
    while pending:
        for parent in pending.pop().parents:
            if parent is not None and parent not in seen:
                seen.add(parent)
                pending.append(parent)
    return sorted(seen, key=lambda link: -link.serial)


def downstream(links: Sequence[Link], sources: Iterable[Link]) -> list[Link]:
    """The sources among `links` and those that depend on one. Both lists are latest first."""
    reached = set(sources)
    for link in reversed(links):
        if not reached.isdisjoint(link.parents):
            reached.add(link)
    return [link for link in links if link in reached]
