"""Gets back what the notes lack from the other files of a trace."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError

from eagerdbg.log.fileset import STEP_HISTORY
from eagerdbg.log.framing import Buffer, Scan, scan
from eagerdbg.log.layout import NOTE_TABLES, TRAILER
from eagerdbg.protos.debug_event_pb2 import DebugEvent
from eagerdbg.protos.notes_pb2 import Notes
from eagerdbg.text import small_number
from eagerdbg.trace.batches import CHUNK_BYTES, find_intact, release
from eagerdbg.trace.columns import MAX_NUMBER, Column, Table, gather
from eagerdbg.trace.segments import Segment, map_file, require_inside

_LAST_STACK_ID = 2**32 - 1


def with_dropped_steps(folder: Path, steps: Table) -> Table:
    """A run that drops old segments keeps the statistics of their steps."""
    require_inside(folder / STEP_HISTORY, folder)
    history, row = map_file(folder / STEP_HISTORY), NOTE_TABLES["steps"]
    packed = bytearray()
    for payload in scan(history).payloads(history):
        with suppress(DecodeError):
            rows = Notes.FromString(payload).rows.get("steps", b"")
            packed += b"" if len(rows) % row.itemsize else rows
    if not packed:
        return steps
    dropped = np.frombuffer(packed, row)
    dropped = dropped[~np.isin(dropped["step"], steps["step"])]  # A segment's rows are saved just before it goes.
    order = np.argsort(np.append(dropped["step"], steps["step"]), kind="stable")
    return {name: np.append(dropped[name], column)[order] for name, column in steps.items()}


def note_dropped_segments(notes: Notes, ops: Table, segments: list[Segment]) -> int:
    """A run deletes old segments on purpose, so what they held is a gap and no loss. Returns how many ops that was."""
    dropped, indexes, steps = 0, ops["index"], ops["step"]
    for before, segment in itertools.pairwise(segments):
        resumed = min(segment.header.first_index, MAX_NUMBER)
        row = int(indexes.searchsorted(resumed))
        if segment.number > before.number + 1 and row < len(indexes):
            dropped += resumed - (int(indexes[row - 1]) + 1 if row else min(segments[0].header.first_index, resumed))
            first_step = min(int(steps[row - 1]) + 1 if row else 0, int(steps[row]))
            notes.gaps.add(index=resumed, first_step=first_step, end_step=int(steps[row]), reason="dropped")
    return dropped


def recover_sites(notes: Notes, used: Column, segments: list[Segment]) -> None:
    """Define each site whose note is lost from the standard fields of one of its executions."""
    missing = set(np.unique(used).tolist()) - {site.id for site in notes.sites}
    stretches = (each for segment in segments for each in _stretches(segment.read("execution")))
    while missing and (stretch := next(stretches, None)):
        data, records = stretch
        whole = records.ends - records.starts > TRAILER.itemsize
        starts, ends = records.starts[whole], records.ends[whole]
        trailers = gather(np.frombuffer(data, np.uint8), ends - TRAILER.itemsize, TRAILER)
        for site, first in zip(*np.unique(trailers["site"], return_index=True), strict=True):
            if site in missing:
                missing.remove(site)
                with suppress(DecodeError):
                    event = DebugEvent.FromString(data[starts[first] : ends[first]])
                    _define_site(notes, int(site), event, backward=bool(trailers["forward_distance"][first]))


def _stretches(data: Buffer) -> Iterator[tuple[Buffer, Scan]]:
    start = 0
    while True:
        records = find_intact(data, start, start + CHUNK_BYTES) or scan(data, start, start + CHUNK_BYTES)
        if not len(records.starts):
            return
        yield data, records
        release(data, start, records.position)
        start = records.position


def _define_site(notes: Notes, site: int, event: DebugEvent, backward: bool) -> None:
    execution = event.execution
    frames = [each for each in map(small_number, execution.code_location.stack_frame_ids) if each is not None]
    stack = notes.stacks.add(id=_LAST_STACK_ID - len(notes.stacks), frame_ids=frames)
    phase = "backward" if backward else "forward"
    notes.sites.add(id=site, op_type=execution.op_type, phase=phase, stack=stack.id, graph_id=execution.graph_id)
