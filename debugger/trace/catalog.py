"""Resolves the ids in the columns to sites, stacks, specs and texts, as they are asked for."""

import json
import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from eagerdbg.log.layout import Owner
from eagerdbg.protos import notes_pb2
from eagerdbg.protos.debug_event_pb2 import DebugEvent, SourceFile
from eagerdbg.trace.columns import MAX_NUMBER
from eagerdbg.trace.model import UNKNOWN_FRAME, Frame, Json, Site, Spec, Stack
from eagerdbg.trace.segments import Events, Segment

MAX_RANK = 64
MAX_FRAMES = 1024  # Of a deeper stack, the innermost are kept.
_MAX_NESTING = 16  # Of an op's arguments, so that code may walk them by recursion.
_UNKNOWN_SITE = Site("<unknown>", "forward", Stack(), Stack())


class _Code(NamedTuple):
    frames: dict[str, Frame]  # By id.
    lines: dict[str, Sequence[str]]  # By file.


class Catalog:
    """An id whose definition was lost resolves to a placeholder."""

    def __init__(self, notes: notes_pb2.Notes, segments: list[Segment], translated: bool) -> None:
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
    def site_messages(self) -> dict[int, notes_pb2.Site]:
        return {site.id: site for site in self.notes.sites}

    @cached_property
    def specs(self) -> dict[int, Spec]:
        return {spec.id: _spec(spec, self._translated) for spec in self.notes.specs}

    def spec(self, number: int) -> Spec:
        return self.specs.get(number) or Spec()

    def text(self, number: int) -> str:
        return self._texts.get(number, "")

    def arguments(self, number: int) -> Json:
        try:
            arguments = json.loads(self.text(number))
        except (ValueError, RecursionError):
            return {}
        return arguments if isinstance(arguments, dict) and _is_shallow(arguments, _MAX_NESTING) else {}

    def site(self, number: int) -> Site:
        if number not in self._sites:
            message = self.site_messages.get(number)
            if message is None:
                return _UNKNOWN_SITE
            stacks = self.stack(message.forward_stack or message.stack), self.stack(message.stack)
            self._sites[number] = Site(
                message.op_type,
                message.phase,
                *stacks,
                message.derivative,
                message.graph_id,
                message.thread,
                message.differentiable,
            )
        return self._sites[number]

    def stack(self, number: int) -> Stack:
        unresolved, link = {}, number
        while link not in self._stacks and link in self._stack_messages and link not in unresolved:
            unresolved[link] = self._stack_messages[link]
            link = unresolved[link].outer
        stack = self._stacks.get(link, self._stacks[0])
        for link, message in reversed(unresolved.items()):
            frames = (self._code.frames.get(str(frame), UNKNOWN_FRAME) for frame in message.frame_ids)
            stack = self._stacks[link] = Stack((*stack.frames, *frames)[-MAX_FRAMES:], message.module)
        return stack

    def source(self, file: str) -> list[str]:
        """The file's lines as they were when it ran. Of a framework's files, only single lines are kept, in frames."""
        return list(self._code.lines.get(file, ()))

    @cached_property
    def _texts(self) -> dict[int, str]:
        return {text.id: text.text for text in self.notes.texts}

    @cached_property
    def _stack_messages(self) -> dict[int, notes_pb2.Stack]:
        return {stack.id: stack for stack in self.notes.stacks}

    @cached_property
    def losses(self) -> list[str]:
        defined = self._code.frames
        losses = [loss for files in self._code_files for events in files for loss in events.losses]
        used = {frame for stack in self.notes.stacks for frame in stack.frame_ids}
        if missing := sum(defined.get(str(frame), UNKNOWN_FRAME).file == UNKNOWN_FRAME.file for frame in used):
            losses.append(f"{missing:,} stack frames are missing")
        return losses

    @cached_property
    def _code(self) -> _Code:
        code = _Code({}, {})
        for source_files, stack_frames in self._code_files:
            files = read_source_files(source_files)
            code.lines.update({file.file_path: file.lines for file in files if file.lines})
            code.frames.update(read_frames(stack_frames, files))
        return code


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


def _is_shallow(argument: object, room: int) -> bool:
    items = argument.values() if isinstance(argument, dict) else argument if isinstance(argument, list) else ()
    return room > 0 and all(_is_shallow(item, room - 1) for item in items)


def _spec(message: notes_pb2.Spec, translated: bool) -> Spec:
    shape, strides = tuple(message.shape), tuple(message.strides)
    if len(shape) > MAX_RANK or min(shape, default=0) < 0 or math.prod(shape) >= MAX_NUMBER:
        return Spec(message.dtype, (0,), (), message.device, message.device_id, shape_known=False)
    known = not translated or len(strides) == len(shape)
    return Spec(message.dtype, shape, strides, message.device, message.device_id, message.storage_bytes, known)
