"""The index's tables, and how records become their columns without being parsed one by one."""

from typing import Any, NamedTuple

import numpy as np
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

MAX_NUMBER = 1 << 62  # Of an index or a tensor id.
_WALL_TIME = np.dtype("<f8")


def as_table(rows: NDArray[np.void]) -> Table:
    return {name: rows[name] for name in rows.dtype.names or ()}


def row_at(table: Table, row: int) -> dict[str, Any]:
    return {name: column[row].item() for name, column in table.items()}


def take_rows(table: Table, rows: Column | slice) -> Table:
    return {name: column[rows] for name, column in table.items()}


def find_row(ordered: Column, key: int) -> int | None:
    if not 0 <= key < 2**63:
        return None
    row = int(ordered.searchsorted(key))
    return row if row < len(ordered) and ordered[row] == key else None


def find_rows(ordered: Column, keys: Column) -> Column:
    """The row of each key among rising numbers, or -1."""
    if not len(ordered):
        return np.full(len(keys), -1)
    if is_dense(ordered):
        rows: Column = np.subtract(keys, ordered[0], dtype=np.int64, casting="unsafe")
        rows[rows.view(np.uint64) >= len(ordered)] = -1  # Read as unsigned, a negative row is too large as well.
    else:
        rows = ordered.searchsorted(keys).clip(0, len(ordered) - 1)
        rows[ordered[rows] != keys] = -1
    return rows


def is_dense(ordered: Column) -> bool:
    """Whether rising numbers skip none, as is usual, so that a subtraction finds a row."""
    return len(ordered) > 0 and bool(ordered[-1] - ordered[0] == len(ordered) - 1)


def spans(starts: Column, counts: Column, stride: int = 1) -> Column:
    """`start, start + stride, ...` for each start, `count` numbers each, joined together."""
    counts = counts.astype(np.int64)
    within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    return np.repeat(starts, counts) + stride * within  # type: ignore[no-any-return]


def rising(firsts: Column, lasts: Column, floor: int) -> Column:
    """Which of these ranges begin above `floor` and above all the ranges before them."""
    return firsts > np.maximum.accumulate(np.append(floor, lasts))[:-1]


class Executions(NamedTuple):
    """The rows that some records add to three tables."""

    ops: Table
    inputs: Table
    tensors: Table
    malformed: int  # Records that were left out.

    def after(self, last_index: int, last_result: int) -> "Executions":
        """Without those that repeat an index or a tensor id, or go back: every search relies on their order."""
        index, first, outputs = self.ops["index"], self.ops["first_output"], self.ops["outputs"]
        keep = rising(index, index, last_index)
        keep &= (outputs == 0) | rising(first, np.where(outputs, first + outputs - 1, -1), last_result)
        if keep.all():
            return self
        ops = take_rows(self.ops, keep)
        ops["first_input"] = np.cumsum(ops["inputs"], dtype=np.int64) - ops["inputs"]
        inputs = take_rows(self.inputs, np.repeat(keep, self.ops["inputs"]))
        tensors = take_rows(self.tensors, np.repeat(keep, outputs))
        return Executions(ops, inputs, tensors, self.malformed + int(np.count_nonzero(~keep)))


def gather_executions(data: Buffer, records: Scan) -> Executions:
    """Any record too short for the columns that it claims, or with numbers out of range, is left out."""
    memory = np.frombuffer(data, np.uint8)
    whole = records.ends - records.starts > TRAILER.itemsize + _WALL_TIME.itemsize
    starts, trailers_at = records.starts[whole], records.ends[whole] - TRAILER.itemsize
    trailers = gather(memory, trailers_at, TRAILER)
    outputs_at = trailers_at - OUTPUT.itemsize * trailers["outputs"].astype(np.int64)
    inputs_at = outputs_at - INPUT.itemsize * trailers["inputs"].astype(np.int64)
    fits = (inputs_at > starts) & (trailers["index"] < MAX_NUMBER) & (trailers["first_output"] < MAX_NUMBER)
    if not fits.all():
        starts, trailers, outputs_at, inputs_at = starts[fits], trailers[fits], outputs_at[fits], inputs_at[fits]

    ops = _columns_of(trailers, TABLES["ops"])
    index, input_counts, output_counts = ops["index"], ops["inputs"].astype(np.int64), ops["outputs"].astype(np.int64)
    inputs = {"id": gather(memory, spans(inputs_at, input_counts, INPUT.itemsize), INPUT).view(np.int64)}
    tensors = _columns_of(gather(memory, spans(outputs_at, output_counts, OUTPUT.itemsize), OUTPUT), TABLES["tensors"])
    tensors |= {"id": spans(ops["first_output"], output_counts), "producer": np.repeat(index, output_counts)}

    flags = np.zeros(len(index), np.uint8)
    bad = np.flatnonzero(tensors["flags"] & NONFINITE)
    rows = np.searchsorted(np.cumsum(output_counts), bad, side="right")
    np.bitwise_or.at(flags, rows, tensors["flags"][bad] & NONFINITE)
    ops |= {
        "forward": np.where(trailers["forward_distance"], index - trailers["forward_distance"], -1),
        "time": gather(memory, starts + 1, _WALL_TIME),
        "first_input": np.cumsum(input_counts) - input_counts,
        "flags": flags,
    }
    return Executions(ops, inputs, tensors, len(records.starts) - len(index))


def _columns_of(rows: Column, wanted: np.dtype[np.void]) -> Table:
    names = set(wanted.names or ())
    return {name: column.astype(wanted[name]) for name, column in as_table(rows).items() if name in names}


def gather(memory: NDArray[np.uint8], offsets: Column, row: np.dtype[Any]) -> Column:
    """The row that begins at each of these offsets."""
    if not len(offsets):
        return np.empty(0, row)
    at_every_byte = np.ndarray(len(memory) - row.itemsize + 1, f"V{row.itemsize}", memory, strides=(1,))
    return at_every_byte[offsets].view(row)
