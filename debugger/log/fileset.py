"""The files of one segment, and the folders of one trace."""

import os
import re
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from eagerdbg.errors import EagerdbgError

DEFAULT_HOME = Path("eagerdbg-traces")
INDEX_FOLDER = "index"
SEGMENT_PREFIX = "segment-"
STEP_HISTORY = "dropped-steps.notes"  # The per-step statistics of the segments that were dropped.

# In the order of writing: a record refers only to records in earlier files.
STREAMS = ("source_files", "stack_frames", "graphs", "values", "notes", "graph_execution_traces", "execution")


@dataclass(frozen=True)
class FileSet:
    folder: Path
    prefix: str

    def path(self, stream: str) -> Path:
        return self.folder / f"{self.prefix}.{stream}"


def file_sets_in(folder: Path) -> list[FileSet]:
    return [FileSet(folder, path.stem) for path in sorted(folder.glob("*.metadata"))]


def segments_of(folder: Path) -> list[FileSet]:
    """One process's file sets, in order."""
    return [files for place in [folder, *sorted(folder.glob(f"{SEGMENT_PREFIX}*"))] for files in file_sets_in(place)]


def segment_folder(folder: Path, number: int) -> Path:
    return folder / f"{SEGMENT_PREFIX}{number:08}" if number else folder


def process_folders(trace: Path) -> list[Path]:
    """The trace's own folder if the main process recorded, then those of its ranks and child processes."""
    children = [path for path in trace.glob("*/") if not path.name.startswith(SEGMENT_PREFIX)]
    return [folder for folder in [trace, *sorted(children, key=_natural_order)] if segments_of(folder)]


def _natural_order(path: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), path.name)


def claim_folder(folder: Path) -> Path:
    """Make the folder for a new trace, private to its owner. An empty one will do; any other is refused."""
    try:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise EagerdbgError(f"{folder} is in use: choose a new or empty folder for the trace")
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o700)
        # Of two runs that found the folder empty, only one makes this.
        (folder / INDEX_FOLDER).mkdir()
    except OSError as error:
        raise EagerdbgError(f"cannot write a trace to {folder}: {error.strerror}") from None
    return folder.absolute()


def claim_numbered_folder(stem: Path) -> Path:
    """Make `stem`, or else the first free one of `stem-2`, `stem-3` and so on."""
    folder, number = stem, 1
    while True:
        try:
            folder.mkdir(mode=0o700, parents=True)
        except FileExistsError:
            number += 1
            folder = stem.with_name(f"{stem.name}-{number}")
        except OSError as error:
            raise EagerdbgError(f"cannot write a trace to {folder}: {error.strerror}") from None
        else:
            return folder.absolute()


def claim_default_folder(program: str) -> Path:
    return claim_numbered_folder(DEFAULT_HOME / f"{program}-{datetime.now():%Y%m%d-%H%M%S}")


def newest_trace() -> Path:
    traces = [folder for folder in DEFAULT_HOME.glob("*/") if process_folders(folder)]
    if not traces:
        raise EagerdbgError(f"no trace in {DEFAULT_HOME}{os.sep}: name one, or record one with `eagerdbg run`")
    return max(traces, key=lambda trace: segments_of(process_folders(trace)[0])[0].path("metadata").stat().st_mtime)
