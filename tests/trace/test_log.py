"""The framing, and what a log yields when it is cut or corrupt."""

import random
import shutil
import struct

import numpy as np
import pytest
from crafting import file_of, opened, payloads_of, rewrite, write_chain
from synthetic import write_trace

from eagerdbg.analysis.explain import explain
from eagerdbg.log.framing import frame, masked_crc, scan
from eagerdbg.log.layout import NONFINITE
from eagerdbg.protos.debug_event_pb2 import FULL_HEALTH, DebugEvent
from eagerdbg.trace.batches import find_intact


def test_framing_matches_the_published_vectors():
    assert masked_crc(b"123456789") == 0xC78AB0E5
    assert frame(b"abc").hex() == "0300000000000000b099490e6162636e57f121"


def test_the_columns_agree_with_the_standard_fields(training):
    trace = opened(training)
    events = [DebugEvent.FromString(payload) for payload in payloads_of(file_of(training, "execution"))]
    frames = [
        DebugEvent.FromString(each).stack_frame_with_id for each in payloads_of(file_of(training, "stack_frames"))
    ]
    lines = {each.id: each.file_line_col.line for each in frames}
    assert len(events) == len(trace) > 50
    counted = 0
    for row, event in enumerate(events):
        ours, standard = trace.execution_at(row), event.execution
        results = [trace.tensor(number) for number in ours.outputs]
        assert (ours.time, ours.site.op_type, ours.site.graph_id) == (
            event.wall_time,
            standard.op_type,
            standard.graph_id,
        )
        assert list(ours.inputs) == standard.input_tensor_ids
        assert list(ours.outputs) == standard.output_tensor_ids
        assert (len(results), FULL_HEALTH) == (standard.num_outputs, standard.tensor_debug_mode)
        assert [result.spec.device_id for result in results] == standard.output_tensor_device_ids
        assert ours.site.stack.user_frame.line in [lines[each] for each in standard.code_location.stack_frame_ids]
        for result, proto in zip(results, standard.tensor_protos, strict=True):
            if proto.tensor_content:
                size, neg_inf, pos_inf, nan = np.frombuffer(proto.tensor_content, "<f4")[4:8]
                assert (result.spec.size, result.counts) == (size, (nan, pos_inf, neg_inf))
                counted += bool(result.flags & NONFINITE)
    assert counted


def test_a_cut_at_any_byte_yields_every_whole_record(tmp_path):
    path = file_of(write_chain(tmp_path, range(4)), "execution")
    data = path.read_bytes()
    ends = scan(data).ends + 4
    assert explain(opened(tmp_path)).verdict == "healthy"
    for cut in range(len(data)):
        path.write_bytes(data[:cut])
        trace = opened(tmp_path)
        assert trace.ops["index"].tolist() == list(range(sum(ends <= cut)))
        assert "missing" in " ".join(trace.losses)
        assert explain(trace).verdict == "unknown"


@pytest.mark.parametrize("stream", ["notes", "stack_frames", "source_files", "metadata"])
def test_a_cut_in_another_file_keeps_the_executions_and_is_reported(tmp_path, stream):
    path = file_of(write_chain(tmp_path, range(4)), stream)
    data = path.read_bytes()
    for cut in range(len(data)):
        path.write_bytes(data[:cut])
        trace = opened(tmp_path)
        assert (len(trace), trace.complete, explain(trace).verdict) == (4, False, "unknown")
        assert trace.execution(3).site.op_type == "aten.neg.default"


def test_without_its_notes_a_trace_still_has_its_ops_and_lines(training, tmp_path, small_chunks):
    def sites(trace):
        found = [trace.execution_at(row).site for row in range(len(trace))]
        return [(site.op_type, site.stack.user_frame.line) for site in found]

    whole = sites(opened(shutil.copytree(training, tmp_path / "t")))
    file_of(tmp_path / "t", "notes").unlink()
    assert sites(opened(tmp_path / "t")) == whole


def test_any_changed_byte_costs_exactly_its_record(tmp_path):
    path = file_of(write_chain(tmp_path, range(3)), "execution")
    data = path.read_bytes()
    ends = scan(data).ends + 4
    for place in range(len(data)):
        path.write_bytes(data[:place] + bytes([data[place] ^ 1 << place % 8]) + data[place + 1 :])
        trace = opened(tmp_path)
        assert trace.ops["index"].tolist() == [index for index in range(3) if index != sum(ends <= place)]
        assert not trace.complete


def test_reading_resumes_after_corrupt_stretches(tmp_path, small_chunks):
    path = file_of(write_trace(tmp_path / "t", 400, blocks=1), "execution")
    data, chance = path.read_bytes(), random.Random(1)
    records = scan(data)
    for _ in range(15):
        damaged = bytearray(data)
        for _ in range(3):
            start, length = chance.randrange(len(data) - 9000), chance.choice([1, 40, 9000])
            damaged[start : start + length] = chance.choice([chance.randbytes(length), bytes(length)])
        path.write_bytes(damaged)
        spans = zip(records.starts - 12, records.ends + 4, strict=True)
        intact = [index for index, (start, end) in enumerate(spans) if damaged[start:end] == data[start:end]]
        trace = opened(tmp_path / "t")
        assert trace.ops["index"].tolist() == intact
        assert f"{400 - len(intact)} executions are missing" in trace.losses
        assert explain(trace).verdict != "healthy"


def test_the_quick_scan_agrees_with_the_careful_one(training):
    data, chance = file_of(training, "execution").read_bytes(), random.Random(2)
    careful = scan(data)
    for _ in range(50):
        start = chance.randrange(len(data) - 3000)
        quick = find_intact(data, start, start + 2000)
        wanted = (careful.starts - 12 >= start) & (careful.starts - 12 < start + 2000)
        assert (quick.starts.tolist(), quick.ends.tolist()) == (
            careful.starts[wanted].tolist(),
            careful.ends[wanted].tolist(),
        )


def test_a_length_that_claims_gigabytes_is_skipped(tmp_path):
    path = file_of(write_chain(tmp_path, range(2)), "execution")
    length = struct.pack("<Q", 1 << 40)
    path.write_bytes(length + struct.pack("<I", masked_crc(length)) + path.read_bytes())
    trace = opened(tmp_path)
    assert (len(trace), trace.losses) == (2, ["12 bytes of the execution file are corrupt"])


def test_repeated_and_misplaced_records_are_left_out(tmp_path):
    path = file_of(write_chain(tmp_path, range(4)), "execution")
    first, second, third, fourth = payloads_of(path)
    rewrite(path, [first, second, second, first, b"short", third, fourth])
    trace = opened(tmp_path)
    assert [trace.execution(index).inputs for index in range(4)] == [(0,), (1,), (2,), (3,)]
    assert trace.losses == ["3 malformed records or rows were left out"]


def test_a_lost_source_file_does_not_shift_frames_to_other_files(training, tmp_path):
    path = file_of(shutil.copytree(training, tmp_path / "t"), "source_files")
    path.write_bytes(b"\xff" + path.read_bytes()[1:])
    trace = opened(tmp_path / "t")
    assert {trace.execution_at(row).site.stack.user_frame.file for row in range(len(trace))} == {"<unknown>"}
    assert not trace.complete
