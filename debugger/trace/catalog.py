"""Resolves the ids in the columns to sites, stacks, specs and texts, as they are asked for."""

import math
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from eagerdbg.log.layout import Owner
from eagerdbg.protos.debug_event_pb2 import DebugEvent, SourceFile
from eagerdbg.protos.notes_pb2 import Notes
from eagerdbg.trace.columns import MAX_NUMBER
from eagerdbg.trace.model import UNKNOWN_FRAME, Frame, Site, Spec, Stack
from eagerdbg.trace.segments import Events, Segment

MAX_RANK = 64
MAX_FRAMES = 1024  # Of a deeper stack, the innermost are kept.
_UNKNOWN_SITE = Site("<unknown>", "forward", Stack(), Stack())


class Catalog:
    """An id whose definition was lost resolves to a placeholder."""

    def __init__(self, notes: Notes, segments: list[Segment], translated: bool = False) -> None:
        self.notes = notes
        self._translated = translated  # From another format, in which a shape without strides is only a size.
        # Copied now, because a run that drops old steps may delete the files.
        self._code_files = [
            [Events(bytes(segment.read(stream)), stream) for stream in ("source_files", "stack_frames")]
            for segment in segments
        ]
        self._sites: dict[int, Site] = {}
        self._stacks: dict[int, Stack] = {0: Stack()}

    @cached_property
    def site_messages(self) -> dict[int, Any]:
        return {site.id: site for site in self.notes.sites}

    @cached_property
    def specs(self) -> dict[int, Spec]:
        return {spec.id: _spec(spec, self._translated) for spec in self.notes.specs}

    def spec(self, number: int) -> Spec:
        return self.specs.get(number) or Spec()

    def text(self, number: int) -> str:
        return self._texts.get(number, "")

    def site(self, number: int) -> Site:
        if number not in self._sites:
            message = self.site_messages.get(number)
            if message is None:
                return _UNKNOWN_SITE
            stacks = self.stack(message.forward_stack or message.stack), self.stack(message.stack)
            self._sites[number] = Site(
                message.op_type, message.phase, *stacks, message.derivative, message.graph_id, message.thread
            )
        return self._sites[number]

    def stack(self, number: int) -> Stack:
        unresolved, link = {}, number
        while link not in self._stacks and link in self._stack_messages and link not in unresolved:
            unresolved[link] = self._stack_messages[link]
            link = unresolved[link].outer
        stack = self._stacks.get(link, self._stacks[0])
        for link, message in reversed(unresolved.items()):
            frames = (self._code[0].get(str(frame), UNKNOWN_FRAME) for frame in message.frame_ids)
            stack = self._stacks[link] = Stack((*stack.frames, *frames)[-MAX_FRAMES:], message.module)
        return stack

    def source(self, file: str) -> list[str]:
        """The file's lines as they were when it ran. Of a framework's files, only single lines are kept, in frames."""
        return list(self._code[1].get(file, ()))

    @cached_property
    def _texts(self) -> dict[int, str]:
        return {text.id: text.text for text in self.notes.texts}

    @cached_property
    def _stack_messages(self) -> dict[int, Any]:
        return {stack.id: stack for stack in self.notes.stacks}

    @cached_property
    def losses(self) -> list[str]:
        defined = self._code[0]
        losses = [loss for files in self._code_files for events in files for loss in events.losses]
        used = {frame for stack in self.notes.stacks for frame in stack.frame_ids}
        if missing := sum(defined.get(str(frame), UNKNOWN_FRAME).file == UNKNOWN_FRAME.file for frame in used):
            losses.append(f"{missing:,} stack frames are missing")
        return losses

    @cached_property
    def _code(self) -> tuple[dict[str, Frame], dict[str, Any]]:
        """Frames by id, and lines by file."""
        frames: dict[str, Frame] = {}
        sources: dict[str, Any] = {}
        for source_files, stack_frames in self._code_files:
            files = read_source_files(source_files)
            sources |= {file.file_path: file.lines for file in files if file.lines}
            frames |= read_frames(stack_frames, files)
        return frames, sources


def read_source_files(events: Iterable[DebugEvent]) -> list[SourceFile]:
    """By `file_index`. That is a position, so the files after a lost one cannot be placed, and are left out."""
    files: dict[tuple[str, str], SourceFile] = {}
    lost = False
    for event in events:
        lost |= not event.HasField("source_file")
        if not lost:
            files.setdefault((event.source_file.host_name, event.source_file.file_path), event.source_file)
    return list(files.values())


def read_frames(events: Iterable[DebugEvent], files: list[SourceFile]) -> dict[str, Frame]:
    paths = {position: file.file_path for position, file in enumerate(files)}
    frames = {}
    for event in events:
        message, place = event.stack_frame_with_id, event.stack_frame_with_id.file_line_col
        path, owner = paths.get(place.file_index, UNKNOWN_FRAME.file), Owner(min(message.owner, Owner.FRAMEWORK))
        frames[message.id] = Frame(path, place.line, place.func, place.code, owner)
    return frames


def _spec(message: Any, translated: bool) -> Spec:
    shape, strides = tuple(message.shape), tuple(message.strides)
    if len(shape) > MAX_RANK or min(shape, default=0) < 0 or math.prod(shape) >= MAX_NUMBER:
        return Spec(message.dtype, (0,), (), message.device, message.device_id, shape_known=False)
    known = not translated or len(strides) == len(shape)
    return Spec(message.dtype, shape, strides, message.device, message.device_id, message.storage_bytes, known)
