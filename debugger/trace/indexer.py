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
from eagerdbg.trace.columns import MAX_NUMBER, Column, Executions, Table, as_table, rising
from eagerdbg.trace.segments import Segment
from eagerdbg.trace.store import MemoryStore

Progress = Callable[[int, int], None]  # Bytes done, of how many.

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
        settled = found and found[-1] < time.time_ns() - _CLOCK_TICK_NS
        return cls(str(path.relative_to(folder)), stream, found if settled else [], segment.read(stream))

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
        return (
            len(self.files) <= len(logs)
            and all(done.size == len(log.data) for done, log in zip(self.files[:-2], logs, strict=False))
            and all(done.begins(log) for done, log in zip(self.files, logs, strict=False))
        )


class Indexer:
    def __init__(self, store: MemoryStore, state: State, logs: list[Log], progress: Progress) -> None:
        self.store = store
        self.state = state
        self.logs = logs
        self._progress = progress
        self._total = sum(len(log.data) for log in logs)
        self._saved = asdict(state)
        self._settled = True
        self._waiting = {name: column[state.seen_merged :] for name, column in store.table("seen").items()}

    def run(self, budget: int | None) -> int:
        """Returns the bytes of the log that the budget left unread."""
        allowance, pending = self._total if budget is None else max(budget, 1), 0
        for done, log in zip(self.state.files, self.logs, strict=False):
            done.size, done.stamp = len(log.data), log.stamp
        for first in range(max(len(self.state.files) - 2, 0), len(self.logs), 2):
            fresh = self.logs[len(self.state.files) : first + 2]
            self.state.files += [Done(log.name, len(log.data), log.stamp) for log in fresh]
            start, size = self.state.files[first].position, len(self.logs[first].data)
            self._read_executions(first, min(start + allowance, size))
            allowance -= size - start
            if allowance < 0 and self.state.files[first].position >= size + allowance:
                pending = self._total - self._bytes_done()
                break
            while self._read_more_notes(first + 1):
                pass
            allowance = max(allowance, 1)
        if not pending:
            self._add_trailing_arrivals()
        if not self._settled or asdict(self.state) != self._saved:
            self.store.save(asdict(self.state), settled=True)
        return pending

    def _read_executions(self, file: int, stop: int) -> None:
        with closing(read_batches(self.logs[file].data, self.state.files[file].position, stop)) as batches:
            for batch in batches:
                last = int(batch.executions.ops["index"].max(initial=-1))
                while self.state.noted_until <= last and self._read_more_notes(file + 1):
                    pass
                if batch.end > batch.start:
                    self._unsettle()
                    self._add_executions(batch.executions)
                    self._advance(file, batch.end, batch.corrupt_bytes)

    def _read_more_notes(self, file: int) -> bool:
        data, position = self.logs[file].data, self.state.files[file].position
        records = scan(data, position, position + _NOTES_CHUNK_BYTES)
        if records.position == position:
            return False
        self._unsettle()
        self._add_notes(list(records.payloads(data)))
        self._advance(file, records.position, sum(end - start for start, end in records.corrupt))
        return True

    def _unsettle(self) -> None:
        """Say that the columns are about to grow, so that a reader killed on the way costs only one batch."""
        if self._settled:
            self.store.save(asdict(self.state), settled=False)
            self._settled = False

    def _advance(self, file: int, position: int, corrupt: int) -> None:
        done = self.state.files[file]
        done.crc = self.logs[file].checksum(done.crc, done.position, position)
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
        self.state.last_seen = max([self.state.last_seen, *sound["id"][-1:].tolist()])
        self._waiting = {name: np.append(old, sound[name].astype(old.dtype)) for name, old in self._waiting.items()}
        return sound

    def _add_executions(self, executions: Executions) -> None:
        ops, inputs, tensors, malformed = executions.after(self.state.last_index, self.state.last_result)
        self.state.malformed += malformed
        self.state.last_index = max([self.state.last_index, *ops["index"][-1:].tolist()])
        self.state.last_result = max([self.state.last_result, *tensors["id"][-1:].tolist()])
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
            due = {name: column[:arrivals] for name, column in self._waiting.items()}
            due["producer"] = np.full(arrivals, -1)
            places = np.searchsorted(results["id"], due["id"])
            results = {name: np.insert(column, places, due[name]) for name, column in results.items()}
            self._waiting = {name: column[arrivals:] for name, column in self._waiting.items()}
            self.state.seen_merged += arrivals
        self.state.last_merged = max([self.state.last_merged, *results["id"][-1:].tolist()])
        self.store.append("tensors", results)
