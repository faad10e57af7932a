"""Encodes executions by the thousand. Ready-made pieces are joined, and NumPy fills in the numbers between them."""

from array import array
from collections.abc import Sequence
from functools import lru_cache, reduce
from operator import iadd
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from eagerdbg.log.framing import FOOTER_BYTES, HEADER_BYTES, Integers, put, seal
from eagerdbg.log.layout import INPUT, OUTPUT, TRAILER

# Protobuf's tags: a field's number, then its wire type.
_WALL_TIME = 1 << 3 | 1
_EXECUTION = b"\x4a"  # 9, with a length
_NUM_OUTPUTS = b"\x10"  # 2
_INPUT_ID = b"\x20"  # 4. The ids go unpacked, which needs no length.
_OUTPUT_ID = b"\x28"  # 5
_COLUMNS = b"\xc2\x3e"  # 1000, with a length
_START = np.dtype([("tag", "u1"), ("time", "<f8")])

_zeros = lru_cache(maxsize=1024)(bytes)


class Batch(NamedTuple):
    """Executions as columns. It holds none of the recorder's objects, which the garbage collector would scan."""

    # One entry for each execution.
    indexes: "array[int]"
    times: "array[float]"
    steps: "array[int]"
    forwards: "array[int]"  # The index of its forward op, or its own.
    sites: "array[int]"
    arguments: "array[int]"
    input_counts: "array[int]"
    output_counts: "array[int]"
    encoded_sites: list[bytes]
    # One for each operand.
    input_ids: "array[int]"
    # One for each result.
    output_ids: "array[int]"
    output_rows: bytearray
    encoded_summaries: list[bytes]


def encode_batches(batches: Sequence[Batch]) -> bytearray:
    """Framed records. An Execution's fields go in the order: site, summaries, count, ids, columns."""
    batch = Batch(*(reduce(iadd, column, column[0][:0]) for column in zip(*batches, strict=True)))
    inputs, outputs = _Runs(batch.input_counts), _Runs(batch.output_counts)
    column_bytes = inputs.counts * INPUT.itemsize + outputs.counts * OUTPUT.itemsize + TRAILER.itemsize
    counts, column_leads = _varint_fields(_NUM_OUTPUTS, outputs.counts), _varint_fields(_COLUMNS, column_bytes)
    input_ids, output_ids = _varint_fields(_INPUT_ID, batch.input_ids), _varint_fields(_OUTPUT_ID, batch.output_ids)

    ready_bytes = _lengths(batch.encoded_sites) + outputs.sums(_lengths(batch.encoded_summaries))
    id_bytes = inputs.counts * input_ids.itemsize + outputs.counts * output_ids.itemsize
    number_bytes = counts.itemsize + id_bytes + column_leads.itemsize + column_bytes
    execution_leads = _varint_fields(_EXECUTION, ready_bytes + number_bytes)
    lead_bytes = _START.itemsize + execution_leads.itemsize
    payload_bytes = lead_bytes + ready_bytes + number_bytes
    ends = np.cumsum(HEADER_BYTES + payload_bytes + FOOTER_BYTES) - FOOTER_BYTES
    starts = ends - payload_bytes

    buffer = _join(batch, outputs, before=HEADER_BYTES + lead_bytes, after=number_bytes + FOOTER_BYTES)
    at = put(buffer, starts, _starts(batch))
    at = put(buffer, at, execution_leads) + ready_bytes
    at = put(buffer, at, counts)
    at = inputs.put(buffer, at, input_ids)
    at = outputs.put(buffer, at, output_ids)
    at = put(buffer, at, column_leads)
    at = inputs.put(buffer, at, np.array(batch.input_ids, INPUT))
    at = outputs.put(buffer, at, np.frombuffer(batch.output_rows, OUTPUT))
    put(buffer, at, _trailers(batch, outputs))
    seal(buffer, starts, ends)
    return buffer


class _Runs:
    """Ties a column of operands or results to the executions, each of which has a run of them."""

    def __init__(self, counts: "array[int]") -> None:
        self.counts: Integers = np.array(counts)
        self.firsts = np.cumsum(self.counts) - self.counts
        self.owners = np.repeat(np.arange(len(counts)), self.counts)
        self.places = np.arange(len(self.owners)) - self.firsts[self.owners]  # Within each run.

    def sums(self, numbers: Integers) -> Integers:
        return np.bincount(self.owners, numbers, len(self.counts)).astype(np.int64)

    def put(self, buffer: bytearray, at: Integers, rows: NDArray[Any]) -> Integers:
        """Write each run from its execution's offset on, and return the offsets after them."""
        put(buffer, at[self.owners] + self.places * rows.itemsize, rows)
        return at + self.counts * rows.itemsize


def _varint_fields(tag: bytes, numbers: Any) -> NDArray[np.void]:
    """The tag and a varint for each number. All are padded to the longest, as protobuf allows."""
    numbers = np.asarray(numbers)
    width = max(1, (int(numbers.max(initial=0)).bit_length() + 6) // 7)
    fields = np.empty((len(numbers), len(tag) + width), np.uint8)
    fields[:, : len(tag)] = list(tag)
    for byte in range(width):
        fields[:, len(tag) + byte] = numbers >> 7 * byte & 127 | (128 if byte < width - 1 else 0)
    return fields.view(f"V{fields.shape[1]}")[:, 0]


def _lengths(pieces: list[bytes]) -> Integers:
    return np.fromiter(map(len, pieces), np.int64, len(pieces))


def _join(batch: Batch, outputs: _Runs, before: int, after: Integers) -> bytearray:
    """The ready-made pieces of each record, with room before and after them."""
    site_at = 1 + 2 * np.arange(len(after)) + outputs.firsts
    gaps = after + before
    gaps[-1] -= before
    pieces = np.empty(1 + 2 * len(after) + len(outputs.owners), object)
    pieces[0] = bytes(before)
    pieces[site_at] = np.fromiter(batch.encoded_sites, object)
    pieces[site_at[outputs.owners] + 1 + outputs.places] = np.fromiter(batch.encoded_summaries, object)
    pieces[site_at + 1 + outputs.counts] = np.fromiter(map(_zeros, gaps.tolist()), object)
    return bytearray().join(pieces.tolist())


def _starts(batch: Batch) -> NDArray[np.void]:
    rows = np.empty(len(batch.times), _START)
    rows["tag"], rows["time"] = _WALL_TIME, batch.times
    return rows


def _trailers(batch: Batch, outputs: _Runs) -> NDArray[np.void]:
    rows, has_results = np.zeros(len(batch.indexes), TRAILER), outputs.counts > 0
    rows["index"], rows["step"] = batch.indexes, batch.steps
    rows["first_output"][has_results] = np.asarray(batch.output_ids)[outputs.firsts[has_results]]
    rows["forward_distance"] = np.subtract(batch.indexes, batch.forwards)
    rows["site"], rows["arguments"] = batch.sites, batch.arguments
    rows["inputs"], rows["outputs"] = batch.input_counts, outputs.counts
    return rows
