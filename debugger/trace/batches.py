"""Reads an execution file as batches of columns, on several cores.

An intact stretch is checked and decoded by NumPy alone, which lets threads work side by side. Wherever that fails,
`framing.scan` goes through the stretch record by record.
"""

import itertools
import mmap
import os
import threading
from collections import deque
from collections.abc import Generator
from concurrent import futures
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
from google_crc32c import extend as extend_crc

from eagerdbg.log.framing import FOOTER_BYTES, HEADER_BYTES, Buffer, Scan, masked_crc, scan
from eagerdbg.trace.columns import Column, Executions, gather_executions
from eagerdbg.trace.segments import corrupt_bytes

CHUNK_BYTES = 8 << 20
_MAX_THREADS = 8
_MAX_QUICK_RECORD = 1 << 22
# An event begins with the tag of its time, eight bytes of time, and the tag of its execution.
_TIME_TAG, _EXECUTION_TAG, _EXECUTION_TAG_AT = 1 << 3 | 1, 9 << 3 | 2, 9
_ONES = 0xFFFFFFFF
_CRC_MASK = np.uint32(0xA282EAD8)  # What `masked_crc` adds, after rotating.


class Batch(NamedTuple):
    start: int
    end: int  # Where the next batch starts.
    corrupt_bytes: int
    executions: Executions


def read_batches(data: Buffer, position: int, stop: int) -> Generator[Batch, None, None]:
    """The records that begin in [position, stop), in order."""
    stretches = list(itertools.pairwise([*range(position, stop, CHUNK_BYTES), stop]))
    with closing(_read_ahead(data, stretches)) as attempts:
        for (start, end), batch in zip(stretches, attempts, strict=True):
            if batch is not None and batch.start == position:
                yield batch
                position = batch.end
            if position < end:
                records = scan(data, position, end)
                yield Batch(position, records.position, corrupt_bytes(records), gather_executions(data, records))
                position = records.position
            release(data, start, end)
            if position < end:  # No good record follows.
                return


def _read_ahead(data: Buffer, stretches: list[tuple[int, int]]) -> Generator[Batch | None, None, None]:
    # No thread can start once Python is shutting down, which is when `run` reads the trace for its report.
    threads = min(_cores(), _MAX_THREADS, len(stretches)) if threading.main_thread().is_alive() else 1
    if threads < 2:
        yield from (_read_intact(data, *stretch) for stretch in stretches)
        return
    with futures.ThreadPoolExecutor(threads) as pool:
        ahead: deque[futures.Future[Batch | None]] = deque()
        for stretch in stretches:
            ahead.append(pool.submit(_read_intact, data, *stretch))
            if len(ahead) > threads:
                yield ahead.popleft().result()
        yield from (future.result() for future in ahead)


def release(data: Buffer, start: int, end: int) -> None:
    """Take a stretch that has been read out of this process's memory."""
    if isinstance(data, mmap.mmap) and start < len(data):
        start -= start % mmap.PAGESIZE
        data.madvise(mmap.MADV_DONTNEED, start, end - start)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _read_intact(data: Buffer, start: int, stop: int) -> Batch | None:
    records = find_intact(data, start, stop)
    if records is None:
        return None
    return Batch(int(records.starts[0]) - HEADER_BYTES, records.position, 0, gather_executions(data, records))


def find_intact(data: Buffer, start: int, stop: int) -> Scan | None:
    """The execution records that begin in [start, stop), if they follow one another and all their checksums hold.

    They are found by their two tags, and confirmed by the length and its checksum before them.
    """
    memory = np.frombuffer(data, np.uint8)
    first, last = start + HEADER_BYTES, min(stop + HEADER_BYTES, len(memory) - _EXECUTION_TAG_AT)
    starts = first + np.flatnonzero(memory[first : max(first, last)] == _TIME_TAG)
    starts = starts[memory[starts + _EXECUTION_TAG_AT] == _EXECUTION_TAG]
    if not len(starts):
        return None
    lengths = _numbers_at_every_byte(memory, "<i8")[starts - HEADER_BYTES]
    plausible = (lengths > _EXECUTION_TAG_AT) & (lengths < _MAX_QUICK_RECORD)
    plausible &= lengths <= len(memory) - FOOTER_BYTES - starts
    starts, lengths = starts[plausible], lengths[plausible]
    distinct = np.unique(lengths)
    crcs = np.array([masked_crc(length.to_bytes(8, "little")) for length in distinct.tolist()], np.uint32)
    headed = _numbers_at_every_byte(memory, "<u4")[starts - 4] == crcs[np.searchsorted(distinct, lengths)]
    starts, ends = starts[headed], (starts + lengths)[headed]
    if not len(starts) or np.any(starts[1:] != ends[:-1] + FOOTER_BYTES + HEADER_BYTES):
        return None
    return Scan(starts, ends, int(ends[-1]) + FOOTER_BYTES) if _payloads_hold(memory, starts, ends) else None


def _payloads_hold(memory: Column, starts: Column, ends: Column) -> bool:
    """Checks all the payloads with one CRC over a copy of the stretch.

    A CRC's register returns to zero when it is fed its own value, and stays there through zeros. Starting from all
    ones is the same as starting from zero with the first four bytes inverted. So with the headers blanked, those bytes
    inverted and each footer turned back into a register value, good records leave the register at zero.
    """
    copy = memory[starts[0] : ends[-1] + FOOTER_BYTES].copy()
    words, starts, ends = _numbers_at_every_byte(copy, "<u4"), starts - starts[0], ends - starts[0]
    for offset in range(4, HEADER_BYTES + 1, 4):
        words[starts[1:] - offset] = 0
    words[starts] = ~words[starts]
    rotated = words[ends] - _CRC_MASK
    words[ends] = ~(rotated >> np.uint32(17) | rotated << np.uint32(15))
    return bool(extend_crc(_ONES, copy) == _ONES)


def _numbers_at_every_byte(memory: Column, dtype: Any) -> Column:
    return np.ndarray(len(memory) - np.dtype(dtype).itemsize + 1, dtype, memory, strides=(1,))
