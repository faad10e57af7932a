"""Explains a run of several processes, following a fault through collectives to the rank where it began."""

from dataclasses import replace

import numpy as np

from eagerdbg.analysis.explain.findings import Explanation
from eagerdbg.analysis.explain.harm import Harm, Harms
from eagerdbg.analysis.explain.verdict import explain, explain_harm
from eagerdbg.blame import most_suspect
from eagerdbg.families import is_collective
from eagerdbg.log.layout import BLANK, Arrival, Role
from eagerdbg.trace.model import Execution, Mark
from eagerdbg.trace.processes import working_processes
from eagerdbg.trace.query import rows_at_sites
from eagerdbg.trace.trace import Trace

_MAX_HOPS = 64  # A pipeline passes a value on once for each stage.


def explain_run(traces: list[Trace]) -> Explanation:
    """The earliest fault of any process. A process that recorded no op, such as a launcher, has no say."""
    working = working_processes(traces)
    explanations = [_follow(trace, explain(trace), working) for trace in working]
    return min(explanations, key=_urgency)


def _urgency(explanation: Explanation) -> tuple[float, ...]:
    cause, damage = explanation.cause, explanation.damage
    # When one rank dies of an error, the others die in their next collective.
    raised_in_collective = cause is not None and damage is None and is_collective(cause.place.site.op_type)
    step = damage.step if damage else cause.place.step if cause else np.inf
    return raised_in_collective, step, cause is None, explanation.verdict == "healthy"


def _follow(trace: Trace, explanation: Explanation, traces: list[Trace]) -> Explanation:
    here, part = trace, explanation
    for _ in range(_MAX_HOPS):
        collective = _delivering_collective(here, part)
        if collective is None:
            break
        senders = (other for other in traces if other is not here)
        sent = next(filter(None, (_sent_by(sender, here, collective) for sender in senders)), None)
        if sent is None:
            return _from_another_rank(explanation, collective)
        here, part = sent
    if part is explanation or explanation.damage is None:
        return explanation
    damage = explanation.damage
    if trace.rank is not None:
        damage = replace(damage, what=f"{damage.what} on rank {trace.rank}")
    return replace(part, damage=damage, path=[*part.path, *explanation.path])


def _delivering_collective(trace: Trace, explanation: Explanation) -> Execution | None:
    """The collective that brought the harm in, if no local op explains it."""
    sighting = trace.tensor(explanation.path[0].tensor).sighting if explanation.path else None
    if sighting is not None and sighting.arrival in (Arrival.RECEIVED, Arrival.DERIVED):
        for parent in map(trace.tensor, reversed(sighting.parents)):
            producer = trace.producer(parent)
            if parent.flags & BLANK and producer is not None and is_collective(producer.site.op_type):
                return producer
    return None


def _collectives_in(trace: Trace, step: int) -> list[Execution]:
    rows = rows_at_sites(trace, lambda site: is_collective(site.op_type)) & (trace.ops["step"] == step)
    return [trace.execution_at(row) for row in np.flatnonzero(rows).tolist()]


def _sent_by(sender: Trace, receiver: Trace, collective: Execution) -> tuple[Trace, Explanation] | None:
    """Ranks run their collectives in one order, so the counterpart comes first. A send has none by name."""

    def namesakes(executions: list[Execution]) -> list[Execution]:
        return [each for each in executions if each.site.op_type == collective.site.op_type]

    candidates = _collectives_in(sender, collective.step)
    position = namesakes(_collectives_in(receiver, collective.step)).index(collective)
    harms = Harms(sender)
    for execution in namesakes(candidates)[position : position + 1] or candidates:
        for number in execution.inputs:
            if blame := most_suspect(harms.lineage.blames(number).values()):
                mark = Mark(number, Role.READ, execution.index, execution.step, "", execution.site.stack)
                return sender, explain_harm(harms, Harm(mark, blame))
    return None


def _from_another_rank(explanation: Explanation, collective: Execution) -> Explanation:
    damage = explanation.damage
    what = f"{damage.what} {damage.kind} in step {damage.step}" if damage else "a result non-finite"
    summary = f"a value that came through {collective.site.name} from another rank, or overflowed in it, makes {what}"
    advice = "explain the whole trace, with every rank in it and without --rank"
    return replace(explanation, verdict="unknown", summary=summary, cause=None, advice=advice)
