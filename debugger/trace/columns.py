"""Turns records into columns, without parsing them one by one."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from eagerdbg.log.framing import Buffer, Scan
from eagerdbg.log.layout import INPUT, NONFINITE, NOTE_TABLES, OUTPUT, TRAILER

Column = NDArray[Any]
Table = dict[str, Column]

TABLES: dict[str, np.dtype[np.void]] = {
    "ops": np.dtype(
        [
            ("index", "<i8"),
            ("step", "<u4"),
            ("site", "<u4"),
            ("arguments", "<u4"),
            ("forward", "<i8"),  # The index of its forward op, or -1.
            ("time", "<f8"),
            ("first_input", "<i8"),  # A row of `inputs`.
            ("inputs", "<u2"),
            ("first_output", "<i8"),  # A tensor id.
            ("outputs", "<u2"),
            ("flags", "u1"),  # NAN, POS_INF and NEG_INF, of all its results.
        ]
    ),
    "inputs": np.dtype([("id", "<i8")]),
    # Results and tensors first seen, in order of id. `producer` is an execution's index, or -1.
    "tensors": np.dtype([("id", "<i8"), ("producer", "<i8"), *OUTPUT.descr]),
    # Ids and indexes are signed here, since NumPy compares signed with unsigned integers as floats.
    **{
        name: np.dtype([(column, "<i8" if row[column] == "<u8" else row[column]) for column in row.names or ()])
        for name, row in NOTE_TABLES.items()
    },
    "catalog": np.dtype([("bytes", "u1")]),  # All the notes but their rows, as one encoded message.
}

_WALL_TIME = np.dtype("<f8")


def as_table(rows: NDArray[np.void]) -> Table:
    return {name: rows[name] for name in rows.dtype.names or ()}


def spans(starts: Column, counts: Column, stride: int = 1) -> Column:
    """`start, start + stride, ...` for each start, `count` numbers each, joined together."""
    counts = counts.astype(np.int64)
    within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    return np.repeat(starts, counts) + stride * within  # type: ignore[no-any-return]


def gather_executions(data: Buffer, records: Scan) -> tuple[Table, Table, Table]:
    """The `ops`, `inputs` and `tensors` rows of these records. Any record too short for its columns is left out."""
    memory = np.frombuffer(data, np.uint8)
    whole = records.ends - records.starts > TRAILER.itemsize + _WALL_TIME.itemsize
    starts, trailers_at = records.starts[whole], records.ends[whole] - TRAILER.itemsize
    trailers = _gather(memory, trailers_at, TRAILER)
    outputs_at = trailers_at - OUTPUT.itemsize * trailers["outputs"].astype(np.int64)
    inputs_at = outputs_at - INPUT.itemsize * trailers["inputs"].astype(np.int64)
    fits = inputs_at > starts
    starts, trailers, outputs_at, inputs_at = starts[fits], trailers[fits], outputs_at[fits], inputs_at[fits]

    index, first_output = trailers["index"].astype(np.int64), trailers["first_output"].astype(np.int64)
    input_counts, output_counts = trailers["inputs"].astype(np.int64), trailers["outputs"].astype(np.int64)
    inputs = {"id": _gather(memory, spans(inputs_at, input_counts, INPUT.itemsize), INPUT)}
    tensors = as_table(_gather(memory, spans(outputs_at, output_counts, OUTPUT.itemsize), OUTPUT))
    tensors |= {"id": spans(first_output, output_counts), "producer": np.repeat(index, output_counts)}

    flags = np.zeros(len(index), np.uint8)
    bad = np.flatnonzero(tensors["flags"] & NONFINITE)
    rows = np.searchsorted(np.cumsum(output_counts), bad, side="right")
    np.bitwise_or.at(flags, rows, tensors["flags"][bad] & NONFINITE)
    ops = as_table(trailers) | {
        "forward": np.where(trailers["forward_distance"], index - trailers["forward_distance"], -1),
        "time": _gather(memory, starts + 1, _WALL_TIME),
        "first_input": np.cumsum(input_counts) - input_counts,
        "flags": flags,
    }
    return ops, inputs, tensors


def _gather(memory: NDArray[np.uint8], offsets: Column, row: np.dtype[Any]) -> Column:
    if not len(offsets):
        return np.empty(0, row)
    return sliding_window_view(memory, row.itemsize)[offsets].view(row)[:, 0]
