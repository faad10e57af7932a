"""The command, the other frameworks, and traces that cannot be trusted."""

import ast
import importlib.util
import json
import re

import pytest
from support import cli, python, record_source, write_script

import eagerdbg
from eagerdbg.analysis.lint import lint_run
from eagerdbg.analysis.replay import native, replay, replay_run
from eagerdbg.analysis.replay.script import _heading
from eagerdbg.trace.model import Execution, Frame, Site, Stack

SOURCE = "import torch\nx = torch.tensor([1.0, 100.0])\nprint(x.cosh().sum().item())"

PROGRAMS = {
    "numpy": """
        import numpy as np
        z = np.array([[1.0, 20.0], [2.0, 3.0]], np.float32)
        p = 1 / (1 + np.exp(-z))
        print(float(np.log(1 - p).mean()))
    """,
    "tensorflow": """
        import tensorflow as tf
        x = tf.Variable([[1.0, 2.0], [0.0, 0.0]])
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sqrt(tf.reduce_sum(x * x, axis=1)))
        x.assign_sub(0.1 * tape.gradient(loss, x))
        print(x.numpy())
    """,
    "engine": """
        from eagerdbg import engine
        x = engine.parameter([1.0, 100.0], "x", "float32")
        print(engine.log(1 + x.exp()).sum().item())
    """,
}


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    return record_source(tmp_path_factory.mktemp("cosh"), SOURCE).trace


@pytest.mark.parametrize(
    ("framework", "finite", "fix", "imports"),
    [
        ("numpy", True, "-np.logaddexp(0, x)", "numpy"),
        ("tensorflow", False, "tf.norm(x, axis=-1)", "tensorflow"),
        ("engine", True, "engine.softplus(x)", "numpy"),
    ],
)
def test_other_frameworks(tmp_path, framework, finite, fix, imports):
    if not importlib.util.find_spec(imports):
        pytest.skip(f"{imports} is not installed")
    cli("run", "-o", tmp_path / "trace", write_script(tmp_path, PROGRAMS[framework]))
    script = tmp_path / "bug réport" / "repro.py"
    result = json.loads(cli("replay", tmp_path / "trace", "--json", "--script", script).stdout)
    assert (result["reproduced"], result["finite_in_float64"]) == (True, finite)
    assert (result["rewrite"]["fix"], result["rewrite"]["finite"]) == (fix, True)
    assert re.findall(r"^import (\w+)", script.read_text(), re.MULTILINE) == [imports]
    assert re.search(r"\b(nan|inf)\b", python(script).stdout)


PIPELINE = """
    import pathlib, torch, torch.distributed as dist

    def stage(rank):
        store = pathlib.Path(__file__).with_name("store").as_uri()
        dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
        if rank == 1:
            dist.send(torch.log(1 + torch.tensor([1.0, 100.0]).exp()), 0)
        else:
            dist.recv(received := torch.empty(2), 1)
            print(received.sum().item())
        dist.barrier()

    if __name__ == "__main__":
        torch.multiprocessing.spawn(stage, nprocs=2)
"""


def test_a_fault_is_replayed_and_linted_on_the_rank_that_only_sent_it(tmp_path):
    cli("run", "-o", tmp_path / "trace", write_script(tmp_path, PIPELINE), check=True)
    traces = eagerdbg.open(tmp_path / "trace").traces
    result = replay_run(traces)
    assert (result.verdict, result.rank, result.execution.site.name) == ("precision", 1, "exp")
    assert [(finding.rule, finding.rank) for finding in lint_run(traces).findings] == [("softplus", 1)]


def test_a_script_replaces_an_earlier_one_but_never_the_users_file(tmp_path):
    trace = record_source(tmp_path, SOURCE.replace("cosh", "exp")).trace
    for _ in range(2):
        shown = cli("replay", trace.folder, "--script", tmp_path / "repro.py")
        assert (shown.returncode, "the precision ran out" in shown.stdout) == (0, True)
    before = (tmp_path / "train.py").read_text()
    refused = cli("replay", trace.folder, "--script", tmp_path / "train.py")
    assert (refused.returncode, refused.stderr.count("\n"), (tmp_path / "train.py").read_text()) == (2, 1, before)


def test_a_trace_without_values_names_the_option(tmp_path):
    result = replay(record_source(tmp_path, SOURCE, mode="shape").trace)
    assert (result.reproduced, result.finite_in_float64, "--mode" in result.advice) == (False, None, True)


def test_an_op_that_the_engine_lacks_is_run_by_its_framework(trace):
    assert [op.by_framework for op in replay(trace).ops] == [True]


def test_without_the_framework_the_op_is_named(trace, monkeypatch):
    monkeypatch.setattr(native.importlib.util, "find_spec", lambda name: None)
    result = replay(trace)
    assert not result.reproduced
    assert "aten.cosh.default" in result.summary and "torch is not installed" in result.summary


@pytest.mark.parametrize(
    ("op_type", "arguments"),
    [
        ("aten.from_file.default", {}),
        ("numpy.load", {}),
        ("numpy.ctypeslib.cosh", {}),
        ("ReadFile", {}),
        ("mine.cosh.default", {}),
        ("aten.cosh.default", {"file": "notes.txt"}),
        ("aten.cosh.default", {"a=print(1), b": 1}),
    ],
)
def test_a_trace_cannot_choose_what_runs(tmp_path, monkeypatch, op_type, arguments):
    trace = record_source(tmp_path, SOURCE).trace
    site = next(each for each in trace.catalog.site_messages.values() if "cosh" in each.op_type)
    site.op_type, recorded = op_type, trace.arguments
    trace.catalog._sites.clear()
    monkeypatch.setattr(trace, "arguments", lambda execution: recorded(execution) | arguments)
    monkeypatch.setattr(native, "run", lambda *_: pytest.fail("it was run"))
    result = replay(trace)
    assert (result.reproduced, result.script, "cannot be replayed" in result.summary) == (False, None, True)


def test_text_from_a_trace_stays_in_the_scripts_comment():
    text = "coding: utf-7\nprint(1)\rprint(2)\x00\u2028"
    stack = Stack((Frame(text, 1, text, text, 0),))
    heading = _heading(Execution(0, 0, Site("", "", stack, stack), 0, (), (), None, 0, 0))
    assert ast.parse(heading.encode()).body == []
    assert "coding" not in "".join(heading.splitlines()[:2])
