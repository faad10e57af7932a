"""Batches of executions, as protobuf itself reads them back."""

import random

import numpy as np
import pytest

from eagerdbg.log.entries import Counts, Detail, Site, Spec, Stack, Tensor, Text
from eagerdbg.log.framing import scan
from eagerdbg.log.layout import CHECKED, FORMAT_VERSION, NAN, OUTPUT, TRAILER
from eagerdbg.log.writer import Writer
from eagerdbg.protos.debug_event_pb2 import DebugEvent, Header

SPEC = Spec(1, "float32", (9,), (1,), "cpu", 36)
SITES = [Site(number, "op" * number**3, "forward", Stack(1, None, (), "")) for number in range(1, 6)]


def tensor(number):
    nans = number % 3
    return Tensor(number, number // 2, SPEC, CHECKED | (nans and NAN), 0.5, Detail(Counts(nans)) if nans else None)


@pytest.mark.parametrize(
    ("count", "first_id", "sizes"),
    [(1, 1, [0]), (700, 1, [0, 1, 1, 2, 3]), (5000, 2**21 - 2500, [1]), (40, 2**62, [0, 1, 130, 2500])],
)
def test_any_number_of_operands_and_any_size_of_id(tmp_path, count, first_id, sizes):
    choose, next_id, written = random.Random(count), first_id, []
    writer = Writer(tmp_path, "run", Header(format_version=FORMAT_VERSION, mode="concise-health"))
    for index in range(count):
        inputs = [tensor(choose.randrange(next_id)) for _ in range(choose.choice(sizes))]
        outputs = [tensor(next_id + offset) for offset in range(choose.choice(sizes))]
        next_id += len(outputs)
        written.append((choose.choice(SITES), choose.choice([None, index // 2]), inputs, outputs))
        writer.add_execution(index, index + 0.25, index // 7, written[-1][0], Text(9, "{}"), *written[-1][1:])
    writer.flush()
    writer.streams.close()

    data = writer.streams.files.path("execution").read_bytes()
    records = scan(data)
    assert (records.position, records.corrupt) == (len(data), [])
    for index, (payload, (site, forward, inputs, outputs)) in enumerate(
        zip(records.payloads(data), written, strict=True)
    ):
        event = DebugEvent.FromString(payload)
        read, input_ids, output_ids = event.execution, [each.id for each in inputs], [each.id for each in outputs]
        assert (event.wall_time, read.op_type, read.num_outputs) == (index + 0.25, site.op_type, len(outputs))
        assert (read.input_tensor_ids, read.output_tensor_ids) == (input_ids, output_ids)
        nans = [np.frombuffer(summary.tensor_content, "<f4")[-1] for summary in read.tensor_protos]
        assert nans == [number % 3 for number in output_ids]
        rows = np.array([(each.storage, 0.5, SPEC.id, each.flags) for each in outputs], OUTPUT)
        distance = 0 if forward is None else index - forward
        trailer = index, output_ids[0] if outputs else 0, distance, site.id, 9, index // 7, len(inputs), len(outputs)
        columns = np.array(input_ids, "<u8").tobytes() + rows.tobytes() + np.array([trailer], TRAILER).tobytes()
        assert read.columns == columns and payload.endswith(columns)
