"""Works out what a path holds: our own trace, a dump by TensorFlow, or a bare stream of executions."""

from pathlib import Path
from typing import NamedTuple

from eagerdbg.errors import EagerdbgError
from eagerdbg.log.fileset import STREAMS, process_folders
from eagerdbg.trace.indexer import Progress
from eagerdbg.trace.segments import Segment, open_segments, require_inside


class Process(NamedTuple):
    source: Path  # Its folder, or the one file of a stream.
    name: str  # Empty if it is the run's only process.
    rank: int | None  # As far as its header tells.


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


def readable_segments(source: Path, progress: Progress | None) -> tuple[Path, list[Segment]]:
    """The folder that holds the process in our format, and its segments. Other formats are translated once."""
    segments = [] if source.is_file() else open_segments(source)
    if not segments and not source.is_file():
        raise EagerdbgError(f"{source} is not a trace: it has no .metadata file")
    if len({segment.run_id for segment in segments if segment.files.folder == source}) > 1:
        raise EagerdbgError(f"{source} holds the files of several runs: move each run's into a folder of its own")
    if segments and segments[0].header.format_version:
        return source, segments
    from eagerdbg.trace.foreign.translation import translated

    folder = translated(source, segments, progress or (lambda done, total: None))
    return folder, open_segments(folder)
