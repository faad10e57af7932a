"""Finds and opens the processes of a run: the main one, its ranks and its children."""

import resource
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from eagerdbg.errors import EagerdbgError
from eagerdbg.log.fileset import STREAMS, process_folders
from eagerdbg.trace.indexer import Progress
from eagerdbg.trace.segments import open_segments, require_inside
from eagerdbg.trace.trace import Trace

_FILES_PER_PROCESS = 128


class Process(NamedTuple):
    source: Path  # Its folder, or the one file of a stream.
    name: str  # Empty if it is the run's only process.
    rank: int | None  # As far as its header tells.


def open_processes(
    path: Path, rank: int | None = None, progress: Progress | None = None, budget: int | None = None
) -> list[Trace]:
    """The main process first, then ranks and children. `progress` and `budget` are those of `load_index`."""
    try:
        processes = find_processes(path)
        _allow_open_files(_FILES_PER_PROCESS * len(processes))
        # A process whose header has no rank may have learned one later, which only opening it tells.
        candidates = [each for each in processes if rank is None or each.rank in (None, rank)]
        traces = [Trace(each.source, progress, budget, each.name) for each in candidates]
    except OSError as error:
        raise EagerdbgError(f"cannot read {error.filename or path}: {error.strerror}") from None
    if wanted := [trace for trace in traces if rank in (None, trace.rank)]:
        return wanted
    ranks = [process.rank for process in processes] + [trace.rank for trace in traces]
    held = sorted({each for each in ranks if each is not None})
    raise EagerdbgError(f"{path} has no rank {rank}: " + (f"it has {held}" if held else "it was not distributed"))


def working_processes(traces: Sequence[Trace]) -> list[Trace]:
    """Those that have executions, which leaves out a mere launcher; or all, if none has. The first is the main one."""
    return [trace for trace in traces if len(trace)] or list(traces)


def find_processes(path: Path) -> list[Process]:
    if path.is_file() and path.suffix[1:] in ("metadata", *STREAMS) and path.with_suffix(".metadata").exists():
        path = path.parent
    ranks = {path: None} if path.is_file() else _ranks_by_folder(path)
    if not ranks:
        reason = "it has no .metadata file" if path.exists() else "no such folder"
        raise EagerdbgError(f"{path} is not a trace: {reason}")
    names = {folder: "main" if folder == path else folder.name for folder in ranks} if len(ranks) > 1 else {}
    return [Process(folder, names.get(folder, ""), rank) for folder, rank in ranks.items()]


def _ranks_by_folder(path: Path) -> dict[Path, int | None]:
    ranks = {}
    if path.is_dir():
        next(path.iterdir(), None)  # Raises if the folder may not be read, where a glob would only find nothing.
        for folder in process_folders(path):
            if folder != path:
                require_inside(folder, path)
            for segment in open_segments(folder)[:1]:
                ranks[folder] = segment.header.rank if segment.header.HasField("rank") else None
    return ranks


def _allow_open_files(count: int) -> None:
    """Each mapped column holds a file open, and the usual limit is too low for a whole cluster's run."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft < count:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(count, hard) if hard > 0 else count, hard))
