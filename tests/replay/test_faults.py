"""Faults replayed from default traces. Each script is run, and has to print the NaN or the infinity."""

import contextlib
import io
import re

import pytest
from rich.console import Console
from support import record_source

from eagerdbg.analysis.replay import replay
from eagerdbg.render.replay import render_replay

PRELUDE = "import math, torch, torch.nn.functional as F\ntorch.manual_seed(0)\nT = torch.tensor\n"

# The operand, the formula, whether it is finite in float64, and the rule of the rewrite that has to cure it.
FAULTS = [
    ("T([0.0, -200.0])", "x.softmax(0).log()", True, "log-softmax"),
    ("T([1.0, 20.0])", "torch.log(1 - x.sigmoid())", True, "log1m-sigmoid"),
    ("T([1.0, 100.0])", "torch.log(1 + x.exp())", True, "softplus"),
    ("T([[1.0, 2.0], [100.0, 100.0]])", "x.exp() / x.exp().sum(1, keepdim=True)", True, "softmax"),
    ("T([1.0, -200.0])", "1 / (1 + torch.exp(-x))", True, "sigmoid"),
    ("T([1.0, 10.0])", "torch.log(1 - x.tanh() ** 2)", True, "log1m-tanh2"),
    ("T([1.0, 11.0])", "x.tanh().atanh()", True, "atanh-tanh"),
    ("T([1e-30, 1e-30])", "x.prod().log()", True, "log-prod"),
    ("T([3e20, 4e20])", "(x[0] ** 2 + x[1] ** 2).sqrt()", True, "hypot"),
    ("T([10000.0, 10001.0])", "((x * x).mean() - x.mean() ** 2).log()", True, "variance"),
    ("T([[0.0, -200.0]])", "x.softmax(1).gather(1, T([[1]])).log()", True, "log-softmax"),
    ("T([[1.0, 2.0], [3.0, 100.0]])", "torch.log((e := x.exp()).diag() / e.sum(1))", True, "log-softmax"),
    ("T([1.0, 300.0]).half()", "x * (x + 1)", True, "guard-product"),
    ("T([1.0, 0.0])", "torch.where(x > 0, x.cos() / x, 0)", False, "masked-div"),
    ("T([1.0, 1e5])", "x.half().float()", True, None),
    ("T([1.0, 300.0]).half()", "x**2", True, "guard-square"),
    ("T([1.0, 7.0]).bfloat16()", "torch.log(1 - x.sigmoid())", True, "log1m-sigmoid"),
    ("T([1.0, 12.0])", "torch.erfc(x).log()", True, "guard-log"),
    ("T([1.0, 100.0])", "x.cosh()", True, None),
    ("T([1.0, 20.0])", "torch.logit(x.sigmoid())", True, None),
    ("T([1.0, 1000.0])", "x.exp()", False, "guard-exp"),
    ("T([1.0, -1.0])", "x.log()", False, "guard-log"),
    ("T([1.0, -1.0])", "x.relu().log()", False, "guard-log"),
    ("T([[1.0, 2.0], [0.0, 0.0]])", "x / x.norm(dim=1, keepdim=True)", False, "normalize"),
    ("T([[1.0, 2.0], [0.0, 0.0]])", "x.square().sum(1).sqrt()", False, "norm"),
    ("T([1.0, 1.0])", "(x - x.mean()) / x.std()", False, "standardize"),
    ("T([1.0, -1.0])", "torch.where(x > 0, x.sqrt(), 0)", False, "masked-sqrt"),
    ("T([0.5, 0.0])", "x * x.log()", False, "xlogx"),
    ("T([0.5, 1.0])", "x.acos()", False, "acos"),
    ("T([0.5, 1.0])", "x.atanh()", False, "guard-atanh"),
    ("T([0.5, 0.0])", "x**0.3", False, "guard-base"),
    ("T([0.1, 0.1, 0.1]) * 7", "x / x.std()", False, "guard-divisor"),
    ("torch.eye(2)", "torch.linalg.eigh(x)[1] * T([[1.0, 5.0], [2.0, 3.0]])", False, None),
    ("torch.eye(2).repeat(3, 1, 1)", "torch.linalg.svd(x)[0] * T([[1.0, 5.0], [2.0, 3.0]])", False, None),
    ("T([[1.0, 1e-9], [1e-9, 1.0]])", "torch.linalg.eigh(x)[1] * T([[1.0, 6.0], [2.0, 3.0]])", True, None),
    ("T([2.0])", "x.std()", False, "guard-spread"),
    ("T([[1.0, 2.0], [3.0, 4.0]])", "(x + T([[0.0, -math.inf], [-math.inf, -math.inf]])).softmax(1)", False, None),
    ("T([[1.0, 2.0]])", "F.cross_entropy(x, T([-100]))", False, None),
    ("T([1.0, 2.0])", "x[x > 5].mean()", False, None),
]


def replayed(folder, operand, formula, **options):
    # The optimizer's step makes the operand the program's data, and lets a bad gradient do harm.
    source = f"""{PRELUDE}x = torch.nn.Parameter({operand})
optimizer = torch.optim.SGD([x], lr=0)
x.sum().backward()
optimizer.step()
({formula}).sum().backward()
optimizer.step()
"""
    return replay(record_source(folder, source, **options).trace)


def prints_nonfinite(script):
    assert "eagerdbg" not in script
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(script, {})
    return re.search(r"\b(nan|inf)\b", printed.getvalue())


@pytest.mark.parametrize(("operand", "formula", "finite", "rule"), FAULTS, ids=[each[1] for each in FAULTS])
def test_a_fault_replays(tmp_path, operand, formula, finite, rule):
    result = replayed(tmp_path, operand, formula)
    assert (result.reproduced, result.finite_in_float64) == (True, finite)
    assert result.verdict == ("precision" if finite else "formula")
    assert prints_nonfinite(result.script)
    if rule:
        assert (result.rewrite.rule, all(result.rewrite.before), all(result.rewrite.after)) == (rule, False, True)


def test_the_op_that_lost_the_precision_is_named_with_its_values(tmp_path):
    first = replayed(tmp_path, "T([0.0, -200.0])", "x.softmax(0).log()").first_beyond_tolerance
    assert (first.execution.site.name, first.lost) == ("softmax", 1)


def table_rows(result, width):
    console = Console(file=io.StringIO(), width=width)
    console.print(render_replay(result))
    lines = console.file.getvalue().splitlines()
    first, last = (next(at for at, line in enumerate(lines) if words in line) for words in ("recorded", "replayed op"))
    return [re.sub(r"#\d+ ", "", line).split() for line in lines[first + 1 : last]]


def test_the_table_follows_one_element_and_folds_nothing_at_80_columns(tmp_path):
    name = "modeling_with_a_name_that_is_long"
    source = f"{PRELUDE}x = T([[0.5, 5.5]]) @ torch.eye(2)\nprint((x * 2).tanh().atanh())"
    result = replay(record_source(tmp_path, source, name=name, mode="full-tensor").trace)
    rows = [["mul", "11", "11"], ["tanh", "1", "1-5.6e-10"], ["atanh", "inf", "11"]]
    assert [row[:3] for row in table_rows(result, 80)[-4:]] == [[f"{name}.py:5"], *rows]
    assert [row[:4] for row in table_rows(result, 120)[-3:]] == [[op, f"{name}.py:5", *rest] for op, *rest in rows]


def test_the_table_leaves_out_what_only_makes_the_incoming_gradient(tmp_path):
    result = replayed(tmp_path, "T([0.0, 4.0])", "(3 - (x * 2).sqrt()).relu()", mode="full-tensor")
    assert [row[0] for row in table_rows(result, 120)[-4:]] == ["mul", "sqrt", "mul", "div"]


def test_an_exact_rewrite_shows_that_even_float64_was_too_narrow(tmp_path):
    result = replayed(tmp_path, "T([0.0, -2000.0])", "x.softmax(0).log()")
    assert (result.finite_in_float64, result.verdict, all(result.rewrite.after)) == (False, "precision", True)


def test_a_rewrite_that_does_not_help_is_reported_as_such(tmp_path):
    result = replayed(tmp_path, "T([0.0, 0.0])", "(x[0] ** 2 + x[1] ** 2).sqrt()")
    assert (result.rewrite.rule, result.rewrite.after) == ("hypot", (True, False))


@pytest.mark.parametrize("formula", ["p.log()", "torch.log(1 - p)", "(p * 2).mean(0, keepdim=True).log()"])
def test_values_that_do_not_reach_back_give_no_verdict_and_full_tensor_does(tmp_path, formula):
    source = f"{PRELUDE}p = (T([[0.0, -2.0]]).exp().log() * 10 * (10 if '-' not in '{formula}' else 1)).softmax(1)\n"
    source += f"print({formula}.sum().item())"
    result = replay(record_source(tmp_path, source).trace)
    assert (result.reproduced, result.finite_in_float64, result.verdict) == (True, None, "unknown")
    assert "--mode full-tensor" in result.advice
    assert replay(record_source(tmp_path, source, name="full", mode="full-tensor").trace).finite_in_float64 is True


def test_a_sample_paired_with_itself_is_no_matter_of_precision(tmp_path):
    formula = "(x[T([0, 1])].tanh().mul(2) - x[T([0, 2])].tanh().mul(2)).pow(2).sum(1).sqrt()"
    assert replayed(tmp_path, "torch.randn(3, 4)", formula).finite_in_float64 is False


def test_twin_branches_that_reach_back_unequally_are_no_matter_of_precision(tmp_path):
    source = f"""{PRELUDE}w, x = torch.nn.Parameter(torch.randn(6, 6)), torch.randn(4, 6)
a = (x @ w).tanh()
b = (x @ w).tanh()
(a - b).pow(2).sum(1).sqrt().sum().backward()
torch.optim.SGD([w], lr=0.1).step()
"""
    trace = record_source(tmp_path, source, mode="full-tensor").trace
    first_tanh = next(row for row in range(len(trace)) if trace.execution_at(row).site.name == "tanh")
    assert replay(trace, since=first_tanh + 1).finite_in_float64 is False


def test_an_update_that_overwrites_half_precision_weights(tmp_path):
    source = f"{PRELUDE}w = torch.nn.Parameter(torch.ones(3).half())\n(w * 1e-3).sum().backward()\n"
    result = replay(record_source(tmp_path, source + "torch.optim.Adam([w]).step()").trace)
    assert (result.reproduced, result.finite_in_float64) == (True, True)
    assert prints_nonfinite(result.script)


def test_the_script_is_shrunk_to_the_offending_row(tmp_path):
    result = replayed(tmp_path, "torch.randn(6, 50, 3).index_fill(1, T([7]), 0)", "x / x.norm(dim=2, keepdim=True)")
    assert result.position == (0, 7, 0)
    assert "[[[0.0, 0.0, 0.0]]]" in result.script
    assert len(result.script) < 500


def test_the_script_goes_back_to_the_op_that_lost_the_precision(tmp_path):
    result = replayed(tmp_path, "torch.randn(16, 6) * 200", "x.softmax(1).gather(1, torch.zeros(16, 1).long()).log()")
    assert "softmax" in result.script.partition("import torch")[2] and prints_nonfinite(result.script)


def test_a_nan_that_a_framework_function_picks_is_replayed(tmp_path):
    result = replayed(tmp_path, "T([[0.0, 1.0], [1.0, 0.0]])", "x.logdet()", mode="full-tensor")
    assert result.verdict == "formula" and prints_nonfinite(result.script)


def test_data_that_cannot_be_shrunk_is_packed(tmp_path):
    result = replayed(tmp_path, "(torch.rand(3000) + 30).half()", "x.sum()")
    assert "base64" in result.script
    assert prints_nonfinite(result.script)


def test_a_tensor_too_large_to_keep_whole_is_replayed_in_part(tmp_path):
    result = replayed(tmp_path, "torch.zeros(1200, 1000).index_put((T(1190), T(5)), T(100.0))", "x.exp()")
    assert (result.finite_in_float64, result.position) == (True, (1190, 5))
    assert len(result.script) < 500
    assert prints_nonfinite(result.script)


def test_a_part_reaches_back_to_the_op_that_lost_the_precision(tmp_path):
    result = replayed(tmp_path, "T([0.0, -200.0])", "(x + torch.zeros(600_000, 2)).softmax(1).log()")
    assert (result.finite_in_float64, result.rewrite.after) == (True, (True, True))


@pytest.mark.parametrize("source", ["print(T([1.0, math.nan]).sum().item())", "print(torch.ones(2).exp())"])
def test_bad_data_and_healthy_runs_have_nothing_to_replay(tmp_path, source):
    result = replay(record_source(tmp_path, PRELUDE + source).trace)
    assert (result.verdict, result.reproduced) == ("nothing", False)
    assert result.finite_in_float64 is None and result.script is None
