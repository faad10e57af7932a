"""Each reading feature through the command line and Python, on a small trace and on indexed long ones.

A command's time includes its start-up, and Python's includes opening the trace. No other tool does most of these jobs;
`indexing` has `explain` beside TensorFlow's reader.
"""

import shlex
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import traces
from measuring import FINDING, UNKNOWN, Finished, Settings, best, command, wall_time
from rows import A_FEW_SECONDS, COMMAND, PYTHON, Row, at_most, costs, counts, figures, growth
from traces import MILLION, TEN_MILLION, length

import eagerdbg

LENGTHS = (100_000, MILLION, TEN_MILLION)
GROUP_BY = "SELECT op_type, count(*) FROM executions GROUP BY ALL"
WHERE = "op = 'log' AND step >= 100"


class Feature(NamedTuple):
    """In `words`, {trace}, {middle} and {output} stand for the trace, its middle op and a new path."""

    name: str
    words: str
    method: Callable[[Any], object] | None
    statuses: Sequence[int] = (0,)
    limit: tuple[int, float] | None = (TEN_MILLION, 1)  # On so many ops, the command may take so many seconds.
    lengths: Sequence[int] = LENGTHS
    program: str | None = None  # Read recordings of this, as the made-up run keeps no values.


def export(run: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        run.export(Path(folder, "tables"))


def replay(run: Any) -> None:
    if not run.replay().finite_in_float64:
        raise RuntimeError(f"the fault in {run.path} did not replay")


analysis = partial(Feature, limit=(MILLION, A_FEW_SECONDS))
analysis_of_values = partial(analysis, lengths=LENGTHS[:2], program="numpy_fault")
full_dump = partial(Feature, limit=None, lengths=LENGTHS[:2])
FEATURES = [
    Feature("info", "info", lambda run: run.info()),
    Feature("query, the first 50", "query --op log --limit 50", lambda run: list(run.query(op="log", limit=50))),
    Feature("query, by op and step", "query --op log --step 100:", lambda run: len(run.query(op="log", step="100:"))),
    Feature("query, in SQL", f'query --where "{WHERE}"', lambda run: len(run.query(where=WHERE))),
    Feature("show", "show {middle}", lambda run: run.show(len(run) // 2)),
    Feature("sql, a group-by", f'sql "{GROUP_BY}"', lambda run: list(run.sql(GROUP_BY))),
    Feature("explain", "explain", lambda run: run.explain(), [FINDING]),
    full_dump("query, every op as JSON", "query --json", None),
    full_dump("export, Parquet", "export -o {output}", export),
    # Without digests, `diff` compares every op but cannot vouch for the bits.
    analysis("diff, with itself", "diff {trace}", lambda run: run.diff(run.path), [0, UNKNOWN]),
    analysis("memory", "memory", lambda run: run.memory()),
    analysis("lint", "lint", lambda run: run.lint(), [FINDING]),
    analysis_of_values("lint, a NumPy loop", "lint", lambda run: run.lint(), [FINDING]),
    analysis_of_values("replay, a NumPy loop", "replay --script {output}", replay),
]


def measure(settings: Settings) -> Iterator[Row]:
    # Every command comes first, while this process is small: a child's peak memory starts at its parent's.
    for feature in FEATURES:
        yield through_the_command(feature, settings)
    for feature in FEATURES:
        if feature.method:
            yield through_python(feature, settings)


def inputs(feature: Feature, settings: Settings) -> list[Path]:
    if feature.program:
        return [traces.of_program(settings, feature.program, ops) for ops in (traces.TINY, *feature.lengths)]
    return [traces.sample(settings, "backward-fault"), *(traces.faulty(settings, ops) for ops in feature.lengths)]


def through_the_command(feature: Feature, settings: Settings) -> Row:
    def once(trace: Path) -> Finished:
        with tempfile.TemporaryDirectory() as folder:
            blanks = {"trace": trace, "middle": length(trace) // 2, "output": Path(folder, "output")}
            name, *options = (word.format(**blanks) for word in shlex.split(feature.words))
            return command(name, trace, *options, statuses=feature.statuses, keep_output=False)

    folders = inputs(feature, settings)
    runs = [best(settings.repeats, once, trace) for trace in folders]
    on_long_ones = [run.seconds for run in runs[1:]]
    targets = [growth(on_long_ones)]
    if feature.limit:
        ops, seconds = feature.limit
        targets.append(at_most(on_long_ones[feature.lengths.index(ops)], seconds, f"on {counts(ops)}", "s"))
    return Row(feature.name, COMMAND, counts([*map(length, folders)]), costs(runs), targets=targets)


def through_python(feature: Feature, settings: Settings) -> Row:
    def once(trace: Path) -> None:
        feature.method(eagerdbg.open(trace))

    folders = inputs(feature, settings)
    seconds = [best(settings.repeats, wall_time, once, trace) for trace in folders]
    return Row(feature.name, PYTHON, counts([*map(length, folders)]), figures(seconds, "s"))
