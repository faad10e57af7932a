"""Appends the log's records to the index, from where the last opening stopped."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from google_crc32c import extend as extend_crc

from eagerdbg.log.framing import Buffer, scan
from eagerdbg.log.layout import NOTE_TABLES, Arrival, Role
from eagerdbg.protos.notes_pb2 import Notes
from eagerdbg.trace.batches import CHUNK_BYTES, read_batches, release
from eagerdbg.trace.cache import stamp
from eagerdbg.trace.columns import MAX_NUMBER, Column, Executions, Table, as_table, rising, take_rows
from eagerdbg.trace.segments import Segment, corrupt_bytes
from eagerdbg.trace.store import MemoryStore, Store

Progress = Callable[[int, int], None]  # Bytes done, of how many.

LOG_STREAMS = ("execution", "notes")  # Executions are mapped first, so that a live run's notes cover them.
_FILES_PER_SEGMENT = len(LOG_STREAMS)
_NOTES_CHUNK_BYTES = 4 << 20
_CLOCK_TICK_NS = 2 * 10**9  # The coarsest among file systems. A write within it may leave a file's stamp as it was.


class Log(NamedTuple):
    """An execution or notes file, as it was when the trace was opened."""

    name: str
    stream: str
    stamp: list[int]  # Empty if it cannot be relied on.
    data: Buffer

    @classmethod
    def of(cls, folder: Path, segment: Segment, stream: str) -> "Log":
        path = segment.files.path(stream)
        found = stamp(path)
        settled = list(found) if found and found.changed_ns < time.time_ns() - _CLOCK_TICK_NS else []
        return cls(str(path.relative_to(folder)), stream, settled, segment.read(stream))

    def checksum(self, crc: int, start: int, end: int) -> int:
        memory = np.frombuffer(self.data, np.uint8)
        for first in range(start, end, CHUNK_BYTES):
            last = min(first + CHUNK_BYTES, end)
            crc = extend_crc(crc, memory[first:last])
            release(self.data, first, last)
        return crc


@dataclass
class Done:
    """How much of one file is in the index."""

    name: str
    size: int = 0
    stamp: list[int] = field(default_factory=list)
    position: int = 0
    crc: int = 0  # Of the bytes before `position`.
    corrupt: int = 0

    def begins(self, log: Log) -> bool:
        if self.name != log.name or self.position > len(log.data):
            return False
        return (bool(log.stamp) and self.stamp == log.stamp) or log.checksum(0, 0, self.position) == self.crc


@dataclass
class State:
    files: list[Done] = field(default_factory=list)  # Executions, then notes, for each segment begun.
    last_index: int = -1
    last_result: int = -1  # Tensor ids.
    last_seen: int = -1
    last_merged: int = -1
    seen_merged: int = 0  # Rows of `seen` that are in `tensors`.
    noted_until: int = 0  # The notes read so far cover the executions before this one.
    malformed: int = 0

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "State":
        return replace(cls(**saved), files=[Done(**done) for done in saved["files"]])

    def continues_into(self, logs: list[Log]) -> bool:
        """Whether the log still begins with what was indexed. Only the last segment begun may have grown."""
        if len(self.files) > len(logs):
            return False
        pairs = list(zip(self.files, logs, strict=False))
        grown = any(done.size != len(log.data) for done, log in pairs[:-_FILES_PER_SEGMENT])
        return not grown and all(done.begins(log) for done, log in pairs)


class _File(NamedTuple):
    log: Log
    done: Done


class Indexer:
    def __init__(self, store: Store, state: State, logs: list[Log], progress: Progress) -> None:
        self.store = store
        self.state = state
        self.logs = logs
        self._progress = progress
        self._total = sum(len(log.data) for log in logs)
        self._saved = asdict(state)
        self._settled = True
        self._waiting = take_rows(store.table("seen"), slice(state.seen_merged, None))  # Not yet in `tensors`.

    def run(self, budget: int | None) -> int:
        """Returns the bytes of the log that the budget left unread."""
        for done, log in zip(self.state.files, self.logs, strict=False):
            done.size, done.stamp = len(log.data), log.stamp
        finished = self._read_segments(self._total if budget is None else budget)
        pending = 0 if finished else self._total - self._bytes_done()
        if not pending:
            self._add_trailing_arrivals()
        if not self._settled or asdict(self.state) != self._saved:
            self.store.save(asdict(self.state), settled=True)
        return pending

    def _read_segments(self, allowance: int) -> bool:
        """From the last one begun. False if the allowance ran out."""
        for first in range(max(len(self.state.files) - _FILES_PER_SEGMENT, 0), len(self.logs), _FILES_PER_SEGMENT):
            end = first + _FILES_PER_SEGMENT
            fresh = self.logs[len(self.state.files) : end]
            self.state.files += [Done(log.name, len(log.data), log.stamp) for log in fresh]
            executions, notes = map(_File, self.logs[first:end], self.state.files[first:end])
            start, size = executions.done.position, len(executions.log.data)
            stop = min(start + max(allowance, 1), size)
            self._read_executions(executions, notes, stop)
            if stop < size and executions.done.position >= stop:  # Short of `stop`, no good record is left.
                return False
            while self._read_more_notes(notes):
                pass
            allowance -= size - start
        return True

    def _read_executions(self, file: _File, notes: _File, stop: int) -> None:
        with closing(read_batches(file.log.data, file.done.position, stop)) as batches:
            for batch in batches:
                last = int(batch.executions.ops["index"].max(initial=-1))
                while self.state.noted_until <= last and self._read_more_notes(notes):
                    pass
                if batch.end > batch.start:
                    self._unsettle()
                    self._add_executions(batch.executions)
                    self._advance(file, batch.end, batch.corrupt_bytes)

    def _read_more_notes(self, file: _File) -> bool:
        data, position = file.log.data, file.done.position
        records = scan(data, position, position + _NOTES_CHUNK_BYTES)
        if records.position == position:
            return False
        self._unsettle()
        self._add_notes(list(records.payloads(data)))
        self._advance(file, records.position, corrupt_bytes(records))
        return True

    def _unsettle(self) -> None:
        """Say that the columns are about to grow, so that a reader killed on the way costs only one batch."""
        if self._settled:
            self.store.save(asdict(self.state), settled=False)
            self._settled = False

    def _advance(self, file: _File, position: int, corrupt: int) -> None:
        log, done = file
        done.crc = log.checksum(done.crc, done.position, position)
        done.position, done.corrupt = position, done.corrupt + corrupt
        self.store.save(asdict(self.state), settled=False)
        self._progress(self._bytes_done(), self._total)

    def _bytes_done(self) -> int:
        return sum(done.position for done in self.state.files)

    def _add_notes(self, payloads: list[bytes]) -> None:
        packed = {table: bytearray() for table in NOTE_TABLES}
        catalog = bytearray()
        for payload in payloads:
            try:
                notes = Notes.FromString(payload)
            except DecodeError:
                self.state.malformed += 1
                continue
            for table in packed.keys() & notes.rows.keys():
                if len(rows := notes.rows[table]) % NOTE_TABLES[table].itemsize:
                    self.state.malformed += 1
                else:
                    packed[table] += rows
            notes.ClearField("rows")
            catalog += notes.SerializeToString()
        for table, joined in packed.items():
            self._add_rows(table, np.frombuffer(joined, NOTE_TABLES[table]))
        self.store.append("catalog", {"bytes": np.frombuffer(catalog, np.uint8)})

    def _add_rows(self, table: str, rows: Column) -> None:
        if table == "marks":  # A later writer may know more roles.
            rows = rows[np.isin(rows["role"], list(Role))]
        elif table == "seen":
            rows = self._sound_arrivals(rows)
        if table in ("marks", "seen"):
            self.state.noted_until = max(self.state.noted_until, int(rows["index"].max(initial=0)))
        self.store.append(table, as_table(rows))

    def _sound_arrivals(self, rows: Column) -> Column:
        sound = rows[rows["id"] < MAX_NUMBER]
        ids = sound["id"].astype(np.int64)
        sound = sound[rising(ids, ids, max(self.state.last_seen, self.state.last_merged))]
        sound["arrival"][~np.isin(sound["arrival"], list(Arrival))] = Arrival.CARRIED
        self.state.malformed += len(rows) - len(sound)
        self.state.last_seen = _highest(sound["id"], self.state.last_seen)
        self._waiting = {name: np.append(old, sound[name].astype(old.dtype)) for name, old in self._waiting.items()}
        return sound

    def _add_executions(self, executions: Executions) -> None:
        ops, inputs, tensors, malformed = executions.after(self.state.last_index, self.state.last_result)
        self.state.malformed += malformed
        self.state.last_index = _highest(ops["index"], self.state.last_index)
        self.state.last_result = _highest(tensors["id"], self.state.last_result)
        self.store.append("ops", ops | {"first_input": ops["first_input"] + self.store.rows["inputs"]})
        self.store.append("inputs", inputs)
        newest = max(self.state.last_result, int(inputs["id"].max(initial=-1)))
        self._add_tensors(tensors, int(np.searchsorted(self._waiting["id"], newest, side="right")))

    def _add_trailing_arrivals(self) -> None:
        """Tensors seen after the last execution. Those that wait for executions still to be written stay out."""
        due = np.flatnonzero(self._waiting["index"] <= self.state.last_index + 1)
        if len(due):
            self._unsettle()
            self._add_tensors(MemoryStore().table("tensors"), int(due[-1]) + 1)

    def _add_tensors(self, results: Table, arrivals: int) -> None:
        """Merge in so many of the tensors first seen, so that one table holds them all in order of id."""
        if arrivals:
            due = take_rows(self._waiting, slice(arrivals)) | {"producer": np.full(arrivals, -1)}
            places = np.searchsorted(results["id"], due["id"])
            results = {name: np.insert(column, places, due[name]) for name, column in results.items()}
            self._waiting = take_rows(self._waiting, slice(arrivals, None))
            self.state.seen_merged += arrivals
        self.state.last_merged = _highest(results["id"], self.state.last_merged)
        self.store.append("tensors", results)


def _highest(ordered: Column, so_far: int) -> int:
    return max(so_far, int(ordered[-1])) if len(ordered) else so_far
