import io
import json
import math
import re

import duckdb
import numpy as np
import pytest
from crafting import opened, write_chain
from google.protobuf import proto
from support import ROOT, record_source

from eagerdbg.protos.debug_event_pb2 import Execution
from eagerdbg.trace.inspection import tensor_json
from eagerdbg.trace.sql import Rows
from eagerdbg.trace.views import TABLES

MANUAL = (ROOT / "docs" / "sql.md").read_text()
SITE = ["index", "op_type", "file", "line", "step", "phase", "module"]
IDS = ["op_type", "graph_id", "input_tensor_ids", "output_tensor_ids", "output_tensor_device_ids", "nonfinite"]


@pytest.fixture
def sql(command, training):
    return lambda statement: command("sql", training, statement, "--json").rows


def only(keys, rows):
    return [{key: row[key] for key in keys} for row in rows]


def test_executions_and_inputs_are_those_of_query(sql, command, training):
    rows = command("query", training, "--json").rows
    keys = [*SITE, "forward_index", "nonfinite"]
    assert only(keys, sql("SELECT * FROM executions ORDER BY index")) == only(keys, rows)
    inputs = sql("SELECT index, list(tensor ORDER BY position) AS ids FROM inputs GROUP BY index ORDER BY index")
    assert inputs == [
        {"index": row["index"], "ids": row["input_tensor_ids"]} for row in rows if row["input_tensor_ids"]
    ]


def test_tensors_are_those_of_show(sql, training):
    trace, keys = opened(training), ["id", "name", "dtype", "shape", "device", "nan", "pos_inf", "neg_inf", "norm"]
    shown = [tensor_json(trace, trace.tensor(number)) for number in trace.tensors["id"].tolist()]
    assert only(keys, sql("SELECT * FROM tensors ORDER BY id")) == only(keys, shown)


def test_a_nan_loss_is_not_null(sql):
    assert sql("SELECT loss, loss_scale FROM steps WHERE isnan(loss)") == [{"loss": "NaN", "loss_scale": None}]


def test_the_manual_lists_every_column(sql):
    for table in TABLES:
        section = MANUAL.split(f"### `{table}`")[1].split("\n#")[0] + "`rank` `process`"
        assert [
            row["column_name"] for row in sql(f"DESCRIBE {table}") if f"`{row['column_name']}`" not in section
        ] == []


def test_the_recipes_find_what_they_promise(tmp_path):
    source = """
        import torch
        from torch import nn

        model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 1))
        nn.init.constant_(model[0].bias, -100)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(2):
            optimizer.zero_grad()
            (3 * model(torch.ones(1, 2))).sum().backward()
            optimizer.step()
        torch.full((2,), 6e4).half()
    """
    traces = record_source(tmp_path, source, mode="full-health").traces
    recipes = re.findall(r"### ([^\n]+)\n[^#]*?```sql\n(.*?)```", MANUAL, re.S)
    found = {title: list(Rows(traces, statement)) for title, statement in recipes}
    norms = {(row["step"], row["layer"]): row["gradient_norm"] for row in found["Gradient norm per layer per step"]}
    assert norms == {(0, "0"): 0, (0, "2"): 3, (1, "0"): 0, (1, "2"): 3}
    assert [(row["line"], row["at_most"]) for row in found["Activations nearing the float16 limit"]] == [(12, 6e4)]
    assert [row["name"] for row in found["Dead layers"]] == ["0.bias", "0.weight", "2.weight"]
    assert found["Units that never fire"] == [{"module": "1", "share_of_zeros": 1.0}]
    assert sum(row["ops"] for row in found["Op counts per line"]) == len(traces[0])


def test_results_in_python(training):
    rows = Rows([opened(training)], "SELECT step, count(*) AS n FROM executions WHERE op = 'log' GROUP BY 1 ORDER BY 1")
    assert rows.to_numpy()["step"].tolist() == [0, 1, 2]
    assert rows.to_arrow().to_pylist() == list(rows) == list(rows) == [{"step": step, "n": 1} for step in range(3)]


def test_any_value_has_a_spelling_in_json(sql):
    statement = "SELECT 1.5 AS a, 2 AS a, DATE '2020-01-02' AS b, {'x': ['-inf'::DOUBLE]} AS c"
    assert sql(statement) == [{"a": 1.5, "a_1": 2, "b": "2020-01-02", "c": {"x": ["-Infinity"]}}]


def test_a_table_tells_times_apart(command, training):
    assert "1798891547.250  0.333333" in command("sql", training, "SELECT 1798891547.25 AS time, 1 / 3 AS third").out


@pytest.mark.parametrize("statement", ["SHOW TABLES", " show  all tables;"])
def test_only_the_documented_tables_are_listed(sql, statement):
    assert [row["name"] for row in sql(statement)] == sorted(TABLES)


def test_tables_and_csv(command, training):
    statement = "SELECT range AS n, -0.5 AS x, NULL AS y FROM range(3)"
    assert command("sql", training, statement, "--csv", "--limit", 1).out == "n,x,y\n0,-0.5,\n"
    table = "n     x  y\n0  -0.5  NULL\nthe first 1 row; there are more\n"
    assert command("sql", training, statement, "--limit", 1).out == table


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("SELEC 1", "syntax error"),
        ("", "is empty"),
        ("SELECT 'co\udcfbt'", "not UTF-8"),
        ("SELECT * FROM ops", "the tables are executions, tensors"),
        ("SELECT op_type::INTEGER FROM executions", "Conversion"),
        ("SELECT * FROM read_text('{}/secret')", "disabled"),
        ("COPY executions TO '{}/out.csv'", "disabled"),
        ("SET autoinstall_known_extensions = true", "locked"),
    ],
)
def test_sql_errors(command, training, tmp_path, statement, message):
    (tmp_path / "secret").write_text("x")
    assert message in command("sql", training, statement.format(tmp_path)).error


def test_duckdb_is_told_to_download_nothing(sql):
    names = ["autoinstall_known_extensions", "autoload_known_extensions", "enable_external_access"]
    assert [sql(f"SELECT current_setting('{name}') AS on_")[0]["on_"] for name in names] == [False] * 3


def test_parquet_holds_a_whole_run_by_rank(command, tmp_path):
    write_chain(tmp_path / "run", range(1))
    for name, rank, length in [("rank-0", 0, 2), ("rank-0-2", 0, 3), ("rank-1", 1, 4)]:
        write_chain(tmp_path / "run" / name, range(length), rank=rank)
    output = tmp_path / "it's [é] 100%"
    assert command("export", tmp_path / "run", "-o", output, "--json").json["executions"] == 10
    output = output.rename(tmp_path / "plain")
    assert {each.name for each in output.iterdir()} == set(TABLES)
    source = f"read_parquet('{output}/executions/*/*.parquet', hive_partitioning = true)"
    counts = (
        duckdb.connect().execute(f"SELECT process, rank, count(*) FROM {source} GROUP BY ALL ORDER BY 1").fetchall()
    )
    assert counts == [("main", -1, 1), ("rank-0", 0, 2), ("rank-0-2", 0, 3), ("rank-1", 1, 4)]


def test_kept_tensors_as_arrays(command, tmp_path):
    run = record_source(tmp_path, "import torch; torch.tensor([1.0, 0.0]).log()", mode="full-tensor")
    command("export", run.path, "--format", "NPY", "-o", tmp_path / "arrays")
    listed = json.loads((tmp_path / "arrays" / "tensors.jsonl").read_text().splitlines()[-1])
    assert np.load(tmp_path / "arrays" / listed["file"]).tolist() == [0, -math.inf]
    assert listed["producer"] == len(run) - 1


def test_a_stream_is_delimited_messages_and_opens_again(command, training, tmp_path):
    stream, rows = tmp_path / "ops.pb", command("query", training, "--json").rows
    assert command("export", training, "-o", stream).out == f"{len(rows)} executions -> {stream}\n"
    if hasattr(proto, "parse_length_prefixed"):
        file = io.BytesIO(stream.read_bytes())
        messages = list(iter(lambda: proto.parse_length_prefixed(Execution, file), None))
        assert [(each.op_type, each.columns) for each in messages] == [(row["op_type"], b"") for row in rows]
    assert only(IDS, command("query", stream, "--json").rows) == only(IDS, rows)
    assert command("info", stream, "--json").json["complete"]
    first_bad = next(row["index"] for row in rows if row["nonfinite"])
    assert command("explain", stream, "--json").json["cause"]["index"] == first_bad
    assert command("show", stream, first_bad, "--json").json["results"][0]["nan"] == 2


def test_a_cut_stream_yields_its_whole_messages(command, tmp_path):
    stream = tmp_path / "ops.pb"
    command("export", write_chain(tmp_path / "t", range(1, 4)), "-o", stream)
    data = stream.read_bytes()
    each = len(data) // 3
    for cut in range(each, len(data)):
        stream.write_bytes(data[:cut])
        trace = opened(stream)
        assert (len(trace), trace.complete) == (cut // each, cut % each == 0)


def test_export_replaces_nothing_and_leaves_nothing_half_done(command, tmp_path):
    folder = write_chain(tmp_path / "t", range(2))
    (tmp_path / "mine.pb").write_text("mine")
    assert "is in use" in command("export", folder, "-o", tmp_path / "mine.pb").error
    assert "is in use" in command("export", folder, "-o", folder).error
    assert "keeps no tensor values" in command("export", folder, "-o", tmp_path / "out", "--format", "npy").error
    assert "cannot export" in command("export", folder, "-o", tmp_path / "mine.pb" / "out").error
    assert sorted(each.name for each in tmp_path.iterdir()) == ["mine.pb", "t"]
