"""The numbers of the format: fixed-width rows, flags and enumerations. docs/format.md describes them.

A released value never changes its meaning. Add new values, tables and proto fields instead.
"""

import struct
from enum import IntEnum

import numpy as np

FORMAT_VERSION = 1

# Flags of a tensor. They are plain integers because the recorder tests them for every op.
NAN = 1
POS_INF = 2
NEG_INF = 4
INF = POS_INF | NEG_INF
NONFINITE = NAN | INF
CHECKED = 8  # The three flags above are known.
HEALTH = CHECKED | NONFINITE
VIEW = 16  # It shares the storage of an operand, and the op computed nothing.
WRITTEN = 32  # The op wrote it in place.
BLANK = 64  # Allocated, and not yet written.
MASK = 128  # It came from outside, holding only zeros and infinities.

KIND_NAMES = {NAN: "NaN", POS_INF: "inf", NEG_INF: "-inf"}
PHASES = ("data", "forward", "backward", "optimizer")


class Owner(IntEnum):
    """Whose code a stack frame is in."""

    USER = 0
    LIBRARY = 1
    FRAMEWORK = 2  # Also the standard library.


class Arrival(IntEnum):
    """How a tensor that no recorded op made came to be."""

    ENTERED = 1  # From outside: a worker, NumPy, a checkpoint, compiled code.
    DERIVED = 2  # Another window on a known storage, or the same one after a write through a view. It has links.
    CHANGED = 3  # A known storage, written by something that dispatches no op.
    UNWRITTEN = 4  # Memory that was read without ever being written. It links to the allocation.
    CARRIED = 5  # Made before a gap or in an earlier segment.
    RECEIVED = 6  # Filled by a collective. It links to that op's result and local operands.


class Role(IntEnum):
    """What the program used a tensor for."""

    PARAMETER = 1
    BUFFER = 2
    GRADIENT = 3  # Handed to an optimizer.
    LOSS = 4
    READ = 5  # Turned into Python numbers, an array or text.
    REJECTED = 6  # A gradient for which a loss scaler skipped the update.
    LOSS_SCALE = 7
    INPUT = 8  # Passed to a top-level module.
    FATAL = 9  # In use when the program raised.
    OUTPUT = 10  # Of a model that was run again because its loss was not finite.


# `Execution.columns` holds the input ids, then one OUTPUT for each result, then the TRAILER.
INPUT = np.dtype("<u8")
OUTPUT = np.dtype([("storage", "<u8"), ("norm", "<f8"), ("spec", "<u4"), ("flags", "u1")])
TRAILER = np.dtype(
    [
        ("index", "<u8"),
        ("first_output", "<u8"),  # An op's results have consecutive ids.
        ("forward_distance", "<u4"),  # How many executions earlier its forward op ran, or 0.
        ("site", "<u4"),
        ("arguments", "<u4"),
        ("step", "<u4"),
        ("inputs", "<u2"),
        ("outputs", "<u2"),
    ]
)
MAX_OPERANDS = 0xFFFF

NOTE_TABLES = {
    "seen": np.dtype(
        [("id", "<u8"), *OUTPUT.descr, ("index", "<u8"), ("step", "<u4"), ("stack", "<u4"), ("arrival", "u1")]
    ),
    "links": np.dtype([("id", "<u8"), ("parent", "<u8")]),
    "counts": np.dtype([("id", "<u8"), ("nan", "<u4"), ("pos_inf", "<u4"), ("neg_inf", "<u4")]),
    "profiles": np.dtype(
        [("id", "<u8"), ("negative", "<u8"), ("zero", "<u8"), ("min", "<f8"), ("max", "<f8"), ("mean", "<f8")]
    ),
    "digests": np.dtype([("id", "<u8"), ("digest", "<u8")]),
    "marks": np.dtype(
        [("id", "<u8"), ("index", "<u8"), ("step", "<u4"), ("name", "<u4"), ("stack", "<u4"), ("role", "u1")]
    ),
    "frees": np.dtype([("storage", "<u8"), ("index", "<u8")]),
    "steps": np.dtype(
        [
            ("step", "<u4"),
            ("time", "<f8"),
            ("loss", "<f8"),
            ("gradient_norm", "<f8"),
            ("parameter_norm", "<f8"),
            ("loss_scale", "<f8"),
            ("flags", "u1"),
        ]
    ),
}
MAX_COUNT = 0xFFFFFFFF

# Flags of a step. A statistic whose flag is not set was not observed.
HAS_LOSS = 1
HAS_GRADIENTS = 2
HAS_SCALE = 4
SKIPPED = 8

_STRUCT_CODES = {"u1": "B", "u2": "H", "u4": "I", "u8": "Q", "f8": "d"}


def row_codes(row: np.dtype[np.void]) -> str:
    """The `struct` codes that pack one row."""
    return "".join(_STRUCT_CODES[row[name].str[1:]] for name in row.names or ())


NOTE_PACKERS = {table: struct.Struct("<" + row_codes(row)).pack for table, row in NOTE_TABLES.items()}
