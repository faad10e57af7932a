"""Which of a run's processes an explanation speaks of. A fault may pass through several, whose indexes overlap."""

from collections.abc import Sequence

from eagerdbg.analysis.explain import Explanation
from eagerdbg.analysis.places import Place
from eagerdbg.trace.processes import working_processes
from eagerdbg.trace.trace import Trace


def blamed_process(traces: Sequence[Trace], explanation: Explanation) -> Trace:
    """The one that holds the cause, or else the first that has executions."""
    working = working_processes(traces)
    return min(working, key=lambda trace: (trace.rank != explanation.rank, not chain_in(trace, working, explanation)))


def chain_in(trace: Trace, traces: Sequence[Trace], explanation: Explanation) -> list[int]:
    """The indexes of this process's executions on the way from the cause to the damage."""
    places = [each.place for each in (explanation.cause, *explanation.path) if each]
    is_alone = working_processes(traces) == [trace]
    return sorted({place.index for place in places if is_alone or _ran_in(trace, place)})


def _ran_in(trace: Trace, place: Place) -> bool:
    """Each process has its own objects for its stacks."""
    row = trace.row_of(place.index)
    return row is not None and trace.execution_at(row).site.own_stack is place.site.own_stack
