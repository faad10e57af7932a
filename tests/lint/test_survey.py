"""Whole runs: counting, ranking, other frameworks, users' rules and the command."""

import importlib.util
import json

import pytest
from support import cli, cli_json, line_marked, record_script, record_source, write_script

import eagerdbg
from eagerdbg.analysis import bulk
from eagerdbg.analysis.lint import lint, lint_run, suggest_rewrite
from eagerdbg.engine import parse_rules

TRAINING = """
    import torch
    from torch import nn

    torch.manual_seed(0)

    def probabilities(logits):
        return logits.sigmoid()

    def nll(p):
        return -p.log().mean()  # across functions

    model = nn.Linear(4, 3)
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(6):
        y = model(torch.randn(8, 4))
        loss = nll(probabilities(y)) + nll(probabilities(y * 2))
        loss = loss + torch.log(1 + torch.exp(y * 0.1)).mean()  # tame
        loss = loss + torch.log(1 + torch.exp(y * 0.1 + 14 * step)).mean()  # near the edge
        if step == 4:
            loss = loss + (1 - y.cos()).mean()  # once
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""


def lines(report):
    return [finding.as_json()["line"] for finding in report.findings]


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    return record_source(folder, TRAINING).trace, lambda marker: line_marked(folder / "train.py", f"# {marker}")


def test_each_line_is_listed_once_with_all_its_runs(training):
    trace, line = training
    report = lint(trace)
    assert {at: (each.rule, each.count) for at, each in zip(lines(report), report.findings, strict=True)} == {
        line("across functions"): ("log-sigmoid", 12),
        line("tame"): ("softplus", 6),
        line("near the edge"): ("softplus", 6),
        line("once"): ("one-minus-cos", 1),
    }
    assert len(report.findings) == 4


@pytest.mark.parametrize("mode", ["concise-health", "full-health"])
def test_the_formula_nearest_to_failing_comes_first(tmp_path, training, mode):
    report = lint(record_source(tmp_path, TRAINING, mode=mode).trace)
    first = report.findings[0]
    assert lines(report)[0] == training[1]("near the edge")
    assert (first.execution.step, first.nonfinite) == (5, False)
    assert first.risk == pytest.approx(70 / 88.7, abs=0.03)
    assert report.findings[1].risk < 0.3


def test_a_formula_that_several_processes_run_is_listed_once_where_it_is_riskiest(tmp_path):
    source = "import torch\ntorch.log(1 + torch.full((3,), {}.0).exp())"
    traces = [record_script(write_script(tmp_path, source.format(size)), tmp_path / size).trace for size in ("1", "70")]
    (finding,) = lint_run(traces).findings
    assert (finding.count, finding.risk) == (2, pytest.approx(70 / 88.7, abs=0.03))


def test_every_rank_is_checked(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank, formula in enumerate(["x.exp()", "torch.log(1 + x.exp())"]):
        monkeypatch.setenv("RANK", str(rank))
        run = record_script(write_script(tmp_path, f"import torch\nx = torch.ones(3)\n{formula}"), tmp_path / "job")
    assert [finding["rank"] for finding in run.lint().findings] == [1]
    assert [finding["rank"] for finding in cli_json("lint", tmp_path / "job")["findings"]] == [1]


def test_a_trace_without_magnitudes_is_matched_but_not_ranked(tmp_path):
    report = lint(record_source(tmp_path, TRAINING, mode="no-tensor").trace)
    assert [finding.risk for finding in report.findings] == [None] * 4
    assert "--mode concise-health" in report.notes[-1]


@pytest.mark.parametrize("formula", ["torch.log(1 + x.exp())", "1 / (1 + x.exp())"])
def test_of_several_runs_in_one_step_the_finding_names_the_worst(tmp_path, formula):
    source = f"import torch\nfor size in (1, 2, 100, 3):\n    x = torch.full((2,), size * 1.0)\n    {formula}"
    run = record_source(tmp_path, source)
    (finding,) = lint(run.trace).findings
    assert run.query(op="exp")[2].index < finding.execution.index < run.query(op="exp")[3].index


def test_a_write_in_place_makes_a_new_value(tmp_path):
    source = "import torch\np = torch.randn(4).sigmoid()\np.add_(1e-6)\np.log()"
    assert lint(record_source(tmp_path, source).trace).verdict == "stable"


def test_a_factor_on_a_later_line_does_not_move_the_finding(tmp_path):
    source = "import torch\np = torch.rand(4)\nterms = p * p.log()\nterms * torch.rand(4)"
    assert lines(lint(record_source(tmp_path, source).trace)) == [3]


def test_a_derivative_is_checked_only_if_the_user_wrote_it(tmp_path):
    source = """
        import torch
        class Step(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return (x > 0).float()
            @staticmethod
            def backward(ctx, g):
                return g * (1 / (1 + torch.exp(-ctx.saved_tensors[0])))
        x = torch.randn(4, requires_grad=True)
        (Step.apply(x) + x / x.norm().clamp(min=1e-6) + torch.logaddexp(x, -x)).sum().backward()
    """
    (finding,) = lint(record_source(tmp_path, source).trace).findings
    assert (finding.rule, finding.execution.site.phase) == ("sigmoid", "backward")


def test_the_rule_around_a_failing_op_reaches_ops_that_come_after_it(tmp_path):
    source = "import torch\ne = torch.tensor([100.0, 1.0]).exp()\nprint(e / e.sum())"
    trace = record_source(tmp_path, source).trace
    found = suggest_rewrite(trace, trace.execution_at(int(trace.ops["flags"].nonzero()[0][0])))
    assert (found.rule, found.fix, found.execution.site.name) == ("softmax", "torch.softmax(x, dim=-1)", "div")


def test_a_users_rule_is_matched_and_shown_in_their_framework(training):
    report = lint(training[0], parse_rules("negated-mean: -mean(x) => mean(-x)"))
    assert [each.fix for each in report.findings if each.rule == "negated-mean"] == ["torch.mean(-x)"]


FORMULAS = """
    {m}.{log}(1 + {m}.exp(x))
    {m}.exp(x) / {sum}({m}.exp(x), axis=1, keepdims=True)
    {m}.sqrt({sum}(x * x, axis=0))
    {m}.exp(x - 1) / 2
"""


@pytest.mark.parametrize(
    ("prelude", "names", "fixes"),
    [
        (
            "import numpy as np; x = np.random.default_rng(0).normal(size=(3, 4))",
            {"m": "np", "log": "log", "sum": "np.sum"},
            ["np.logaddexp(0, x)", "scipy.special.softmax(x, axis=-1)", "np.linalg.norm(x, axis=0)"],
        ),
        (
            "import tensorflow as tf; x = tf.random.normal((3, 4))",
            {"m": "tf", "log": "math.log", "sum": "tf.reduce_sum"},
            ["tf.math.softplus(x)", "tf.nn.softmax(x, axis=-1)", "tf.norm(x, axis=0)"],
        ),
        (
            "from eagerdbg import engine; x = engine.tensor([[1.0, 2.0], [3.0, 4.0]])",
            {"m": "engine", "log": "log", "sum": "engine.sum"},
            ["engine.softplus(x)", "engine.softmax(x, axis=-1)", "engine.norm(x, axis=0)"],
        ),
    ],
    ids=["numpy", "tensorflow", "engine"],
)
def test_the_fix_is_in_the_programs_framework(tmp_path, prelude, names, fixes):
    if names["m"] == "tf" and not importlib.util.find_spec("tensorflow"):
        pytest.skip("TensorFlow is not installed")
    script = write_script(tmp_path, f"    {prelude}{FORMULAS.format(**names)}")
    assert cli("run", "-o", tmp_path / "trace", script).returncode == 0
    report = lint(eagerdbg.open(tmp_path / "trace").trace)
    assert dict(zip(lines(report), (each.fix for each in report.findings), strict=True)) == dict(enumerate(fixes, 2))


def test_without_a_backward_pass_a_pole_is_listed_unless_it_is_a_root_a_difference_or_one_number(tmp_path):
    source = """
        import torch
        x, y = torch.randn(2, 3, 4)
        x.abs().sqrt() + x / (x - y) + (x - y).norm() / y.norm()
        y / x.abs().sum(0)  # pole
    """
    report = lint(record_source(tmp_path, source).trace)
    assert lines(report) == [line_marked(tmp_path / "train.py", "# pole")]
    assert report.findings[0].evidence.startswith("y can reach 0 through the abs at train.py")


def test_the_command(training, tmp_path):
    folder = training[0].folder
    found = cli("lint", folder, "--json")
    assert found.returncode == 1
    assert {"index", "op_type", "file", "line", "step", "phase", "module", "rule", "fix"} <= set(
        json.loads(found.stdout)["findings"][0]
    )
    rules = tmp_path / "my règles.txt"
    rules.write_bytes("mine: -mean(x) => mean(-x)\r\n".encode("utf-8-sig"))
    assert "torch.mean(-x)" in cli("lint", folder, "--rules", rules).stdout
    rules.write_text("\nlogg(x) => x")
    refused = cli("lint", folder, "--rules", rules)
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)
    assert "txt:2" in refused.stderr


def test_exit_status_without_findings(tmp_path):
    assert cli("lint", record_source(tmp_path, "import torch\ntorch.ones(2).exp()").trace.folder).returncode == 0
    assert cli("lint", record_source(tmp_path, "pass", name="empty").trace.folder).returncode == 3


def test_the_findings_do_not_depend_on_where_the_blocks_of_rows_end(training, monkeypatch):
    whole = lint(training[0]).as_json()
    monkeypatch.setattr(bulk, "BLOCK_ROWS", 7)
    assert lint(training[0]).as_json() == whole


def test_a_constant_that_changes_late_is_matched_beside_one_that_changes_always(tmp_path, monkeypatch):
    monkeypatch.setattr(bulk, "BLOCK_ROWS", 16)
    source = """
        import eagerdbg, torch
        x = torch.rand(3)
        for step in range(40):
            eagerdbg.step(step)
            x.sin() * step
            (x + (1 if step == 37 else 2)).log()
    """
    assert [finding.rule for finding in lint(record_source(tmp_path, source).trace).findings] == ["log1p"]
