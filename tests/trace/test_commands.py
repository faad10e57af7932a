"""`info`, `query` and `show`, for people and as JSON."""

import csv
import io
import os
import random
import re
import shutil

import pytest
from crafting import SPEC, STACK, file_of, opened, write_chain
from support import cli, line_marked, python, record_source, write_script

from eagerdbg.log.entries import Frame, Stack, Tensor
from eagerdbg.log.layout import HAS_LOSS, Arrival, Owner
from eagerdbg.trace.query import Filters, select
from eagerdbg.trace.rows import execution_json

SITE = {"index", "op_type", "file", "line", "step", "phase", "module"}


@pytest.fixture
def query(command, training):
    return lambda *words: command("query", training, "--json", *words).rows


@pytest.fixture
def ranks(tmp_path):
    write_chain(tmp_path / "run" / "rank-0", range(4), rank=0)
    write_chain(tmp_path / "run" / "rank-1", range(6), rank=1, end=False, op_type="aten.exp.default")
    return tmp_path / "run"


def test_info(command, training, query):
    facts = command("info", training, "--json").json
    assert (facts["steps"], facts["complete"], facts["op_types"]["aten.log.default"]) == (3, True, 3)
    assert facts["executions"] == sum(facts["op_types"].values()) == len(query())
    text = command("info", training).out
    assert "full-health; complete" in text
    assert re.search(rf"executions +{facts['executions']}, of which 2 gave", text)


def test_rows_in_bulk_are_the_rows_one_by_one(query, training):
    trace, rows = opened(training), query()
    assert rows == [execution_json(trace, trace.execution_at(row)) for row in range(len(trace))]
    assert set(rows[0]) >= SITE | {"graph_id", "input_tensor_ids", "output_tensor_ids", "output_tensor_device_ids"}


@pytest.mark.parametrize(
    ("words", "wanted"),
    [
        *[
            (["--op", name], lambda row: row["op_type"] == "aten.log.default")
            for name in ("log", "Log", " LOG", "aten.log", "aten::log", "aten.log.default", "torch.ops.aten.log")
        ],
        (["--op", "ReLU"], lambda row: row["op_type"] == "aten.relu.default"),
        (["--op", "ThresholdBackward"], lambda row: row["op_type"] == "aten.threshold_backward.default"),
        (["--op", "BatchMatMulV2"], lambda row: row["op_type"] == "aten.mm.default"),
        (["--op", "MatMul"], lambda row: row["op_type"] == "aten.mm.default"),
        (["--op", "add"], lambda row: row["op_type"] in ("aten.add.Tensor", "aten.add_.Tensor")),
        (["--op", "add_"], lambda row: row["op_type"] == "aten.add_.Tensor"),
        (["--op", "aten.add.Tensor"], lambda row: row["op_type"] == "aten.add.Tensor"),
        (["--op", "*mm"], lambda row: row["op_type"] in ("aten.mm.default", "aten.addmm.default")),
        (["--step", "1"], lambda row: row["step"] == 1),
        (["--step", "1:", "--phase", "Backward"], lambda row: row["step"] >= 1 and row["phase"] == "backward"),
        (["--module", " 2"], lambda row: row["module"] == "2"),
        (["--file", "./train.py:10"], lambda row: row["line"] == 10),
        (["--file", "tr*.py", "--nonfinite"], lambda row: row["nonfinite"]),
        (["--device", "CPU"], lambda row: row["output_tensor_ids"]),
        (["--where", "op = 'log' AND step > 0 -- late"], lambda row: "log" in row["op_type"] and row["step"] > 0),
        (
            ["--where", "\ufeffWhere STEP = 1\r\n  AND Phase = 'forward' ;\r\n"],
            lambda row: (row["step"], row["phase"]) == (1, "forward"),
        ),
        (["--where", "index IN (SELECT producer FROM tensors WHERE nan > 0)"], lambda row: row["nonfinite"]),
    ],
)
def test_filters(query, words, wanted):
    assert query(*words) == list(filter(wanted, query())) != []


@pytest.mark.parametrize("words", [["--file", "rain.py"], ["--device", "cuda"], ["--graph", "g"], ["--limit", "0"]])
def test_filters_that_match_nothing(query, words):
    assert query(*words) == []


@pytest.mark.parametrize(
    ("typed", "meant"), [("lgo", "log"), ("rellu", "relu"), ("aten.log.defualt", "aten.log.default")]
)
def test_a_near_miss_suggests_the_op(command, training, typed, meant):
    outcome = command("query", training, "--op", typed, "--json")
    assert outcome.rows == []
    assert f"did you mean {meant}" in outcome.err


def test_the_flow_agrees_with_a_plain_search(training, query, monkeypatch):
    monkeypatch.setattr("eagerdbg.trace.flow._CHUNK_OPS", 7)
    trace, rows, chance = opened(training), query(), random.Random(3)
    assert not len(trace.tables["links"]["id"])
    for _ in range(40):
        tensor, depth = chance.choice(trace.tensors["id"].tolist()), chance.choice([0, 1, 3, None])
        for way, near, far in [("upstream", "output", "input"), ("downstream", "input", "output")]:
            tensors, found = {tensor}, []
            for _ in range(30 if depth is None else depth):
                found = [row for row in rows if tensors & set(row[f"{near}_tensor_ids"])]
                tensors = tensors.union(*(row[f"{far}_tensor_ids"] for row in found))
            assert select(trace, Filters(depth=depth, **{way: f"t{tensor}"})).tolist() == [
                row["index"] for row in found
            ]


def test_the_flow_goes_through_a_write_to_a_view(command, tmp_path):
    source = """
        import torch
        base, other = torch.zeros(4), torch.ones(4)
        base[:2] = torch.full((2,), 2.0).exp()
        other.sin()
        base.sum()
    """
    folder = record_source(tmp_path, source).path

    def rows(*words):
        return {row["op_type"].split(".")[1]: row for row in command("query", folder, "--json", *words).rows}

    assert set(rows("--downstream", rows()["exp"]["output_tensor_ids"][0])) == {"copy_", "sum"}
    assert set(rows("--upstream", rows()["sum"]["output_tensor_ids"][0])) == {"zeros", "full", "exp", "copy_", "sum"}


def test_the_table_says_how_much_it_shows(command, training, query):
    lines = command("query", training, "--op", "log", "--limit", "2").out.splitlines()
    assert re.fullmatch(r" *\d+ +1 +forward +aten.log.default +t\d+ float32\[2, 1\] +finite +train.py:10", lines[2])
    assert lines[3] == "2 of 3 executions"
    assert command("query", training).out.endswith(f"50 of {len(query())} executions\n")


def test_csv_has_the_rows_of_json(command, training, query):
    rows = csv.DictReader(io.StringIO(command("query", training, "--csv").out))
    assert [(int(row["index"]), row["code"], list(map(int, row["input_tensor_ids"].split()))) for row in rows] == [
        (row["index"], row["code"], row["input_tensor_ids"]) for row in query()
    ]


def test_show(command, training, query):
    index = query("--nonfinite")[0]["index"]
    facts = command("show", training, index, "--json").json
    assert facts["line"] == line_marked(training.parent / "train.py")
    assert (facts["results"][0]["nan"], facts["results"][0]["shape"]) == (2, [2, 1])
    assert facts["operands"][0]["producer"]["op_type"] == "aten.add.Tensor"
    assert [each["op_type"] for each in facts["results"][0]["consumers"]] == ["aten.mean.default"]
    text = command("show", training, index).out
    assert text.startswith(f"#{index} aten.log.default: step 2, forward\n")
    assert "2 NaN" in text
    assert re.search(r"> +10 +loss = ", text)


def test_show_places_a_librarys_ops_at_its_own_lines(command, tmp_path):
    library = Stack(2, STACK, (Frame(2, "lib/model.py", 30, "forward", Owner.LIBRARY),), "")
    framework = Stack(3, library, tuple(Frame(n, "torch/nn.py", n, "f", Owner.FRAMEWORK) for n in (3, 4, 5)), "")

    def see_the_first_operand(writer):
        writer.add_seen(Tensor(0, 1, SPEC, 0, 1.0, None), 0, 0, framework, Arrival.ENTERED)

    folder = write_chain(tmp_path, range(2), stack=framework, extra=see_the_first_operand)
    first, second = (command("show", folder, index).out for index in (0, 1))
    assert "first seen at model.py:30" in first
    assert "used by #1 aten.neg.default (model.py:30)" in first
    assert "from #0 aten.neg.default (model.py:30)" in second
    assert re.search(r"chain.py:7 in main\s+lib/model.py:30 in forward\s+\(2 library frames\)\s+torch/nn.py:5", first)


def test_what_follows_the_last_training_graph_is_not_a_step(command, tmp_path):
    def note_two_losses(writer):
        for step in range(2):
            writer.add_row("steps", step, 0, 0.5, 0, 0, 0, HAS_LOSS)

    folders = [write_chain(tmp_path / str(ops), range(ops), extra=note_two_losses) for ops in (4, 6)]
    assert [command("info", folder, "--json").json["steps"] for folder in folders] == [2, 2]
    assert command("info", write_chain(tmp_path / "untrained", range(6)), "--json").json["steps"] == 3


def test_info_gives_each_optimizer_a_line(command, tmp_path):
    settings = {"Adam eps": "1e-08", "Adam amsgrad": "False", "default dtype": "float32", "torch": "2.13"}
    folder = write_chain(tmp_path, range(2), extra=lambda writer: writer.notes.settings.update(settings))
    assert re.search(
        "default dtype float32, torch 2.13\n +Adam: amsgrad False, eps 1e-08\n", command("info", folder).out
    )


def test_a_run_of_several_ranks_is_read_as_a_whole(command, ranks):
    facts = command("info", ranks, "--json").json
    assert (facts["executions"], facts["steps"], facts["complete"]) == (10, 3, False)
    assert facts["op_types"] == {"aten.exp.default": 6, "aten.neg.default": 4}
    assert [(each["rank"], each["complete"]) for each in facts["processes"]] == [(0, True), (1, False)]
    assert re.search(r"rank 1 +6 executions.*incomplete", command("info", ranks).out)
    outcome = command("query", ranks, "--json", "--limit", 5)
    assert [(row["rank"], row["index"]) for row in outcome.rows] == [(0, 0), (0, 1), (0, 2), (0, 3), (1, 0)]
    assert "rank-1: the run has no end marker" in outcome.err
    assert [command("show", ranks, index, "--json").json["rank"] for index in (3, 5)] == [0, 1]
    statement = "SELECT rank, count(*) AS n FROM executions GROUP BY rank ORDER BY rank"
    assert command("sql", ranks, statement, "--json").rows == [{"rank": 0, "n": 4}, {"rank": 1, "n": 6}]


def test_one_rank(command, ranks):
    write_chain(ranks, range(2), extra=lambda writer: writer.notes.settings.update(rank="2"))
    assert [command("info", ranks, "--rank", rank, "--json").json["executions"] for rank in range(3)] == [4, 6, 2]
    assert command("show", ranks, 0, "--rank", 1, "--json").json["op_type"] == "aten.exp.default"
    assert "no rank 5: it has [0, 1, 2]" in command("info", ranks, "--rank", 5).error


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["show", 10**30], "no execution"),
        (["show", 9999], "no execution 9999: the trace has 0 to"),
        (["show", "x"], "eagerdbg: INDEX takes a whole number from 0 up, not 'x' (see `eagerdbg show --help`)"),
        (["query", "--step", "a"], "not a step"),
        (["query", "--phase", "up"], "unknown phase"),
        (["query", "--limit", "-1"], "--limit takes a whole number from 0 up, not '-1'"),
        (["memory", "--top", "0"], "--top takes a whole number from 1 up, not '0'"),
        (["replay", "--since", "1.5"], "--since takes a whole number from 0 up, not '1.5'"),
        (["diff", "--rtol", "0,1"], "--rtol takes a number from 0 up, such as 1e-5, not '0,1'"),
        (["tui", "--atol", "nan"], "--atol takes a number from 0 up"),
        (["export", "-o", "x", "--format", "xls"], "unknown format 'xls': choose from parquet, npy, stream"),
        (["explian"], "unknown command 'explian': choose from run, demo, explain"),
        (["query", "--where", " ;"], "the condition is empty"),
        (["query", "--where", "true) UNION SELECT (99999"], "SQL: "),
        (["query", "--upstream", "x"], "not a tensor's id"),
        (["query", "--depth", "1"], "needs a tensor"),
        (["query", "--where", "nope > 1"], "nope"),
        (["query", "--json", "--csv"], "--csv not allowed with argument --json"),
        (["info", "--rank", "0"], "no rank 0"),
    ],
)
def test_errors_of_use(command, training, words, message):
    assert message in command(words[0], training, *words[1:]).error


def test_what_is_not_a_trace(command, tmp_path):
    assert "no such folder" in command("info", tmp_path / "none").error
    assert "no .metadata file" in command("info", tmp_path).error
    for content in (b"", b"print('hello')\n", b"\xff" * 99):
        (tmp_path / "file").write_bytes(content)
        assert "is not a trace" in command("info", tmp_path / "file").error
    for path in write_chain(tmp_path / "t", range(2)).iterdir():
        path.write_bytes(b"damaged")
    assert "is damaged" in command("info", tmp_path / "t").error


def test_a_newer_format_is_refused_by_name(command, tmp_path):
    assert "format version 99" in command("info", write_chain(tmp_path, range(2), format_version=99)).error


def test_a_trace_as_people_receive_it(command, training, query, tmp_path):
    folder = shutil.copytree(training, tmp_path / "Été [1] it's * here")
    for path in list(folder.glob("tfdbg*")):
        (folder / f"._{path.name}").write_bytes(b"\0\5\26\7")
    (folder / "photo.metadata").write_text("unrelated")
    for path in (folder, f"{folder}/", next(folder.glob("tfdbg*.execution"))):
        assert command("query", path, "--json").rows == query()


def test_files_outside_the_trace_are_not_reached(command, tmp_path):
    folder, outside = write_chain(tmp_path / "t", range(2)), write_chain(tmp_path / "outside", range(2))
    (folder / "rank-1").symlink_to(outside)
    assert "leads out of the trace" in command("info", folder).error
    (folder / "rank-1").unlink()
    path = file_of(folder, "source_files")
    path.symlink_to(shutil.move(path, tmp_path / "moved"))
    assert "leads out of the trace" in command("info", folder).error
    path.unlink()
    os.mkfifo(path)
    assert "not a plain file" in command("info", folder).error


@pytest.mark.parametrize("name", ["=1+1", "@SUM(A1)", " +x", "-2+3", "\t=x", "\r=x", "[red]\x1b[2J'); DROP--"])
def test_text_from_a_trace_stays_text(command, tmp_path, name):
    folder, statement = write_chain(tmp_path, range(2), op_type=name), "SELECT op_type FROM executions LIMIT 1"
    assert command("sql", folder, statement, "--json").json == {"op_type": name}
    for words in (["query", folder], ["sql", folder, statement]):
        cell = next(csv.DictReader(io.StringIO(command(*words, "--csv").out)))["op_type"]
        assert cell[0] in "'\\["
    for words in (["query", folder], ["info", folder], ["show", folder, 0], ["sql", folder, statement]):
        text = command(*words).out
        assert name.strip().split("\x1b")[0] in text
        assert not set(text) & set("\x1b\r")


def test_a_breakpoint_does_not_say_that_the_run_may_have_been_killed(tmp_path):
    source = "import numpy as np\nfor step in range(3):\n    print(float(np.log(-np.ones(2)).sum()))\n"
    done = cli("run", "--break-on", "fault", write_script(tmp_path, source), cwd=tmp_path, input="")
    at_the_breakpoint, found, _ = done.stderr.partition("with no terminal for a debugger")
    assert found
    assert "NaN from step 0" in at_the_breakpoint
    assert "end marker" not in at_the_breakpoint


def test_run_explains_an_error_about_values_that_the_program_read_out(tmp_path):
    source = """
        import torch
        torch.tensor([1.0, float("nan")]).mul(2).numpy()
        raise ValueError("Input contains NaN")
    """
    done = cli("run", write_script(tmp_path, source), cwd=tmp_path)
    assert (done.returncode, "NaN from step 0" in done.stderr) == (1, True)


def test_help_loads_no_large_library():
    program = """if True:
        import contextlib, sys
        from eagerdbg.cli.main import COMMANDS, main
        for name in COMMANDS:
            with contextlib.suppress(SystemExit):
                main([name, "--help"])
        print(sorted({"numpy", "rich", "google.protobuf", "duckdb", "textual"} & set(sys.modules)))"""
    output = python("-c", program).stdout
    assert (output.count("usage:"), output.splitlines()[-1]) == (13, "[]")
