"""Buffered appends to the files of one segment."""

import os
import time
from pathlib import Path

from eagerdbg.log.fileset import STREAMS, FileSet
from eagerdbg.log.framing import frame
from eagerdbg.protos.debug_event_pb2 import DebugEvent, DebugMetadata, Header


class Streams:
    def __init__(self, folder: Path, run_id: str, header: Header) -> None:
        folder.mkdir(mode=0o700, exist_ok=True)
        # The name's third part is a host name in TensorFlow's dumps. Ours keep it to themselves.
        self.files = FileSet(folder, f"tfdbg_events.{int(time.time())}.eagerdbg")
        self._descriptors = {stream: _create(self.files.path(stream)) for stream in STREAMS}
        self.buffers = {stream: bytearray() for stream in STREAMS}
        self.written = dict.fromkeys(STREAMS, 0)
        self._publish(DebugMetadata(file_version="debug.Event:1", tfdbg_run_id=run_id, header=header))

    def _publish(self, metadata: DebugMetadata) -> None:
        """Readers look for the metadata file, so it appears last and whole."""
        draft = self.files.path("draft")
        with open(_create(draft), "wb") as file:
            file.write(frame(DebugEvent(wall_time=time.time(), debug_metadata=metadata).SerializeToString()))
        draft.rename(self.files.path("metadata"))

    def add_event(self, stream: str, event: DebugEvent) -> None:
        event.wall_time = time.time()
        self.buffers[stream] += frame(event.SerializeToString())

    def size(self, stream: str) -> int:
        return self.written[stream] + len(self.buffers[stream])

    def flush(self) -> None:
        if not os.fstat(self._descriptors["execution"]).st_nlink:
            raise FileNotFoundError(f"{self.files.folder} has been deleted")
        for stream, buffer in self.buffers.items():
            descriptor = self._descriptors[stream]
            while buffer:
                # Writing at an offset makes it harmless to write again after Ctrl-C cut this loop short.
                os.lseek(descriptor, self.written[stream], os.SEEK_SET)
                count = os.write(descriptor, buffer)
                self.written[stream] += count
                del buffer[:count]

    def close(self) -> None:
        """Let go of the files, without writing what is buffered."""
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])


def _create(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0), 0o600)
