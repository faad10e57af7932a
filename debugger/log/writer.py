"""Writes one segment. A definition is written when the segment first uses it, so each segment stands alone."""

import struct
from array import array
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, starmap
from pathlib import Path
from typing import Any

import numpy as np
from google_crc32c import value as crc32c
from numpy.typing import NDArray

from eagerdbg.log import standard
from eagerdbg.log.code import Code, ReadLines, valid_text
from eagerdbg.log.entries import Detail, Frame, Site, Spec, Stack, Tensor, Text
from eagerdbg.log.executions import Batch, encode_batches
from eagerdbg.log.framing import frame
from eagerdbg.log.layout import CHECKED, HEALTH, MAX_COUNT, NOTE_PACKERS, NOTE_TABLES, OUTPUT, row_codes
from eagerdbg.log.streams import Streams
from eagerdbg.modes import Mode
from eagerdbg.protos import debug_event_pb2 as events
from eagerdbg.protos.notes_pb2 import Notes

# Arguments and shapes can vary without end. Past these, the writer forgets them and writes again those still in use.
_REMEMBERED_TEXTS = 1 << 12
_REMEMBERED_SPECS = 1 << 15

_GATHERED_AT_ONCE = 1 << 8  # Executions.
_TYPICAL_RECORD_BYTES = 200
_pack_output = struct.Struct("<" + row_codes(OUTPUT)).pack


class Writer:
    def __init__(
        self, folder: Path, run_id: str, header: events.Header, read_lines: ReadLines = lambda path: ()
    ) -> None:
        self.streams = Streams(folder, run_id, header)
        self.notes = Notes()  # Callers add the rare kinds of note here directly.
        self.next_index = header.first_index
        self.unencoded = 0  # How many executions wait for `encode`.
        self.devices: dict[str, int] = {}  # Their ids, by name.
        self._mode = Mode(header.mode)
        self._singles: list[tuple[Any, ...]] = []
        self._batches: list[Batch] = []
        self._rows: defaultdict[str, bytearray] = defaultdict(bytearray)
        self._code = Code(self.streams, read_lines)
        self._stacks: dict[int, list[Frame]] = {}  # With their telling frames.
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
        self._singles.append(
            (index, time, step, site, arguments, index if forward is None else forward, inputs, outputs)
        )
        if len(self._singles) >= _GATHERED_AT_ONCE:
            self._gather_singles()

    def add_executions(
        self,
        indexes: Sequence[int],
        times: Sequence[float],
        steps: Sequence[int],
        sites: Sequence[Site],
        arguments: Sequence[Text],
        forwards: Sequence[int],
        inputs: Sequence[Sequence[Tensor]],
        outputs: Sequence[Sequence[Tensor]],
    ) -> None:
        """`add_execution` for many, by column. An op with no forward op is its own."""
        text_ids = [text.id for text in arguments]
        if not self._texts.issuperset(text_ids):
            for text in dict.fromkeys(arguments):
                self.define_text(text)
        results = list(chain.from_iterable(outputs))
        encoded_sites, finite_outputs = self._sites, self._finite_outputs
        batch = Batch(
            indexes=array("q", indexes),
            times=array("d", times),
            steps=array("q", steps),
            forwards=array("q", forwards),
            sites=array("q", [site.id for site in sites]),
            arguments=array("q", text_ids),
            input_counts=array("q", [*map(len, inputs)]),
            output_counts=array("q", [*map(len, outputs)]),
            encoded_sites=[encoded_sites.get(site.id) or self._define_site(site) for site in sites],
            input_ids=array("q", [tensor.id for tensor in chain.from_iterable(inputs)]),
            output_ids=array("q", [tensor.id for tensor in results]),
            output_rows=bytearray().join(
                [_pack_output(each.storage, each.norm, each.spec.id, each.flags) for each in results]
            ),
            encoded_summaries=[
                (each.flags & HEALTH == CHECKED and each.detail is None and finite_outputs.get(each.spec.id))
                or self._encode_summary(each)
                for each in results
            ],
        )
        self.unencoded += len(indexes)
        self._batches += (batch,)  # No call comes between these two lines, so neither can Ctrl-C.
        self.next_index = indexes[-1] + 1

    def _gather_singles(self) -> None:
        if self._singles:
            self.add_executions(*zip(*self._singles, strict=True))
            self._singles = []

    def add_seen(self, tensor: Tensor, index: int, step: int, stack: Stack, arrival: int) -> None:
        if tensor.spec.id not in self._finite_outputs:
            self._define_spec(tensor.spec)
        summary = tensor.storage, tensor.norm, tensor.spec.id, tensor.flags
        self.add_row("seen", tensor.id, *summary, index, step, self.define_stack(stack), arrival)
        if tensor.detail is not None:
            self._add_detail(tensor.id, tensor.detail)

    def add_marks(
        self, tensors: Sequence[Tensor], names: Sequence[Text | None], index: int, step: int, stack: Stack, role: int
    ) -> None:
        rows, pack, stack_id = self._rows["marks"], NOTE_PACKERS["marks"], self.define_stack(stack)
        for tensor, name in zip(tensors, names, strict=True):
            rows += pack(tensor.id, index, step, self.define_text(name) if name else 0, stack_id, role)

    def add_row(self, table: str, *columns: float) -> None:
        self._rows[table] += NOTE_PACKERS[table](*columns)

    def add_rows(self, table: str, rows: Sequence[Sequence[float]]) -> None:
        if rows:
            self._rows[table] += b"".join(starmap(NOTE_PACKERS[table], rows))

    def add_value(self, tensor: int, elements: NDArray[Any], start: Sequence[int] = ()) -> None:
        data = elements.astype(elements.dtype.newbyteorder("<"), copy=False).tobytes()
        offset = self.streams.size("values")
        self.streams.buffers["values"] += data
        self.notes.values.add(
            tensor=tensor, dtype=elements.dtype.name, shape=elements.shape, start=start, offset=offset,
            crc=crc32c(data),
        )  # fmt: skip

    @property
    def buffered_bytes(self) -> int:
        return sum(map(len, self.streams.buffers.values())) + self.unencoded * _TYPICAL_RECORD_BYTES

    @property
    def total_bytes(self) -> int:
        return sum(self.streams.written.values()) + self.buffered_bytes

    def flush(self) -> None:
        self.encode()
        self.streams.flush()

    def encode(self) -> None:
        """Turn all that was added into records in the streams' buffers."""
        self._gather_singles()
        buffers = self.streams.buffers
        self.notes.rows.update({table: _in_order(table, rows) for table, rows in self._rows.items()})
        if self.notes.ByteSize():
            record, notes = frame(self.notes.SerializeToString()), Notes()
            buffers["notes"] += record
            self.notes = notes
            self._rows.clear()
        if self._batches:
            records = encode_batches(self._batches)
            # A copy of this size would be fresh memory, which is slow to touch.
            buffers["execution"] = buffers["execution"] + records if buffers["execution"] else records
            self._batches, self.unencoded = [], 0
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
        for link in reversed(missing):
            frame_ids = [*map(self._code.define, link.own_frames)]
            outer = link.outer.id if link.outer else 0
            self.notes.stacks.add(id=link.id, outer=outer, frame_ids=frame_ids, module=valid_text(link.module))
            self._stacks[link.id] = standard.telling_frames(link.own_frames, self._stacks.get(outer, ()))
        return stack.id

    def _define_site(self, site: Site) -> bytes:
        stack = self.define_stack(site.stack)
        forward_stack = self.define_stack(site.forward_stack) if site.forward_stack else 0
        self.notes.sites.add(
            id=site.id, op_type=site.op_type, phase=site.phase, stack=stack, forward_stack=forward_stack,
            derivative=site.derivative, graph_id=site.graph_id, thread=valid_text(site.thread),
            differentiable=site.differentiable,
        )  # fmt: skip
        encoded = self._sites[site.id] = standard.encode_site(site, self._stacks[forward_stack or stack], self._mode)
        return encoded

    def _define_spec(self, spec: Spec) -> None:
        if spec.device not in self.devices:
            device = events.DebuggedDevice(device_name=spec.device, device_id=len(self.devices) + 1)
            self.streams.add_event("graphs", events.DebugEvent(debugged_device=device))
            self.devices[spec.device] = device.device_id
        device_id = self.devices[spec.device]
        self.notes.specs.add(
            id=spec.id, dtype=spec.dtype, shape=spec.shape, strides=spec.strides, device=spec.device,
            device_id=device_id, storage_bytes=spec.storage_bytes,
        )  # fmt: skip
        self._finite_outputs[spec.id] = standard.encode_output(spec, CHECKED, None, device_id, self._mode)

    def _encode_summary(self, tensor: Tensor) -> bytes:
        spec, detail = tensor.spec, tensor.detail
        if spec.id not in self._finite_outputs:
            self._define_spec(spec)
        if detail is not None:
            self._add_detail(tensor.id, detail)
        return standard.encode_output(spec, tensor.flags, detail, self.devices[spec.device], self._mode)

    def _add_detail(self, tensor: int, detail: Detail) -> None:
        counts, profile, digest = detail
        if any(counts):
            limited = counts if max(counts) <= MAX_COUNT else [min(count, MAX_COUNT) for count in counts]
            self.add_row("counts", tensor, *limited)
        if profile is not None:
            self.add_row("profiles", tensor, *profile)
        if digest is not None:
            self.add_row("digests", tensor, digest)


def _in_order(table: str, packed: bytearray) -> bytes:
    """Seen tensors are added ahead of the executions around them, and readers search these tables by id."""
    if table not in ("counts", "profiles"):
        return bytes(packed)
    rows = np.frombuffer(bytes(packed), NOTE_TABLES[table])
    return rows[np.argsort(rows["id"], kind="stable")].tobytes()
