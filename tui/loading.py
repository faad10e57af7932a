"""Opens a run a stretch at a time, explains it, and opens it again whenever it grows."""

import contextlib
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from eagerdbg.analysis.explain import Cause, Explanation, explain_run
from eagerdbg.analysis.processes import blamed_process, chain_in
from eagerdbg.trace.model import Json
from eagerdbg.trace.overview import overview
from eagerdbg.trace.processes import open_processes, working_processes
from eagerdbg.trace.trace import Trace
from eagerdbg.tui.cells import Widths, measure
from eagerdbg.tui.jobs import Jobs
from eagerdbg.tui.series import Trend, trend_of

POLL_SECONDS = 1.0
_LIVE_SECONDS = 30  # An unfinished run that has written nothing for longer is not called live.
_FIRST_BYTES = 2 << 20
_STRETCH_BYTES = 128 << 20
_EXPLAINED_AT_ONCE = 100_000  # Up to this many executions, the first screen waits for the verdict.


@dataclass(frozen=True)
class Reading:
    """All that is known of a run at one moment. The verdict and the facts come later than the rows."""

    traces: list[Trace]
    trace: Trace  # The process on show.
    widths: Widths
    trend: Trend
    written: float  # When its files last changed.
    explanation: Explanation | None = None
    facts: Json | None = None
    judged: bool = False  # The explanation is of these traces, and not left from an earlier reading.
    culprit: Path | None = None  # The folder of the process that holds the cause.
    chains: Mapping[Path, list[int]] = field(default_factory=dict)  # By process, the executions from cause to damage.

    @property
    def cause(self) -> Cause | None:
        return self.explanation.cause if self.explanation else None

    @property
    def indexing(self) -> bool:
        return any(trace.pending_bytes for trace in self.traces)

    @property
    def unfinished(self) -> bool:
        return not all(trace.notes.HasField("end") for trace in self.traces)

    @property
    def recent(self) -> bool:
        """Whether the run may still be going."""
        return self.unfinished and time.time() - self.written < _LIVE_SECONDS


def _last_written(path: Path) -> float:
    times = [0.0]
    for file in (file for stream in ("execution", "notes") for file in path.rglob(f"*.{stream}")):
        with contextlib.suppress(OSError):  # A run that keeps only its last steps deletes files as it goes.
            times.append(file.stat().st_mtime)
    return max(times)


class Loader:
    def __init__(
        self,
        path: Path,
        rank: int | None,
        jobs: Jobs,
        changed: Callable[[Reading], object],
        failed: Callable[[str], object],
    ) -> None:
        self.path, self._rank, self._jobs, self._changed, self._failed = path, rank, jobs, changed, failed
        self.reading: Reading | None = None
        self.has_grown = False
        self._busy = False
        self._total_bytes = 1
        self._opened = 0.0

    @property
    def progress(self) -> float:
        """Until there is a reading, that of a translation from another format or of another reader's indexing."""
        if self.reading is None:
            return self._opened
        pending = sum(trace.pending_bytes for trace in self.reading.traces)
        self._total_bytes = max(self._total_bytes, pending + _FIRST_BYTES)
        return 1 - pending / self._total_bytes

    def start(self) -> None:
        self._submit(lambda: self._open(_FIRST_BYTES))

    def choose(self, folder: Path) -> None:
        """Show another of the run's processes."""
        if reading := self.reading:
            trace = next((trace for trace in reading.traces if trace.folder == folder), reading.trace)
            self._submit(lambda: replace(reading, trace=trace, widths=measure(trace), trend=trend_of(trace)))

    def poll(self) -> None:
        if (reading := self.reading) and reading.unfinished and not self._busy:
            self._submit(lambda: self._open_again(reading))

    def _submit(self, work: Callable[[], Reading], failed: Callable[[str], object] | None = None) -> None:
        self._busy = True
        self._jobs.submit("load", work, self._arrived, failed or self._gave_up)

    def _gave_up(self, message: str) -> None:
        self._busy = False
        self._failed(message)

    def _arrived(self, reading: Reading) -> None:
        def unexplained(message: str) -> None:
            self._arrived(replace(reading, explanation=Explanation("unknown", message), judged=True, chains={}))

        self._busy = False
        waits = not (reading.indexing or reading.judged) and sum(map(len, reading.traces)) <= _EXPLAINED_AT_ONCE
        if reading is not self.reading and not waits:
            self.has_grown |= self.reading is not None and self.reading.written != reading.written
            self.reading = reading
            self._changed(reading)
        if reading.indexing:
            self._submit(lambda: self._open(_STRETCH_BYTES))
        elif not reading.judged:
            self._submit(lambda: _explained(reading), unexplained)

    def _open_again(self, last: Reading) -> Reading:
        return last if _last_written(self.path) == last.written else self._open(_STRETCH_BYTES)

    def _open(self, budget: int) -> Reading:
        written, last = _last_written(self.path), self.reading
        traces = open_processes(self.path, self._rank, self._note_progress, budget)
        working = working_processes(traces)
        trace = next((each for each in working if last and each.folder == last.trace.folder), working[0])
        reading = Reading(traces, trace, measure(trace), trend_of(trace), written)
        if last:  # Its verdict stays up until the next is ready.
            return replace(reading, explanation=last.explanation, culprit=last.culprit, chains=last.chains)
        return reading

    def _note_progress(self, done: int, total: int) -> None:
        self._opened = done / max(total, 1)


def _explained(reading: Reading) -> Reading:
    explanation = explain_run(reading.traces)
    chains = {trace.folder: chain_in(trace, reading.traces, explanation) for trace in reading.traces}
    culprit, facts = blamed_process(reading.traces, explanation).folder, overview(*reading.traces)
    return replace(reading, explanation=explanation, facts=facts, judged=True, culprit=culprit, chains=chains)
