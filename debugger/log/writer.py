"""Writes one segment. A definition is written when the segment first uses it, so each segment stands alone."""

import linecache
import struct
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np
from google_crc32c import value as crc32c
from numpy.typing import NDArray

from eagerdbg.log import standard
from eagerdbg.log.entries import Detail, Frame, Site, Spec, Stack, Tensor, Text
from eagerdbg.log.framing import footer, frame, header_for, varint
from eagerdbg.log.layout import CHECKED, MAX_COUNT, NONFINITE, NOTE_PACKERS, OUTPUT, TRAILER, Owner, row_codes
from eagerdbg.log.streams import Streams
from eagerdbg.modes import Mode
from eagerdbg.protos import debug_event_pb2 as events
from eagerdbg.protos.notes_pb2 import Notes

# Arguments and shapes can vary without end. Past these, the writer forgets them and writes again those still in use.
_REMEMBERED_TEXTS = 1 << 12
_REMEMBERED_SPECS = 1 << 15

# A field's tag and the first byte of a varint, by its low seven bits. Ids go unpacked, which needs no length.
_INPUT_ID = [bytes([4 << 3, low | 128]) for low in range(128)]
_OUTPUT_ID = [bytes([5 << 3, low | 128]) for low in range(128)]
_HEALTH = CHECKED | NONFINITE
_EVENT_START = struct.Struct("<Bd").pack
_WALL_TIME_TAG, _EXECUTION_TAG, _COLUMNS_TAG = 1 << 3 | 1, 9 << 3 | 2, 1000 << 3 | 2


@lru_cache(maxsize=1024)
def _columns_packer(inputs: int, outputs: int) -> tuple[bytes, Callable[..., bytes]]:
    """The bytes that lead up to the fixed-width columns, and the function that packs them."""
    columns = struct.Struct("<" + "Q" * inputs + row_codes(OUTPUT) * outputs + row_codes(TRAILER))
    count = events.Execution(num_outputs=outputs).SerializeToString()
    return count + varint(_COLUMNS_TAG) + varint(columns.size), columns.pack


@lru_cache(maxsize=1024)
def _envelope(length: int) -> tuple[bytes, bytes]:
    """For an Execution of this length: its record's header, and the bytes between the wall time and itself."""
    lead = bytes([_EXECUTION_TAG]) + varint(length)
    return header_for(len(_EVENT_START(0, 0.0)) + len(lead) + length), lead


def valid_text(text: str) -> str:
    """Paths and source may hold lone surrogates, which protobuf refuses."""
    return text.encode(errors="replace").decode()


class Writer:
    def __init__(self, folder: Path, run_id: str, header: events.Header) -> None:
        self.streams = Streams(folder, run_id, header)
        self.notes = Notes()  # Callers add the rare kinds of note here directly.
        self._mode = Mode(header.mode)
        self._executions = self.streams.buffers["execution"]
        self._rows: defaultdict[str, bytearray] = defaultdict(bytearray)
        self._files: dict[str, int] = {}
        self._devices: dict[str, int] = {}
        self._frames: set[int] = set()
        self._stacks: set[int] = set()
        self._texts: set[int] = set()
        self._sites: dict[int, bytes] = {}
        self._finite_outputs: dict[int, bytes] = {}  # By spec.

    def add_execution(
        self,
        index: int,
        time: float,
        step: int,
        site: Site,
        arguments: Text,
        forward: int | None,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
    ) -> None:
        """This runs for every op, so it joins ready-made pieces and builds no message."""
        pieces = [self._sites.get(site.id) or self._define_site(site)]
        if arguments.id not in self._texts:
            self.define_text(arguments)
        columns: list[Any] = []
        for tensor in inputs:
            number = tensor.id
            pieces += (_INPUT_ID[number & 127], varint(number >> 7))
            columns.append(number)
        for tensor in outputs:
            number, spec, flags = tensor.id, tensor.spec, tensor.flags
            summary = self._finite_outputs.get(spec.id) or self._define_spec(spec)
            if flags & _HEALTH != CHECKED or tensor.detail is not None:
                summary = self._detailed_output(tensor)
            pieces += (_OUTPUT_ID[number & 127], varint(number >> 7), summary)
            columns += (tensor.storage, tensor.norm, spec.id, flags)
        operands, results = len(inputs), len(outputs)
        lead, pack = _columns_packer(operands, results)
        distance = 0 if forward is None else index - forward
        columns += (index, results and outputs[0].id, distance, site.id, arguments.id, step, operands, results)
        pieces += (lead, pack(*columns))
        body = b"".join(pieces)
        header, lead = _envelope(len(body))
        payload = _EVENT_START(_WALL_TIME_TAG, time) + lead + body
        self._executions += header
        self._executions += payload
        self._executions += footer(payload)

    def add_seen(self, tensor: Tensor, index: int, step: int, stack: Stack, arrival: int) -> None:
        if tensor.spec.id not in self._finite_outputs:
            self._define_spec(tensor.spec)
        summary = tensor.storage, tensor.norm, tensor.spec.id, tensor.flags
        self.add_row("seen", tensor.id, *summary, index, step, self.define_stack(stack), arrival)
        if tensor.detail is not None:
            self._add_detail(tensor.id, tensor.detail)

    def add_row(self, table: str, *columns: float) -> None:
        self._rows[table] += NOTE_PACKERS[table](*columns)

    def add_rows(self, table: str, rows: Sequence[Sequence[float]]) -> None:
        if rows:
            self._rows[table] += b"".join(starmap(NOTE_PACKERS[table], rows))

    def add_value(self, tensor: int, array: NDArray[Any], start: Sequence[int] = ()) -> None:
        data = array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
        offset = self.streams.size("values")
        self.streams.buffers["values"] += data
        self.notes.values.add(
            tensor=tensor, dtype=np.dtype(array.dtype).name, shape=array.shape, start=start, offset=offset,
            crc=crc32c(data),
        )  # fmt: skip

    @property
    def buffered_bytes(self) -> int:
        return len(self._executions) + len(self.streams.buffers["values"])

    @property
    def total_bytes(self) -> int:
        return sum(map(self.streams.size, self.streams.buffers))

    def flush(self) -> None:
        self.notes.rows.update({table: bytes(rows) for table, rows in self._rows.items()})
        if self.notes.ByteSize():
            record, notes = frame(self.notes.SerializeToString()), Notes()
            self.streams.buffers["notes"] += record
            self.notes = notes
            self._rows.clear()
        self.streams.flush()
        if len(self._texts) > _REMEMBERED_TEXTS:
            self._texts.clear()
        if len(self._finite_outputs) > _REMEMBERED_SPECS:
            self._finite_outputs.clear()

    def define_text(self, text: Text) -> int:
        if text.id not in self._texts:
            self.notes.texts.add(id=text.id, text=valid_text(text.text))
            self._texts.add(text.id)
        return text.id

    def define_stack(self, stack: Stack) -> int:
        missing, link = [], stack
        while link.id not in self._stacks:
            missing.append(link)
            if link.outer is None:
                break
            link = link.outer
        if missing:
            self._define_frames(stack)
        for link in reversed(missing):
            frame_ids = [frame.id for frame in link.own_frames]
            outer = link.outer.id if link.outer else 0
            self.notes.stacks.add(id=link.id, outer=outer, frame_ids=frame_ids, module=valid_text(link.module))
            self._stacks.add(link.id)
        return stack.id

    def _define_frames(self, stack: Stack) -> None:
        # Whole files are kept for the user's code and for a library's models. Other frames keep just their own line.
        for each in stack.outwards():
            if each.id not in self._frames:
                is_model = each.owner is Owner.LIBRARY and each.function in ("forward", "call")
                self._define_frame(each, whole_file=each.owner is Owner.USER or is_model)

    def _define_frame(self, frame: Frame, whole_file: bool) -> None:
        path = valid_text(frame.file)
        if path not in self._files:
            lines = [valid_text(line.rstrip("\r\n")) for line in linecache.getlines(frame.file)] if whole_file else []
            source = events.SourceFile(file_path=path, lines=lines)
            self.streams.add_event("source_files", events.DebugEvent(source_file=source))
            self._files[path] = len(self._files)
        code = valid_text(linecache.getline(frame.file, frame.line).strip())
        place = events.FileLineCol(
            file_index=self._files[path], line=frame.line, func=valid_text(frame.function), code=code
        )
        message = events.StackFrameWithId(id=str(frame.id), file_line_col=place, owner=frame.owner)
        self.streams.add_event("stack_frames", events.DebugEvent(stack_frame_with_id=message))
        self._frames.add(frame.id)

    def _define_site(self, site: Site) -> bytes:
        stack = self.define_stack(site.stack)
        forward_stack = self.define_stack(site.forward_stack) if site.forward_stack else 0
        self.notes.sites.add(
            id=site.id, op_type=site.op_type, phase=site.phase, stack=stack, forward_stack=forward_stack,
            derivative=site.derivative, graph_id=site.graph_id, thread=valid_text(site.thread),
        )  # fmt: skip
        encoded = self._sites[site.id] = standard.encode_site(site, self._mode)
        return encoded

    def _define_spec(self, spec: Spec) -> bytes:
        if spec.device not in self._devices:
            device = events.DebuggedDevice(device_name=spec.device, device_id=len(self._devices) + 1)
            self.streams.add_event("graphs", events.DebugEvent(debugged_device=device))
            self._devices[spec.device] = device.device_id
        device_id = self._devices[spec.device]
        self.notes.specs.add(
            id=spec.id, dtype=spec.dtype, shape=spec.shape, strides=spec.strides, device=spec.device,
            device_id=device_id, storage_bytes=spec.storage_bytes,
        )  # fmt: skip
        encoded = self._finite_outputs[spec.id] = standard.encode_output(spec, CHECKED, None, device_id, self._mode)
        return encoded

    def _detailed_output(self, tensor: Tensor) -> bytes:
        if tensor.detail is not None:
            self._add_detail(tensor.id, tensor.detail)
        device_id = self._devices[tensor.spec.device]
        return standard.encode_output(tensor.spec, tensor.flags, tensor.detail, device_id, self._mode)

    def _add_detail(self, tensor: int, detail: Detail) -> None:
        if any(detail.counts):
            self.add_row("counts", tensor, *[min(count, MAX_COUNT) for count in detail.counts])
        if detail.profile is not None:
            self.add_row("profiles", tensor, *detail.profile)
        if detail.digest is not None:
            self.add_row("digests", tensor, detail.digest)
