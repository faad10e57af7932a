"""The comparison behind `diff`, on indexed traces: equal ones, ones that part halfway, and ones with ops inserted."""

from collections.abc import Iterator
from pathlib import Path

import traces
from measuring import Settings, best, cpu_timed
from rows import A_FEW_SECONDS, NEAR_LINEAR, PYTHON, Row, at_most, counts, figures, growth

from eagerdbg.analysis.diff import diff, side_by_side
from eagerdbg.modes import DEFAULT_MODE, Mode
from eagerdbg.trace.trace import Trace

LENGTHS = (100_000, traces.MILLION)
# The mode of both runs, whether the second parts from the first, and after how many of its ops one is inserted.
CASES = {
    "equal": (Mode.FULL_HEALTH, False, None),
    "parting halfway": (Mode.FULL_HEALTH, True, None),
    "1 op in 100 inserted": (Mode.FULL_HEALTH, False, 100),
    "1 op in 3 inserted": (Mode.FULL_HEALTH, False, 2),
    "1 op in 3 inserted, parting halfway": (Mode.FULL_HEALTH, True, 2),
    "parting halfway, in the default mode": (DEFAULT_MODE, True, None),
}


def measure(settings: Settings) -> Iterator[Row]:
    for name, (mode, parting, insert_every) in CASES.items():
        lengths, seconds = [], []
        for ops in LENGTHS:
            a, b = traces.healthy(settings, ops, mode), traces.healthy(settings, ops, mode, parting, insert_every)
            comparing, aligning = best(settings.repeats, compare, a, b, "different" if parting else "same")
            lengths.append(traces.length(a))
            seconds.append(comparing)
        figure = f"{figures(seconds, 's of CPU')} (and {figures(aligning, 's')} to put them side by side)"
        targets = [growth(seconds, NEAR_LINEAR), at_most(seconds[-1], A_FEW_SECONDS, unit="s")]
        yield Row("diff", PYTHON, f"{counts(lengths)}, {name}", figure, targets=targets)


def compare(a: Path, b: Path, verdict: str) -> tuple[float, float]:
    comparing, found = cpu_timed(diff, Trace(a), Trace(b))
    if found.verdict != verdict:
        raise RuntimeError(f"{b.name} is not {verdict} but {found.verdict}: {found.reason}")
    return comparing, cpu_timed(side_by_side, found)[0]
