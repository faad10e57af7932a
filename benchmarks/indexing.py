"""The first opening of a trace, and `explain` beside TensorFlow's reader with its NaN monitor.

Our figures are of a whole process. TensorFlow's leaves out importing it.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import traces
from measuring import FINDING, PROGRAMS, Finished, Settings, best, command, python
from rows import COMMAND, Row, at_least, costs, counts, figures, growth
from traces import MILLION, TEN_MILLION, length


def measure(settings: Settings) -> Iterator[Row]:
    long, longer = traces.faulty(settings, MILLION), traces.faulty(settings, TEN_MILLION)
    runs = [best(settings.repeats, without_index, "info", trace) for trace in (long, longer)]
    yield Row(
        "info, no index",
        COMMAND,
        counts([length(long), length(longer)]),
        costs(runs),
        targets=[growth([run.seconds for run in runs])],
    )
    yield Row("memory, no index", COMMAND, counts(length(long)), costs([without_index("memory", long)]))

    theirs, ops_read = map(float, python(PROGRAMS / "tensorflow_reading.py", long).output.split())
    if ops_read != length(long):
        raise RuntimeError(f"TensorFlow read {ops_read:,.0f} ops of {length(long):,}")
    cold = best(settings.repeats, without_index, "explain", long, statuses=[FINDING])
    warm = best(settings.repeats, command, "explain", long, statuses=[FINDING])
    for feature, run, speed_up in [("explain, no index", cold, 5), ("explain", warm, 20)]:
        target = at_least(theirs / run.seconds, speed_up, "speed-up")
        yield Row(
            feature, COMMAND, counts(length(long)), costs([run]), "DebugDataReader", figures(theirs, "s"), [target]
        )


def without_index(name: str, trace: Path, **options: Any) -> Finished:
    with traces.unindexed(trace) as folder:
        return command(name, folder, **options)
