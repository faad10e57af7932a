"""Both directions, against the real TensorFlow and TensorBoard."""

import json
import math
import random
import shutil
from pathlib import Path

import pytest
from crafting import assert_same_tables, file_of, opened, payloads_of, rewrite
from fuzzing import mutate, read_everything
from support import line_marked, python, record_source

from eagerdbg.modes import Mode
from eagerdbg.protos.debug_event_pb2 import DebugEvent

SCRIPT = Path(__file__).with_name("tensorflow_side.py")
MODES = [mode.name for mode in Mode]
CHECKING = [mode.name for mode in Mode if mode.checks_health]


def tensorflow(*words):
    done = python(SCRIPT, *words, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    home = tmp_path_factory.mktemp("dumps")
    tensorflow("dump", home)
    return home


def test_tensorflow_and_tensorboard_open_our_traces_in_every_mode(tmp_path):
    source = "import torch\nx = torch.arange(3)\n(x - 1.0).log().sum()\n"
    runs = [record_source(tmp_path, source, mode.name, mode=mode.value) for mode in Mode]
    for mode, run, found in zip(Mode, runs, json.loads(tensorflow("read", *(run.path for run in runs))), strict=True):
        assert found["op_types"] == found["served"] == [row["op_type"] for row in run.query()]
        assert found["alerts"] == ([2, 3] if mode.checks_health else [])
        assert 3 in found["last_lines"]


@pytest.mark.parametrize("name", [*(f"eager-{mode}" for mode in MODES), "quirks", "gradient-eager", "ring"])
def test_an_eager_dump_has_the_ops_and_ids_that_tensorflow_reads(command, dumps, name):
    rows = command("query", dumps / name, "--json").rows
    theirs = json.loads((dumps / f"{name}.json").read_text())
    assert [[row["op_type"], row["input_tensor_ids"], row["output_tensor_ids"]] for row in rows] == theirs
    assert [row["index"] for row in rows] == list(range(len(theirs)))
    assert {row["file"] for row in rows} == {str(SCRIPT)}


@pytest.mark.parametrize(
    "name",
    [
        *(f"{program}-{mode}" for program in ("eager", "nested") for mode in CHECKING),
        *["quirks", "loop", "bad_data", "gradient-eager", "gradient-graph"],
    ],
)
def test_explain_names_the_users_line(command, dumps, name):
    cause = command("explain", dumps / name, "--json").json["cause"]
    assert (cause["file"], cause["line"]) == (str(SCRIPT), line_marked(SCRIPT, f"# cause: {name.split('-')[0]}"))


@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        ("masked-eager", "healthy"),
        ("masked-graph", "healthy"),
        ("eager-SHAPE", "unknown"),
        ("nested-NO_TENSOR", "unknown"),
        ("filtered", "unknown"),
        ("ring", "unknown"),
    ],
)
def test_other_verdicts(command, dumps, name, verdict):
    assert command("explain", dumps / name, "--json").json["verdict"] == verdict


@pytest.mark.parametrize("name", ["masked-eager", "masked-graph"])
def test_steps_and_phases_are_inferred(command, dumps, name):
    assert command("info", dumps / name, "--json").json["steps"] == 3
    rows = command("query", dumps / name, "--phase", "optimizer", "--json").rows
    assert [(row["step"], row["op_type"]) for row in rows] == [(step, "AssignSubVariableOp") for step in range(3)]


@pytest.mark.parametrize("mode", MODES)
def test_every_command_opens_a_dump_with_graphs(command, dumps, mode, tmp_path):
    dump = dumps / f"nested-{mode}"
    before = sorted(dump.iterdir())
    rows = command("query", dump, "--graph", "inner", "--op", "log", "--json").rows
    assert [row["line"] for row in rows] == [line_marked(SCRIPT, "# cause: nested")] * 2
    assert command("sql", dump, "SELECT count(*) AS n FROM executions WHERE op = 'log'", "--json").json == {"n": 2}
    for words in (["info"], ["query"], ["show", rows[0]["index"]], ["export", "-o", tmp_path / "out"]):
        assert command(words[0], dump, *words[1:]).status == 0
    assert sorted(dump.iterdir()) == before


@pytest.mark.parametrize(
    ("mode", "root", "rank_seven"),
    [
        ("SHAPE", ("float32[2, 2]", None), "float32(size 6)"),
        ("CURT_HEALTH", ("float", "NaN or inf"), "float"),
        ("CONCISE_HEALTH", ("float(size 4)", "1 NaN"), "float(size 6)"),
        ("FULL_HEALTH", ("float32(size 4)", "1 NaN"), "float32(size 6)"),
        ("FULL_TENSOR", ("float32[2, 2]", "1 NaN"), "float32[1, 2, 1, 1, 1, 1, 3]"),
    ],
)
def test_a_summary_says_only_what_the_mode_knows(command, dumps, mode, root, rank_seven):
    def result(op):
        (row,) = command("query", dumps / f"eager-{mode}", "--op", op, "--device", "cpu:0", "--json").rows
        return command("show", dumps / f"eager-{mode}", row["index"], "--json").json["results"][0]

    assert (result("sqrt")["type"], result("sqrt")["health"]) == root
    assert result("reshape")["type"] == rank_seven


def test_show_shortens_a_local_device(command, dumps):
    dump = dumps / "eager-SHAPE"
    assert "float32[2, 2] CPU:0" in command("show", dump, 0).out
    assert command("show", dump, 0, "--json").json["results"][0]["device"].startswith("/job:localhost/")


def test_values_of_every_dtype(dumps):
    trace = opened(dumps / "quirks")
    values = {}
    for execution in map(trace.execution_at, range(len(trace))):
        if execution.site.op_type in ("Cast", "Log"):
            kept = trace.value(execution.outputs[0]).array
            values[execution.site.op_type, trace.tensor(execution.outputs[0]).spec.dtype, kept.ndim] = kept.tolist()
        if execution.site.op_type == "TensorListPopBack":
            assert [trace.tensor(each).spec.dtype for each in execution.outputs] == ["unknown", "unknown"]
    assert values.pop(("Log", "bfloat16", 1)) == [pytest.approx(math.log(1.5), 0.01), -math.inf]
    assert values.pop(("Cast", "float8_e4m3fn", 1)) == values.pop(("Cast", "float8_e5m2", 1)) == [-1.5, 0]
    assert (values.pop(("Cast", "bool", 0)), values.pop(("Cast", "bool", 1))) == (True, [True, False])
    assert len(values) == 14
    for (_, dtype, rank), value in values.items():
        assert value == (3 if not rank else [1, 0] if "int" in dtype else [1.5, 0])


def test_the_dump_of_a_process_that_died(command, dumps, tmp_path):
    dump = shutil.copytree(dumps / "masked-eager", tmp_path / "dead [1]")
    whole, executions = len(opened(dump)), file_of(dump, "execution")
    for stream in ("stack_frames", "graphs"):
        file_of(dump, stream).write_bytes(b"")
    executions.write_bytes(executions.read_bytes()[:-5])
    trace = opened(dump)
    assert len(trace) == whole - 1
    assert "unreadable bytes; stack frames are missing" in trace.losses[0]
    assert command("explain", dump, "--json").json["verdict"] == "unknown"
    executions.write_bytes(b"")
    assert command("info", dump, "--json").json["complete"] is False


@pytest.mark.parametrize("name", ["eager-FULL_HEALTH", "quirks", "loop", "filtered", "masked-graph"])
def test_a_whole_dump_is_complete(dumps, name):
    assert opened(dumps / name).losses == []


def test_a_cut_between_two_records_is_noticed(command, dumps, tmp_path):
    executions = file_of(shutil.copytree(dumps / "eager-FULL_HEALTH", tmp_path / "cut"), "execution")
    rewrite(executions, payloads_of(executions)[:3])
    assert opened(tmp_path / "cut").losses[0].startswith("executions are missing")
    assert command("explain", tmp_path / "cut", "--json").json["verdict"] == "unknown"


@pytest.mark.parametrize("name", ["gradient-eager", "gradient-graph"])
def test_a_dump_too_large_to_hold_gives_the_same_trace(dumps, tmp_path, name, monkeypatch):
    held = opened(dumps / name)
    monkeypatch.setattr("eagerdbg.trace.foreign.translation._REREAD_FROM_BYTES", 0)
    assert_same_tables(held, opened(shutil.copytree(dumps / name, tmp_path / "copy")))


def test_two_runs_in_one_folder_are_refused(command, dumps, tmp_path):
    for number, name in enumerate(["loop", "quirks"]):
        for path in (dumps / name).iterdir():
            shutil.copy(path, tmp_path / f"tfdbg_events.{number}{path.suffix}")
    assert "several runs" in command("info", tmp_path).error


def test_paths_named_in_a_dump_are_not_read(dumps, tmp_path):
    (tmp_path / "private.py").write_text("secret\n" * 500)
    path = file_of(shutil.copytree(dumps / "bad_data", tmp_path / "dump"), "source_files")
    events = [DebugEvent.FromString(payload) for payload in payloads_of(path)]
    for event in events:
        if event.source_file.file_path == str(SCRIPT):
            event.source_file.file_path = str(tmp_path / "private.py")
    rewrite(path, [event.SerializeToString() for event in events])
    trace = opened(tmp_path / "dump")
    assert "secret" not in trace.execution(0).site.stack.user_frame.code
    assert trace.catalog.source(str(tmp_path / "private.py"))[:1] == SCRIPT.read_text().splitlines()[:1]


def test_a_large_dump_is_translated_once_and_again_when_it_changes(dumps, tmp_path, cache_home, monkeypatch):
    monkeypatch.setattr("eagerdbg.trace.foreign.translation.PERSIST_FROM_BYTES", 0)
    dump = shutil.copytree(dumps / "masked-eager", tmp_path / "dump")
    first = opened(dump).segments[0].files.path("execution")
    assert first.is_relative_to(cache_home)
    written = first.stat().st_mtime_ns
    assert opened(dump).segments[0].files.path("execution").stat().st_mtime_ns == written
    rewrite(file_of(dump, "execution"), payloads_of(file_of(dump, "execution"))[:5])
    assert (len(opened(dump)), first.exists()) == (5, False)


@pytest.mark.parametrize("name", ["quirks", "loop", "nested-FULL_TENSOR", "eager-SHAPE"])
def test_fuzzed_dumps(dumps, tmp_path, name):
    chance = random.Random(name)
    for round_ in range(10):
        dump = shutil.copytree(dumps / name, tmp_path / str(round_))
        for stream in ("execution", "graphs", "graph_execution_traces", "stack_frames"):
            mutate(file_of(dump, stream), chance)
        assert read_everything(dump, chance) > 0
