"""Builds the index from the log, and extends it as the log grows. The log is the only truth."""

import fcntl
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from eagerdbg.log.fileset import INDEX_FOLDER
from eagerdbg.log.framing import Buffer, Scan, scan
from eagerdbg.log.layout import NOTE_TABLES
from eagerdbg.protos.notes_pb2 import Notes
from eagerdbg.trace.columns import TABLES, Table, as_table, gather_executions
from eagerdbg.trace.segments import Segment
from eagerdbg.trace.store import FileStore, MemoryStore

# A smaller log is indexed afresh at each opening, which takes no time and leaves its folder untouched.
PERSIST_FROM_BYTES = 8 << 20
_CHUNK_BYTES = 32 << 20
_STREAMS = ("notes", "execution")

Progress = Callable[[int, int], None]  # Bytes done, of how many.


@dataclass
class State:
    """How far indexing has got."""

    identities: list[str] = field(default_factory=list)  # Of each file read: notes, then executions, by segment.
    positions: list[int] = field(default_factory=list)
    seen_merged: int = 0
    finished: bool = False
    losses: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Index:
    tables: dict[str, Table]
    losses: list[str]


def load_index(folder: Path, segments: list[Segment], progress: Progress | None = None) -> Index:
    # Executions are mapped before the notes that they refer to, in case the run is still writing.
    logs = [{stream: segment.read(stream) for stream in reversed(_STREAMS)} for segment in segments]
    if sum(len(log["execution"]) for log in logs) < PERSIST_FROM_BYTES:
        return _Indexer(MemoryStore(), State(), progress).run(logs)
    store = FileStore(folder / INDEX_FOLDER)
    try:
        store.folder.mkdir(mode=0o700, exist_ok=True)
        lock = (store.folder / "lock").open("a")
    except OSError:
        return _Indexer(MemoryStore(), State(), progress).run(logs)
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        identities = [_identity(segment, stream) for segment in segments for stream in _STREAMS]
        state = State(**(store.load() or {}))
        if not state.identities or state.identities != identities[: len(state.identities)]:
            store.clear()
            state = State()
        state.identities = identities
        index = _Indexer(store, state, progress).run(logs)
        store.save(asdict(state))
        return index


def _identity(segment: Segment, stream: str) -> str:
    path = segment.files.path(stream)
    return f"{segment.run_id} {path.stat().st_ino if path.exists() else 0}"


class _Indexer:
    def __init__(self, store: MemoryStore, state: State, progress: Progress | None) -> None:
        self.store = store
        self.state = state
        self.progress = progress

    def run(self, logs: list[dict[str, Buffer]]) -> Index:
        files = [(stream, log[stream]) for log in logs for stream in _STREAMS]
        positions = self.state.positions
        positions += [0] * (len(files) - len(positions))
        for number, (stream, data) in enumerate(files):
            while (records := scan(data, positions[number], positions[number] + _CHUNK_BYTES)).starts.size:
                (self._add_notes if stream == "notes" else self._add_executions)(data, records)
                self.state.losses += [
                    f"{end - start:,} corrupt bytes in the {stream} file" for start, end in records.corrupt
                ]
                positions[number] = records.position
                if self.progress:
                    self.progress(sum(positions), sum(len(data) for _, data in files))
        if self.state.finished:
            self._add_tensors(as_table(np.empty(0, TABLES["tensors"])), up_to=np.iinfo(np.int64).max)
        torn = [
            f"the {stream} file ends in {len(data) - position:,} unreadable bytes"
            for (stream, data), position in zip(files, positions, strict=True)
            if position < len(data)
        ]
        return Index({table: self.store.table(table) for table in TABLES}, self.state.losses + torn)

    def _add_notes(self, data: Buffer, records: Scan) -> None:
        rows = {table: bytearray() for table in NOTE_TABLES}
        catalog = bytearray()
        for payload in records.payloads(data):
            notes = Notes.FromString(payload)
            for table in rows.keys() & notes.rows.keys():
                rows[table] += notes.rows[table]
            notes.ClearField("rows")
            catalog += notes.SerializeToString()
            self.state.finished |= notes.HasField("end")
        for table, packed in rows.items():
            self.store.append(table, as_table(np.frombuffer(packed, NOTE_TABLES[table])))
        self.store.append("catalog", {"bytes": np.frombuffer(catalog, np.uint8)})

    def _add_executions(self, data: Buffer, records: Scan) -> None:
        ops, inputs, tensors = gather_executions(data, records)
        ops["first_input"] += self.store.rows["inputs"]
        self.store.append("ops", ops)
        self.store.append("inputs", inputs)
        self._add_tensors(tensors, up_to=int(max(tensors["id"].max(initial=0), inputs["id"].max(initial=0))))

    def _add_tensors(self, results: Table, up_to: int) -> None:
        """Merge in the tensors first seen, so that one table holds them all in order of id."""
        seen = self.store.table("seen")
        start = self.state.seen_merged
        end = self.state.seen_merged = max(start, int(np.searchsorted(seen["id"], up_to, side="right")))
        arrivals = {name: column[start:end] for name, column in seen.items()} | {"producer": np.full(end - start, -1)}
        places = np.searchsorted(results["id"], arrivals["id"])
        self.store.append(
            "tensors", {name: np.insert(column, places, arrivals[name]) for name, column in results.items()}
        )
