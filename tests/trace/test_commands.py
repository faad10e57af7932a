"""`info`, `query` and `show`, for people and as JSON."""

import csv
import io
import os
import random
import re
import shutil

import pytest
from crafting import copy_of, file_of, opened, write_chain
from support import line_marked, python, record_source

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
        (["--op", "MatMul"], lambda row: row["op_type"] == "aten.mm.default"),
        (["--op", "add"], lambda row: row["op_type"] in ("aten.add.Tensor", "aten.add_.Tensor")),
        (["--op", "add_"], lambda row: row["op_type"] == "aten.add_.Tensor"),
        (["--op", "aten.add.Tensor"], lambda row: row["op_type"] == "aten.add.Tensor"),
        (["--op", "*mm"], lambda row: row["op_type"] in ("aten.mm.default", "aten.addmm.default")),
        (["--step", "1"], lambda row: row["step"] == 1),
        (["--step", "1:", "--phase", "Backward"], lambda row: row["step"] >= 1 and row["phase"] == "backward"),
        (["--module", "2"], lambda row: row["module"] == "2"),
        (["--file", "./train.py:10"], lambda row: row["line"] == 10),
        (["--file", "tr*.py", "--nonfinite"], lambda row: row["nonfinite"]),
        (["--device", "CPU"], lambda row: row["output_tensor_ids"]),
        (["--where", "op = 'log' AND step > 0 -- late"], lambda row: "log" in row["op_type"] and row["step"] > 0),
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
        (["show", -1], "no execution -1: the trace has 0 to"),
        (["show", "x"], "invalid int"),
        (["query", "--step", "a"], "not a step"),
        (["query", "--phase", "up"], "unknown phase"),
        (["query", "--limit", "-1"], "invalid count"),
        (["query", "--upstream", "x"], "not a tensor's id"),
        (["query", "--depth", "1"], "needs a tensor"),
        (["query", "--where", "nope > 1"], "nope"),
        (["query", "--json", "--csv"], "choose one"),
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
    folder = copy_of(training, tmp_path / "Été [1] it's * here")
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


def test_help_loads_no_large_library():
    program = """if True:
        import contextlib, sys
        from eagerdbg.cli.main import main
        for name in ("info", "query", "show", "sql", "export"):
            with contextlib.suppress(SystemExit):
                main([name, "--help"])
        print(sorted({"numpy", "rich", "google.protobuf", "duckdb", "textual"} & set(sys.modules)))"""
    output = python("-c", program).stdout
    assert (output.count("usage:"), output.splitlines()[-1]) == (5, "[]")
