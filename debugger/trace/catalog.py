"""Resolves the ids in the columns to sites, stacks, specs and texts, as they are asked for."""

from functools import cached_property
from typing import Any

from eagerdbg.log.layout import Owner
from eagerdbg.protos.notes_pb2 import Notes
from eagerdbg.trace.model import UNKNOWN_FRAME, Frame, Site, Spec, Stack
from eagerdbg.trace.segments import Segment

_UNKNOWN_SITE = Site("<unknown>", "forward", Stack(), Stack())


class Catalog:
    """An id whose definition was lost resolves to a placeholder."""

    def __init__(self, notes: Notes, segments: list[Segment]) -> None:
        self.notes = notes
        self._segments = segments
        self._sites: dict[int, Site] = {}
        self._stacks: dict[int, Stack] = {0: Stack()}

    @cached_property
    def site_messages(self) -> dict[int, Any]:
        return {site.id: site for site in self.notes.sites}

    @cached_property
    def specs(self) -> dict[int, Spec]:
        return {
            spec.id: Spec(
                spec.dtype, tuple(spec.shape), tuple(spec.strides), spec.device, spec.device_id, spec.storage_bytes
            )
            for spec in self.notes.specs
        }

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
            stack = self._stacks[link] = Stack((*stack.frames, *frames), message.module)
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
    def _code(self) -> tuple[dict[str, Frame], dict[str, Any]]:
        """Frames by id, and lines by file."""
        frames = {}
        sources: dict[str, Any] = {}
        for segment in self._segments:
            files = {event.source_file.file_path: event.source_file.lines for event in segment.events("source_files")}
            sources |= {path: lines for path, lines in files.items() if lines}
            paths = dict(enumerate(files))
            for event in segment.events("stack_frames"):
                message, place = event.stack_frame_with_id, event.stack_frame_with_id.file_line_col
                path, owner = paths.get(place.file_index, UNKNOWN_FRAME.file), Owner(min(message.owner, max(Owner)))
                frames[message.id] = Frame(path, place.line, place.func, place.code, owner)
        return frames, sources
