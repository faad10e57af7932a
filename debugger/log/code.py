"""Writes the source code behind a segment's stack frames."""

from collections.abc import Callable, Sequence

from eagerdbg.log.entries import Frame
from eagerdbg.log.layout import Owner
from eagerdbg.log.streams import Streams
from eagerdbg.protos.debug_event_pb2 import DebugEvent, FileLineCol, SourceFile, StackFrameWithId

ReadLines = Callable[[str], Sequence[str]]  # A file's lines, from its path.

_MODEL_METHODS = ("    def forward(", "    def call(")


def valid_text(text: str) -> str:
    """Paths and source may hold lone surrogates, which protobuf refuses."""
    return text.encode(errors="replace").decode()


class Code:
    def __init__(self, streams: Streams, read_lines: ReadLines) -> None:
        self._streams = streams
        self._read_lines = read_lines
        self._files: dict[str, int] = {}
        self._frames: set[int] = set()

    def define(self, frame: Frame) -> int:
        if frame.id not in self._frames:
            path, lines = valid_text(frame.file), self._read_lines(frame.file)
            if path not in self._files:
                self._define_file(path, lines if _is_kept_whole(frame.owner, lines) else [])
            code = valid_text(lines[frame.line - 1].strip()) if 0 < frame.line <= len(lines) else ""
            function = valid_text(frame.function)
            place = FileLineCol(file_index=self._files[path], line=frame.line, func=function, code=code)
            message = StackFrameWithId(id=str(frame.id), file_line_col=place, owner=frame.owner)
            self._streams.add_event("stack_frames", DebugEvent(stack_frame_with_id=message))
            self._frames.add(frame.id)
        return frame.id

    def _define_file(self, path: str, lines: Sequence[str]) -> None:
        text = valid_text("\n".join([line.rstrip("\r\n") for line in lines]))
        source = SourceFile(file_path=path, lines=text.split("\n") if lines else [])
        self._streams.add_event("source_files", DebugEvent(source_file=source))
        self._files[path] = len(self._files)


def _is_kept_whole(owner: Owner, lines: Sequence[str]) -> bool:
    """The user's files and a library's models are. Of other files, each frame keeps just its own line."""
    return owner is Owner.USER or (owner is Owner.LIBRARY and any(line.startswith(_MODEL_METHODS) for line in lines))
