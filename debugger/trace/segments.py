"""Opens the file sets of one process."""

import mmap
import os
import stat
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from google.protobuf.message import DecodeError

from eagerdbg.errors import EagerdbgError
from eagerdbg.log.fileset import SEGMENT_PREFIX, FileSet, segments_of
from eagerdbg.log.framing import Buffer, Scan, scan
from eagerdbg.log.layout import FORMAT_VERSION
from eagerdbg.modes import Mode
from eagerdbg.protos.debug_event_pb2 import DebugEvent, Header, TensorDebugMode

_SCAN_BYTES = 4 << 20


@dataclass(frozen=True)
class Segment:
    files: FileSet
    run_id: str
    header: Header  # Empty in a dump that TensorFlow wrote.
    tensorflow_version: str = ""
    losses: tuple[str, ...] = ()

    @property
    def number(self) -> int:
        digits = self.files.folder.name.removeprefix(SEGMENT_PREFIX)
        return int(digits) if digits != self.files.folder.name and digits.isdecimal() else 0

    def read(self, stream: str) -> Buffer:
        path = self.files.path(stream)
        require_inside(path, self.files.folder)
        return map_file(path)

    def events(self, stream: str) -> "Events":
        return Events(self.read(stream), stream)


class Events:
    """The events of one file. Where records were lost, there is one empty event in their place."""

    def __init__(self, data: Buffer, stream: str) -> None:
        self.data = data
        self.stream = stream
        self.position = 0
        self.losses: list[str] = []  # Known once the events have been gone through.

    def __iter__(self) -> Iterator[DebugEvent]:
        self.position = corrupt = 0
        while (records := scan(self.data, self.position, self.position + _SCAN_BYTES)).position > self.position:
            gaps = [start for start, _ in reversed(records.corrupt)]
            corrupt += corrupt_bytes(records)
            for start, payload in zip(records.starts.tolist(), records.payloads(self.data), strict=True):
                if gaps and gaps[-1] < start:
                    gaps.pop()
                    yield DebugEvent()
                try:
                    yield DebugEvent.FromString(payload)
                except DecodeError:
                    corrupt += len(payload)
                    yield DebugEvent()
            yield from (DebugEvent() for _ in gaps)
            self.position = records.position
        self.losses = describe_losses(self.stream, corrupt, len(self.data) - self.position)


def corrupt_bytes(records: Scan) -> int:
    return sum(end - start for start, end in records.corrupt)


def describe_losses(stream: str, corrupt: int, torn: int) -> list[str]:
    losses = [f"{corrupt:,} bytes of the {stream} file are corrupt"] if corrupt else []
    return [*losses, f"the {stream} file ends in {torn:,} unreadable bytes"] if torn else losses


def require_inside(path: Path, folder: Path) -> None:
    if path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder)):
        raise EagerdbgError(f"{path} is a link that leads out of the trace: copy what it points to in its place")


def map_file(path: Path) -> Buffer:
    """The file as it is now. One that is missing is as good as empty."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # Opening a named pipe would wait for a writer.
    except FileNotFoundError:
        return b""
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise EagerdbgError(f"{path} is not a plain file")
        return mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) if status.st_size else b""
    finally:
        os.close(descriptor)


def open_segments(folder: Path) -> list[Segment]:
    segments = []
    for files in segments_of(folder):
        # Archives made on macOS have a `._` twin of each file, and other programs write `.metadata` files too.
        if not files.prefix.startswith("._") and (files.prefix.startswith("tfdbg") or files.path("execution").exists()):
            if files.folder != folder:
                require_inside(files.folder, folder)
            segments += _open_segment(files)
    return segments


def _without_metadata(files: FileSet) -> Segment:
    """The first execution says enough to read the rest."""
    events = Segment(files, "", Header()).events("execution")
    first = next((event.execution for event in events if event.HasField("execution")), None)
    if first is None:
        raise EagerdbgError(f"{files.path('metadata')} is damaged, or is no part of a trace")
    header = Header(format_version=FORMAT_VERSION, mode=mode_of({first.tensor_debug_mode}).value)
    return Segment(files, "", header if first.columns else Header(), losses=("the metadata file is damaged",))


def mode_of(numbers: Collection[int]) -> Mode:
    """The mode of a trace whose records have these TensorDebugModes: the one that says most."""
    names = {name for name, number in TensorDebugMode.items() if number in numbers}
    if "REDUCE_INF_NAN_THREE_SLOTS" in names:
        names.add(Mode.CURT_HEALTH.name)
    return next((mode for mode in reversed(Mode) if mode.name in names), Mode.NO_TENSOR)


def _open_segment(files: FileSet) -> list[Segment]:
    """Nothing, if the run has dropped the segment since its folder was listed."""
    path = files.path("metadata")
    first = next(iter(Segment(files, "", Header()).events("metadata")), DebugEvent())
    if not first.HasField("debug_metadata"):
        return [_without_metadata(files)] if path.exists() else []
    metadata = first.debug_metadata
    if (version := metadata.header.format_version) > FORMAT_VERSION:
        raise EagerdbgError(
            f"{files.folder} has format version {version}, and this eagerdbg reads up to {FORMAT_VERSION}: upgrade it"
        )
    return [Segment(files, metadata.tfdbg_run_id, metadata.header, metadata.tensorflow_version)]
