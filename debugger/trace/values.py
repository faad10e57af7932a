"""Reads a tensor's kept elements from the values files. Their note may be damaged, so nothing in it is believed."""

import math

import numpy as np
from google_crc32c import value as crc32c

from eagerdbg.protos import notes_pb2
from eagerdbg.trace.model import KeptValue
from eagerdbg.trace.segments import Segment

MAX_KEPT_RANK = 32  # NumPy 1 goes no further.
_MAX_ELEMENTS = 1 << 58  # NumPy counts an array's bytes even where one empty axis leaves it none.
_STORED_DTYPES = {np.dtype(code).name for code in "?bhilqBHILQefdFD"}


def read_value(note: notes_pb2.KeptValue, segments: list[Segment]) -> KeptValue | None:
    """The note does not name its segment: it is the one in which the checksum holds."""
    if not _is_sound(note):
        return None
    dtype = np.dtype(note.dtype).newbyteorder("<")
    end = note.offset + math.prod(note.shape) * dtype.itemsize
    for segment in segments:
        file = segment.read("values")
        if end <= len(file) and crc32c(data := file[note.offset : end]) == note.crc:
            array = np.frombuffer(data, dtype).reshape(note.shape)
            return KeptValue(array, tuple(note.start) or (0,) * array.ndim)
    return None


def _is_sound(note: notes_pb2.KeptValue) -> bool:
    return (
        note.dtype in _STORED_DTYPES
        and len(note.shape) <= MAX_KEPT_RANK
        and len(note.start) in (0, len(note.shape))
        and min([*note.shape, *note.start], default=0) >= 0
        and math.prod(filter(None, note.shape)) < _MAX_ELEMENTS
    )
