"""Opens the file sets of one process."""

import mmap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from google.protobuf.message import DecodeError

from eagerdbg.errors import EagerdbgError
from eagerdbg.log.fileset import FileSet, segments_of
from eagerdbg.log.framing import Buffer, scan
from eagerdbg.log.layout import FORMAT_VERSION
from eagerdbg.protos.debug_event_pb2 import DebugEvent, Header


@dataclass(frozen=True)
class Segment:
    files: FileSet
    run_id: str
    header: Header

    def read(self, stream: str) -> Buffer:
        return map_file(self.files.path(stream))

    def events(self, stream: str) -> Iterator[DebugEvent]:
        data = self.read(stream)
        return (DebugEvent.FromString(payload) for payload in scan(data).payloads(data))


def map_file(path: Path) -> Buffer:
    """The file as it is now. One that is missing is as good as empty."""
    try:
        with path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b""
    except FileNotFoundError:
        return b""


def open_segments(folder: Path) -> list[Segment]:
    return [_open_segment(files) for files in segments_of(folder)]


def _open_segment(files: FileSet) -> Segment:
    data = map_file(files.path("metadata"))
    try:
        metadata = DebugEvent.FromString(next(scan(data, stop=1).payloads(data))).debug_metadata
    except (StopIteration, DecodeError):
        raise EagerdbgError(f"{files.path('metadata')} is damaged, or is no part of a trace") from None
    version = metadata.header.format_version
    if not version:
        raise EagerdbgError(f"{files.folder} was not written by eagerdbg")
    if version > FORMAT_VERSION:
        raise EagerdbgError(
            f"{files.folder} has format version {version}, and this eagerdbg reads up to {FORMAT_VERSION}: upgrade it"
        )
    return Segment(files, metadata.tfdbg_run_id, metadata.header)
