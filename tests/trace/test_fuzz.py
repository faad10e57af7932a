"""Hostile records with correct checksums."""

import random
import shutil
import tracemalloc

import pytest
from crafting import file_of, opened, write_chain
from fuzzing import mutate, read_everything

from eagerdbg.protos.debug_event_pb2 import FULL_TENSOR
from eagerdbg.protos.tensor_pb2 import TensorProto
from eagerdbg.trace.foreign.summaries import summarise
from eagerdbg.trace.sql import Rows
from eagerdbg.trace.views import TABLES


@pytest.mark.parametrize("stream", ["execution", "notes", "stack_frames"])
def test_fuzzed_traces(training, tmp_path, stream):
    chance = random.Random(stream)
    for round_ in range(15):
        folder = shutil.copytree(training, tmp_path / str(round_))
        mutate(file_of(folder, stream), chance)
        count = read_everything(folder, chance)
        if round_ < 3:
            rows = {table: list(Rows([opened(folder)], f"FROM {table}")) for table in TABLES}
            assert len(rows["executions"]) == count


def add_boasts(writer):
    notes = writer.notes
    notes.specs[0].shape[:] = [1 << 62] * 40
    notes.values.add(tensor=1, dtype="float32", shape=[1 << 20, 1 << 10])
    notes.values.add(tensor=2, dtype="object", shape=[0])
    notes.values.add(tensor=3, dtype="float32", shape=[0, 1 << 62, 1 << 62])
    notes.texts[0].text = "[" * 100_000
    notes.stacks[0].outer = notes.stacks[0].id
    notes.rows["frees"] = b"odd"
    notes.end.executions = 2**64 - 1
    writer.add_row("marks", 2**64 - 1, 2**64 - 1, 0, 9, 9, 1)
    writer.add_row("marks", 1, 0, 0, 0, 0, 200)
    writer.add_row("seen", 2**64 - 1, 0, 0, 0, 0, 0, 0, 0, 200)


def test_claims_of_gigabytes_allocate_nothing(tmp_path):
    folder = write_chain(tmp_path, range(3), extra=add_boasts)
    boast = TensorProto(dtype=1, tensor_shape={"dim": [{"size": 1 << 33}]}, float_val=[float("nan")])
    tracemalloc.start()
    try:
        assert read_everything(folder, random.Random(0)) == 3
        summary = summarise(FULL_TENSOR, boast)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()
    trace = opened(folder)
    assert [trace.value(number) for number in (1, 2, 3)] == [None] * 3
    assert (summary.array, summary.size, summary.flags & 1) == (None, 1 << 33, 1)
    assert not trace.complete
