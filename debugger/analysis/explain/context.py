"""The non-finite values that a user may come across in the trace, and that are not the cause."""

import re
from collections import Counter

from eagerdbg.analysis.explain.harm import Harms
from eagerdbg.analysis.explain.lineage import Lineage
from eagerdbg.analysis.explain.scans import row_from
from eagerdbg.analysis.places import place_of
from eagerdbg.analysis.wording import line_of, op_at_line, op_phrase
from eagerdbg.blame import Source
from eagerdbg.families import ENTRIES
from eagerdbg.log.layout import KIND_NAMES
from eagerdbg.text import plural
from eagerdbg.trace.model import Execution, Site

_LISTED = 3
_MAX_SITES = 400


def harmless_values(harms: Harms, before: int | None = None, named: str = "") -> list[str]:
    """Of the executions before a given index. Lines that the text `named` speaks of are left out."""
    trace, habits = harms.trace, harms.lineage.habits
    end = len(trace) if before is None else row_from(trace, before)
    rows = habits.novelties[habits.novelties < end][:_MAX_SITES]
    totals: Counter[str] = Counter()
    notes = [] if before is None else _earlier_read(harms, before)
    named = " ".join([named, *notes])
    for row, count in zip(rows.tolist(), habits.repeats(rows, end).tolist(), strict=True):
        execution = trace.execution_at(row)
        line = line_of(execution.site.stack)
        # Derivatives make and drop infinities of their own, which are nothing that the user wrote.
        shown = not execution.site.derivative and not re.search(rf"{re.escape(line)}\b", named)
        if shown and (what := _made_here(harms.lineage, execution)):
            totals[f"{what} at {line}"] += count
    notes += [f"{what} did no harm ({plural(count, 'time')})" for what, count in list(totals.items())[:_LISTED]]
    last_step = int(trace.ops["step"][end]) if end < len(trace) else None
    if skips := sum(last_step is None or step < last_step for step in harms.skipped_steps):
        notes.append(f"the loss scaler skipped {plural(skips, 'step')} whose gradients overflowed, as it is meant to")
    return notes


def _earlier_read(harms: Harms, before: int) -> list[str]:
    """A lesser fault of its own, which must not be called harmless."""
    read = harms.read_out()
    place = read and place_of(harms.trace, harms.trace.tensor(read.blame.origin))
    if not read or read.doubt or not place or read.mark.index_ > before:
        return []
    kind = KIND_NAMES[read.blame.kind]
    return [f"before that, {kind} from {op_at_line(place.site)} was read at {line_of(read.mark.stack)}"]


def _made_here(lineage: Lineage, execution: Execution) -> str | None:
    for number in execution.outputs:
        for kind, blame in lineage.blames(number).items():
            if blame.origin == number:
                return f"{KIND_NAMES[kind]} {_how_made(blame.source, execution.site)}"
    return None


def _how_made(source: Source, site: Site) -> str:
    if source is Source.COMPUTED:
        return f"from {op_phrase(site)}"
    return "in the data" if source is Source.DATA and site.name in ENTRIES else "written on purpose"
