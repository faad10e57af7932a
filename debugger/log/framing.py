"""TFRecord framing: a length, its checksum, the payload, its checksum."""

import mmap
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
from google_crc32c import value as crc32c
from numpy.typing import NDArray

HEADER_BYTES = 12
FOOTER_BYTES = 4
MAX_RECORD_BYTES = 1 << 28

_LENGTH = struct.Struct("<Q")
_CRC = struct.Struct("<I")
_HEADER = struct.Struct("<QI")
_SEARCH_BYTES = 1 << 20

Buffer = bytes | mmap.mmap
Integers = NDArray[np.int64]
Checksums = TypeVar("Checksums", int, Integers)


def masked_crc(data: bytes) -> int:
    crc: int = crc32c(data)
    return _masked(crc)


def _masked(crc: Checksums) -> Checksums:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


@lru_cache(maxsize=4096)
def header_for(length: int) -> bytes:
    return _HEADER.pack(length, masked_crc(_LENGTH.pack(length)))


def frame(payload: bytes) -> bytes:
    return header_for(len(payload)) + payload + _CRC.pack(masked_crc(payload))


def seal(buffer: bytearray, starts: Integers, ends: Integers) -> None:
    """Frame the payloads that lie at these places, with room before and after each."""
    data = bytes(buffer)
    checksums = [crc32c(data[start:end]) for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]
    put(buffer, ends, _masked(np.array(checksums, np.int64)).astype("<u4"))
    lengths, which = np.unique(ends - starts, return_inverse=True)
    headers = np.frombuffer(b"".join(map(header_for, lengths.tolist())), f"V{HEADER_BYTES}")
    put(buffer, starts - HEADER_BYTES, headers[which])


def put(buffer: bytearray, offsets: Integers, rows: NDArray[Any]) -> Integers:
    """Write each row at its offset, and return the offsets after them."""
    size = rows.itemsize
    np.ndarray(len(buffer) - size + 1, f"V{size}", buffer, strides=(1,))[offsets] = rows.view(f"V{size}")
    return offsets + size


@lru_cache(maxsize=1024)
def varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


@dataclass
class Scan:
    """The good records found in a stretch of a file."""

    starts: Integers  # Of the payloads.
    ends: Integers
    position: int  # Where the next scan begins. Bytes after it may be a record that is still being written.
    corrupt: list[tuple[int, int]] = field(default_factory=list)  # Byte ranges that were skipped.

    def payloads(self, data: Buffer) -> Iterator[bytes]:
        return (data[start:end] for start, end in zip(self.starts.tolist(), self.ends.tolist(), strict=True))


def scan(data: Buffer, position: int = 0, stop: int | None = None) -> Scan:
    """Check the records that begin in [position, stop), going on at the next good one after any damage."""
    stop = len(data) if stop is None else min(stop, len(data))
    starts: list[int] = []
    ends: list[int] = []
    corrupt = []
    while position < stop:
        end = _payload_end(data, position)
        if end is not None:
            starts.append(position + HEADER_BYTES)
            ends.append(end)
            position = end + FOOTER_BYTES
        elif (following := _next_good_record(data, position + 1)) is not None:
            corrupt.append((position, following))
            position = following
        else:
            break
    return Scan(np.array(starts, np.int64), np.array(ends, np.int64), position, corrupt)


def _payload_end(data: Buffer, position: int) -> int | None:
    """Where the payload of the record at `position` ends, if that record is whole and both checksums hold."""
    start = position + HEADER_BYTES
    header = data[position:start]
    length = int.from_bytes(header[:8], "little")
    end = start + length
    if length > MAX_RECORD_BYTES or end + FOOTER_BYTES > len(data) or header != header_for(length):
        return None
    return end if _CRC.unpack_from(data, end)[0] == masked_crc(data[start:end]) else None


def _next_good_record(data: Buffer, position: int) -> int | None:
    while position + HEADER_BYTES + FOOTER_BYTES <= len(data):
        window = data[position : position + _SEARCH_BYTES + 7]
        lengths = np.ndarray(len(window) - 7, "<u8", window, strides=(1,))
        for candidate in np.flatnonzero((lengths > 0) & (lengths <= MAX_RECORD_BYTES)).tolist():
            if _payload_end(data, position + candidate) is not None:
                return int(position + candidate)
        position += _SEARCH_BYTES
    return None
