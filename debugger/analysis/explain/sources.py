"""Where a tensor comes from, looking past the ops that only passed it on."""

from collections.abc import Callable

from eagerdbg.analysis.places import place_of
from eagerdbg.analysis.wording import line_of
from eagerdbg.families import MOVES
from eagerdbg.log.layout import BLANK, Arrival
from eagerdbg.trace.model import Execution, Site, Tensor
from eagerdbg.trace.trace import Trace

_KEEP_VALUES = MOVES | {"cast"}
_MAKE_CONSTANTS = {"enter", "fill", "ones_like", "zeros_like"}
_KEEP_TRUTH_VALUES = (_KEEP_VALUES | {"rsub"}) - {"where"}  # `rsub` is in `1 - mask`.


def line_that_made(trace: Trace, tensor: Tensor) -> str:
    place = place_of(trace, tensor)
    return line_of(place.site.stack) if place else "an unknown line"


def source_of(trace: Trace, tensor: Tensor, through: Callable[[Site], bool] = lambda site: True) -> Tensor | None:
    """The main operand of the op that made it. It has to be older, or a damaged trace could lead in a circle."""
    producer = trace.producer(tensor)
    if producer is None or not producer.inputs or not through(producer.site):
        return None
    source = _computed_branch(trace, producer) if producer.site.name == "where" else producer.inputs[0]
    return trace.tensor(source) if source < tensor.id else None


def _computed_branch(trace: Trace, where: Execution) -> int:
    """Between two constants, it is the condition that shapes the result."""
    condition, *branches = where.inputs
    for branch in branches:
        maker = trace.producer(trace.tensor(branch))
        if maker and maker.inputs and maker.site.name not in _MAKE_CONSTANTS:
            return branch
    return condition


def original_of(trace: Trace, tensor: Tensor, through: Callable[[Site], bool]) -> Tensor:
    """The tensor from which a chain of such ops made this one."""
    while source := source_of(trace, tensor, through):
        tensor = source
    return tensor


def last_write(trace: Trace, tensor: Tensor) -> Tensor | None:
    """The part that was last written, of an array that the program updates through views."""
    parents = tensor.sighting.parents if tensor.sighting and tensor.sighting.arrival is Arrival.DERIVED else ()
    written = trace.tensor(max(parents)) if parents and max(parents) < tensor.id else None
    return written if written and written.producer is not None and not written.flags & BLANK else None


def maker_of(trace: Trace, tensor: Tensor) -> Execution | None:
    """The op that computed its values."""
    return trace.producer(original_of(trace, tensor, lambda site: site.name in _KEEP_VALUES))


def latest_maker_of(trace: Trace, tensor: Tensor) -> Execution | None:
    """The same, but of a table that is filled row by row, the op that computed the last row."""
    table = original_of(trace, tensor, lambda site: site.name in _KEEP_VALUES and site.name != "scatter")
    filler = trace.producer(table)
    row = trace.tensor(filler.inputs[-1]) if filler and filler.site.name == "scatter" and filler.inputs else None
    return maker_of(trace, row or last_write(trace, table) or table)


def is_made_from_constants(trace: Trace, tensor: Tensor) -> bool:
    """Whether its op was given a table that nothing computed, or truth values."""
    table = source_of(trace, tensor)
    if table is None:
        return False
    maker = maker_of(trace, table)
    return maker is None or not maker.inputs or holds_truth_values(trace, table)


def holds_truth_values(trace: Trace, tensor: Tensor) -> bool:
    """Whether it is boolean, or was cast or moved from a tensor that is."""
    while tensor.spec.dtype != "bool":
        source = source_of(trace, tensor, lambda site: site.name in _KEEP_TRUTH_VALUES)
        if source is None:
            return False
        tensor = source
    return True
