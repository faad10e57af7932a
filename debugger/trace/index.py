"""Finds a trace's index, and brings it up to date with the log. The log is the only truth."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from eagerdbg.log.fileset import INDEX_FOLDER
from eagerdbg.trace.cache import cache_folder, locked
from eagerdbg.trace.columns import TABLES, Table
from eagerdbg.trace.indexer import LOG_STREAMS, Indexer, Log, Progress, State
from eagerdbg.trace.segments import Segment, describe_losses
from eagerdbg.trace.store import FileStore, MemoryStore

# A smaller log is indexed afresh at each opening, which takes no time and leaves its folder untouched.
PERSIST_FROM_BYTES = 8 << 20


@dataclass(frozen=True)
class Index:
    tables: dict[str, Table]
    losses: list[str]
    pending_bytes: int  # Of the log, left for a later opening.


def load_index(
    folder: Path, segments: list[Segment], progress: Progress | None = None, budget: int | None = None
) -> Index:
    """Index at most about `budget` more bytes of executions. `progress` may raise to cancel: what is done is kept."""
    report = progress or (lambda done, total: None)
    logs = _map_logs(folder, segments)
    total = sum(len(log.data) for log in logs)
    for place in _places(folder) if total >= PERSIST_FROM_BYTES else ():
        with suppress(OSError), locked(place, lambda: report(0, total)):  # Not ours to write, or the disk is full.
            store, logs = FileStore(place), _map_logs(folder, segments)  # The log may have grown during the wait.
            return _update(Indexer(store, _usable_state(store, logs), logs, report), budget)
    return _update(Indexer(MemoryStore(), State(), logs, report), None)


def _map_logs(folder: Path, segments: list[Segment]) -> list[Log]:
    return [Log.of(folder, segment, stream) for segment in segments for stream in LOG_STREAMS]


def _places(folder: Path) -> Iterator[Path]:
    inside = folder / INDEX_FOLDER
    with suppress(OSError):
        if folder.stat().st_mode & 0o222 and not inside.is_symlink():
            inside.mkdir(mode=0o700, exist_ok=True)
            yield inside
    with suppress(OSError):
        yield cache_folder(folder, "index")


def _usable_state(store: FileStore, logs: list[Log]) -> State:
    saved = store.load()
    if saved is not None and (state := State.from_json(saved)).continues_into(logs):
        return state
    store.clear()
    return State()


def _update(indexer: Indexer, budget: int | None) -> Index:
    pending = indexer.run(budget)
    losses = [
        loss
        for log, done in zip(indexer.logs, indexer.state.files, strict=False)
        for loss in describe_losses(log.stream, done.corrupt, 0 if pending else len(log.data) - done.position)
    ]
    if indexer.state.malformed:
        losses.append(f"{indexer.state.malformed:,} malformed records or rows were left out")
    return Index({table: indexer.store.table(table) for table in TABLES}, losses, pending)
