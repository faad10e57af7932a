"""The index is only a cache: whatever happens to it or to the log, reading gives what the log says."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from crafting import assert_same_tables, file_of, opened, payloads_of, rewrite, write_chain
from synthetic import write_trace

from eagerdbg.log.fileset import STEP_HISTORY, segment_folder
from eagerdbg.log.framing import frame
from eagerdbg.log.layout import NOTE_PACKERS
from eagerdbg.protos.notes_pb2 import Notes
from eagerdbg.trace.cache import locked
from eagerdbg.trace.columns import find_rows


@pytest.fixture
def folder(tmp_path, monkeypatch):
    # Flush after each step, so that the notes are many records.
    monkeypatch.setattr("eagerdbg.log.writer.Writer.buffered_bytes", 1 << 30)
    return write_trace(tmp_path / "run [1] é", 600, fault=True, blocks=1)


@pytest.fixture
def truth(folder, request):
    """As it is read with no index."""
    trace = opened(folder)
    assert not any((folder / "index").iterdir())
    request.getfixturevalue("small_chunks")
    return trace


class Cancelled(Exception):
    pass


def cancel_after(calls):
    counter = iter(range(calls))

    def progress(done, total):
        if next(counter, None) is None:
            raise Cancelled

    return progress


def reports_of(folder):
    reports = []
    return opened(folder, progress=lambda *report: reports.append(report)), reports


def test_indexed_and_unindexed_reads_agree(folder, truth):
    built, reports = reports_of(folder)
    reused, none = reports_of(folder)
    assert_same_tables(truth, built)
    assert_same_tables(truth, reused)
    assert reports == sorted(reports)
    assert reports[-1][0] == reports[-1][1]
    assert (len(reports) > 10, none) == (True, [])
    assert np.all(np.diff(truth.tensors["id"]) == 1)


def test_a_growing_log_is_extended_from_where_it_stopped(folder, truth):
    files = {path: path.read_bytes() for path in (file_of(folder, "notes"), file_of(folder, "execution"))}
    (notes, all_notes), (executions, all_executions) = files.items()
    done = 0
    for share in (0.1, 0.35, 0.7, 1):
        notes.write_bytes(all_notes[: int(len(all_notes) * (share + 0.4))])
        executions.write_bytes(all_executions[: int(len(all_executions) * share)])
        trace, reports = reports_of(folder)
        assert reports[0][0] > done
        assert trace.complete == (share == 1)
        done = reports[-1][0]
    assert_same_tables(truth, trace)


def test_a_budget_gives_the_first_rows_with_their_notes(folder, truth):
    lengths = []
    while (trace := opened(folder, budget=20_000)).pending_bytes:
        lengths.append(len(trace))
        last = trace.execution_at(len(trace) - 1)
        assert last.site.op_type == truth.execution(last.index).site.op_type
        assert np.all(trace.tensor_rows(trace.tables["inputs"]["id"]) >= 0)
        assert not trace.complete
    assert len(lengths) >= 4
    assert lengths == sorted(set(lengths))
    assert_same_tables(truth, trace)


def test_cancelling_keeps_what_was_done(folder, truth):
    with pytest.raises(Cancelled):
        opened(folder, progress=cancel_after(15))
    with open(folder / "index" / "ops.index.column", "ab") as column:
        column.write(b"half a batch")
    trace, reports = reports_of(folder)
    assert reports[0][0] > 30_000
    assert_same_tables(truth, trace)


@pytest.mark.parametrize("grown", [False, True])
def test_a_log_changed_in_place_is_noticed(folder, truth, grown, monkeypatch):
    monkeypatch.setattr("eagerdbg.trace.indexer._CLOCK_TICK_NS", 0)
    path = file_of(folder, "execution")
    opened(folder)
    before = path.stat()
    with open(path, "r+b") as file:
        file.seek(before.st_size // 2)
        file.write(b"\xff\xfe\xfd")
        file.seek(0, os.SEEK_END)
        file.write(b"more" * grown)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    trace = opened(folder)
    assert (len(trace) < len(truth), trace.complete) == (True, False)


def test_a_shortened_log_is_noticed(folder, truth):
    opened(folder)
    rewrite(file_of(folder, "execution"), payloads_of(file_of(folder, "execution"))[:100])
    assert len(opened(folder)) == 100


def zero_the_steps(index):
    path = index / "ops.step.column"
    path.write_bytes(bytes(path.stat().st_size))


@pytest.mark.parametrize(
    "spoil",
    [
        zero_the_steps,
        lambda index: os.truncate(index / "ops.site.column", 10),
        lambda index: (index / "tensors.id.column").unlink(),
        lambda index: (index / "manifest.json").write_text('{"origin"'),
        lambda index: (index / "manifest.json").write_text("[" * 100_000),
    ],
)
def test_a_spoiled_index_is_rebuilt(folder, truth, spoil):
    opened(folder)
    spoil(folder / "index")
    assert_same_tables(truth, opened(folder))


def test_an_index_that_came_with_the_trace_is_not_believed(folder, truth, tmp_path):
    opened(folder)
    zero_the_steps(folder / "index")
    manifest = folder / "index" / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"columns": None}))
    assert_same_tables(truth, opened(shutil.copytree(folder, tmp_path / "received")))


@pytest.mark.parametrize("name", ["ops.step.column", "manifest.json", "manifest.draft", "lock"])
def test_links_in_the_index_are_not_followed(folder, truth, tmp_path, name):
    (tmp_path / "precious").write_text("mine")
    (folder / "index" / name).symlink_to(tmp_path / "precious")
    assert_same_tables(truth, opened(folder))
    assert (tmp_path / "precious").read_text() == "mine"


def test_an_index_folder_that_is_a_link_is_left_alone(folder, truth, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (folder / "index").rmdir()
    (folder / "index").symlink_to(tmp_path / "elsewhere")
    assert_same_tables(truth, opened(folder))
    assert not any((tmp_path / "elsewhere").iterdir())


def test_a_read_only_folder_is_indexed_once_in_the_cache(folder, truth, cache_home):
    (folder / "index").rmdir()
    folder.chmod(0o500)
    assert_same_tables(truth, opened(folder))
    assert reports_of(folder)[1] == []
    assert not (folder / "index").exists()
    assert [each.stat().st_mode & 0o777 for each in cache_home.iterdir()] == [0o700]


def test_with_nowhere_to_write_the_index_is_in_memory(folder, truth, cache_home):
    cache_home.parent.write_text("not a folder")
    folder.chmod(0o500)
    assert_same_tables(truth, opened(folder))


def test_several_readers_at_once(folder, truth):
    with ThreadPoolExecutor(4) as pool:
        for trace in pool.map(opened, [folder] * 4):
            assert_same_tables(truth, trace)


def test_waiting_for_another_reader_can_be_cancelled(folder, truth):
    with locked(folder / "index", pytest.fail), pytest.raises(Cancelled):
        opened(folder, progress=cancel_after(1))


def test_a_trace_opens_while_python_shuts_down(folder):
    program = f"""if True:
        import atexit, pathlib
        from eagerdbg.trace import batches, trace
        batches.CHUNK_BYTES = 4096
        atexit.register(lambda: print(len(trace.Trace(pathlib.Path({str(folder)!r})))))"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "600\n"


@pytest.mark.parametrize("ordered", [[], [5, 6, 7], [5, 7, 20]])
def test_rows_are_found_whether_or_not_numbers_are_skipped(ordered):
    keys = [-(2**63), -1, 4, 5, 6, 7, 8, 20, 2**63 - 1]
    expected = [ordered.index(key) if key in ordered else -1 for key in keys]
    assert find_rows(np.array(ordered, np.int64), np.array(keys)).tolist() == expected


def write_segments(folder):
    for number in range(4):
        write_chain(segment_folder(folder, number), range(4 * number, 4 * number + 4), end=number == 3)


def test_a_dropped_segment_is_a_gap_and_no_loss(tmp_path, small_chunks):
    write_segments(tmp_path)
    assert (len(opened(tmp_path)), opened(tmp_path).has_gaps) == (16, False)
    shutil.rmtree(segment_folder(tmp_path, 1))
    rows = b"".join(NOTE_PACKERS["steps"](step, 0, 0.5, 0, 0, 0, 1) for step in (3, 2))
    (tmp_path / STEP_HISTORY).write_bytes(frame(Notes(rows={"steps": rows}).SerializeToString()))
    trace = opened(tmp_path)
    assert trace.ops["index"].tolist() == [*range(4), *range(8, 16)]
    assert (trace.complete, trace.has_gaps) == (True, True)
    assert [(gap.index, gap.first_step, gap.end_step) for gap in trace.notes.gaps] == [(8, 2, 4)]
    assert trace.tables["steps"]["step"].tolist() == [2, 3]


def test_the_lost_end_of_a_middle_segment_is_a_loss(tmp_path):
    write_segments(tmp_path)
    path = file_of(segment_folder(tmp_path, 1), "execution")
    rewrite(path, payloads_of(path)[:2])
    assert opened(tmp_path).losses == ["2 executions are missing"]


def test_new_segments_extend_the_index(tmp_path, small_chunks):
    write_chain(tmp_path, range(4), end=False)
    opened(tmp_path)
    write_chain(segment_folder(tmp_path, 1), range(4, 8))
    trace, reports = reports_of(tmp_path)
    assert (len(trace), trace.complete, len(reports)) == (8, True, 2)
