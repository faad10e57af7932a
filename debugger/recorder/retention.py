"""Decides when a new segment begins and which old ones go, so that a long run's trace stays bounded."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path

from eagerdbg.log.fileset import STEP_HISTORY, STREAMS, FileSet, segment_folder
from eagerdbg.log.framing import frame
from eagerdbg.protos.notes_pb2 import Notes
from eagerdbg.text import warn

MAX_DEFAULT_BUDGET = 8 << 30
SHARE_OF_FREE_SPACE = 10  # The default budget is at most one part in this many, to leave room for checkpoints.
# The start of the run takes half the budget. Two recent segments, and two around each of two faults, fit in the rest.
_PARTS = 16


def default_budget(folder: Path, writers: int) -> int:
    """`writers` processes on this machine share it."""
    return min(MAX_DEFAULT_BUDGET, shutil.disk_usage(folder).free // SHARE_OF_FREE_SPACE) // writers


@dataclass
class _Segment:
    files: FileSet
    pinned: bool = False
    step_rows: bytearray = field(default_factory=bytearray)


class Retention:
    def __init__(self, folder: Path, keep_steps: int | None, budget: int) -> None:
        self._folder = folder
        self._keep_steps = keep_steps
        self._budget = budget
        self._number = 0
        self._droppable: list[_Segment] = []  # The one before the current, and the current.

    def is_full(self, nbytes: int, steps: int) -> bool:
        if self._keep_steps is not None and steps >= self._keep_steps:
            return True
        keeps_start = self._keep_steps is None and self._number == 1
        return nbytes >= self._budget // (2 if keeps_start else _PARTS)

    def next_folder(self) -> Path:
        return segment_folder(self._folder, self._number)

    def begin(self, files: FileSet) -> None:
        keeps_start = self._keep_steps is None and self._number == 0
        self._droppable.append(_Segment(files, pinned=keeps_start))
        self._number += 1
        if len(self._droppable) > 2 and not (oldest := self._droppable.pop(0)).pinned:
            self._drop(oldest)
        if self._keep_steps is None and self._number == 2:
            warn(
                f"the trace has used half its disk budget of {self._budget / 2**20:,.0f} MiB (--budget). "
                "From here on it keeps the latest steps, and those up to the first fault."
            )

    def pin(self) -> None:
        """Keep the present and the recent past for good."""
        for segment in self._droppable:
            segment.pinned = True

    def add_step(self, row: bytes) -> None:
        if not self._droppable[-1].pinned:
            self._droppable[-1].step_rows += row

    def _drop(self, segment: _Segment) -> None:
        with (self._folder / STEP_HISTORY).open("ab") as history:
            history.write(frame(Notes(rows={"steps": bytes(segment.step_rows)}).SerializeToString()))
        for stream in ("metadata", *STREAMS):  # Readers stop seeing the segment with the first.
            segment.files.path(stream).unlink(missing_ok=True)
        if segment.files.folder != self._folder:
            shutil.rmtree(segment.files.folder, ignore_errors=True)
