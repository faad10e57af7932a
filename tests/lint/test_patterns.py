"""Each unstable pattern as people write it in PyTorch, and the stable forms beside them."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import record_source

import eagerdbg
from eagerdbg.analysis.lint import lint
from eagerdbg.analysis.lint.fused import CHAINS
from eagerdbg.analysis.lint.matches import unstable_rules
from eagerdbg.analysis.lint.poles import POLES
from eagerdbg.recorder.options import Options
from eagerdbg.recorder.recording import Recording

UNSTABLE = {
    "log1p": ["torch.log(1 + p)", "(p + 1.0).log()", "torch.log(torch.ones_like(q) + q)", "q.clone().add_(1).log_()"],
    "expm1": ["torch.exp(x) - 1", "-1 + y.exp()", "y.exp() - torch.tensor(1.0)", "1 - torch.exp(-p)"],
    "softplus": ["torch.log(1 + torch.exp(x))", "torch.log1p(y.exp())", "(torch.exp(-x * y) + 1).log()"],
    "logaddexp": [
        "torch.log(x.exp() + y.exp())",
        "((e := x.exp()) / (e + y.exp())).log()",
        "((x.exp() + y.exp()) / 2).log()",
    ],
    "logsumexp": [
        "x.exp().sum().log()",
        "torch.log(torch.exp(y / 0.1).sum(dim=1, keepdim=True))",
        "x.exp().mean(0).log()",
        "x.exp().sum(1).unsqueeze(1).log()",
        "(p * x.exp()).sum(1).log()",
        "(p * (x.exp() / q)).sum(1).log()",
        "torch.log(y[:, 0].exp() / x.exp()[p > 0].view(3, -1).sum(1))",
        "torch.log((e := y[:, 0].exp()) / (e + x.exp().sum(1)))",
    ],
    "softmax": [
        "torch.exp(x) / torch.exp(x).sum(-1, keepdim=True)",
        "(e := y.exp()) / e.sum(1).unsqueeze(1)",
        "(e := y.exp()) / e.sum(1)[:, None].expand_as(e)",
        "x.exp() / y.exp().sum()",
        "x[0].exp() / x[0].exp().sum()",
        "(e := x.exp() * p) / e.sum(1, keepdim=True)",
    ],
    "log-softmax": [
        "x.softmax(-1).log()",
        "torch.log(nn.Softmax(dim=0)(y))",
        "torch.log(y.exp() / y.exp().sum())",
        "x.softmax(1)[torch.arange(3), labels].log()",
        "y.softmax(1).gather(1, labels[:, None]).squeeze(1).log2()",
        "h.softmax(1).float().log()",
        "torch.log(h.softmax(0) + 1e-8)",
        "torch.log((e := (x @ y.T).exp()).diag() / e.sum(1))",
        "torch.log(x.softmax(1) / y.softmax(1))",
        "torch.log(p / y.softmax(1))",
    ],
    "log-sigmoid": [
        "x.sigmoid().log()",
        "torch.log(1 / (1 + torch.exp(-y)))",
        "x.sigmoid().view(-1).log10()",
        "torch.where(p > 0.5, s := y.sigmoid(), 1 - s).log()",
    ],
    "log1m-sigmoid": [
        "torch.log(1 - torch.sigmoid(x))",
        "(-y.sigmoid() + 1).log()",
        "torch.log1p(-x.sigmoid())",
        "(1 - y.sigmoid()[p > 0.5]).log()",
    ],
    "sigmoid": ["1 / (1 + torch.exp(-x))", "(1 + (-1 * y).exp()).reciprocal()", "1.0 / (1.0 + torch.exp(-3 * y))"],
    "sigmoid-ratio": ["torch.exp(x) / (1 + torch.exp(x))"],
    "tanh": ["(x.exp() - (-x).exp()) / (x.exp() + (-x).exp())", "((2 * y).exp() - 1) / ((2 * y).exp() + 1)"],
    "log1m-tanh2": [
        "torch.log(1 - torch.tanh(x) ** 2)",
        "(1 - (t := y.tanh()) * t).log()",
        "(1 - y.tanh()[:, :2] ** 2).log()",
    ],
    "log1m-exp": ["torch.log(1 - torch.exp(-p))", "torch.log1p(-(-q).exp())"],
    "log-expm1": ["torch.log(torch.exp(p) - 1)", "q.expm1().log()"],
    "exp-ratio": ["x.exp() / y.exp()"],
    "log-prod": ["p.prod().log()", "torch.log(torch.prod(q, dim=1))", "p.cumprod(1).log()"],
    "variance": ["(x * x).mean() - x.mean() ** 2", "y.square().mean(0) - y.mean(0) * y.mean(0)"],
    "hypot": ["torch.sqrt(x * x + y * y)", "(x[:, 0] ** 2 + x[:, 1].pow(2)) ** 0.5"],
    "one-minus-cos": ["1 - torch.cos(x)"],
    "masked-sqrt": [
        "torch.where(x > 0, torch.sqrt(x), 0)",
        "torch.where(y > 0, y.sqrt(), torch.zeros_like(y))",
        "torch.where(x > 0.0, x**0.5, torch.tensor(0.0))",
        "y.sqrt().masked_fill(y <= 0, 0.0)",
    ],
    "half-rms": [
        "h / torch.sqrt((h * h).mean(-1, keepdim=True))",
        "h * (h.pow(2).mean(-1, keepdim=True) + 1e-3).rsqrt()",
    ],
    "norm": ["torch.sqrt(torch.sum(x * x))", "(x - y).pow(2).sum(-1).sqrt()"],
    "xlogx": ["p * torch.log(p)", "-q * q.log()", "-(p.log2() * p).sum()"],
    "normalize": [
        "x / x.norm()",
        "y / torch.linalg.norm(y, dim=1, keepdim=True)",
        "x / x.norm(p=2, dim=1).view(-1, 1)",
        "y / y.square().sum(1, keepdim=True).sqrt()",
        "(x * y).sum(1) / (x.norm(dim=1) * y.norm(dim=1))",
        "p * x / x.square().sum(1, keepdim=True).sqrt()",
    ],
    "standardize": [
        "(x - x.mean()) / x.std()",
        "(y - y.mean(0)) / torch.sqrt(y.var(0, unbiased=False))",
        "(x - x.mean(1, keepdim=True)) / x.std(1, keepdim=True)",
        "(d := y - y.mean()) / d.std()",
        "(x - x.min()) / (x.max() - x.min())",
    ],
    "acos": ["torch.acos(p)", "x.clamp(-1, 1).arccos()"],
    "atanh-tanh": ["x.tanh().atanh()", "torch.distributions.TanhTransform().inv(y.tanh())"],
    "masked-softmax": [
        "torch.softmax(x + mask, dim=-1)",
        "F.softmax(mask[0] + y * 0.5, -1)",
        "x.masked_fill(mask < 0, -math.inf).softmax(1)",
        "torch.where(mask == 0, y, -math.inf).softmax(1)",
    ],
    "logit-sigmoid": ["torch.log((s := x.sigmoid()) / (1 - s))", "y.sigmoid().logit()"],
    "masked-log": ["torch.where(x > 0, x.log(), 0)", "y.log().masked_fill(y <= 0, 0.0)"],
    "masked-div": ["torch.where(p > 0, x / p, 0)", "torch.where(q == 0, 0, x / q)"],
    "edge-sqrt": ["x.clamp(min=0).sqrt()", "y.relu().sqrt()", "torch.sqrt(1 - p**2)"],
    "sigmoid-bce": ["F.binary_cross_entropy(x.sigmoid(), p)", "nn.BCELoss()(y.sigmoid().view(-1), q.view(-1))"],
    "log-det": ["torch.det(x @ x.T).log()", "torch.linalg.det(y[:, :3]).abs().log()"],
    "log-cosh": ["(x - y).cosh().log()"],
    "logcumsumexp": ["x.exp().cumsum(1).log()"],
    "log-bessel": ["p.i0().log()"],
    "log-pole": [
        "x.softmax(1).mean(0).log()",
        "(x.softmax(1) * F.one_hot(labels)).sum(1).log()",
        "torch.log(p * x.sigmoid() + (1 - p) * (1 - x.sigmoid()))",
        "torch.log(1 - x.sigmoid().clamp(1e-8, 1 - 1e-8))",
        "torch.log(1 + 1e-8 - y.sigmoid())",
        "torch.log((x + 0.5).sigmoid() - (x - 0.5).sigmoid())",
        "torch.log(0.5 * (1 + x.erf()))",
        "torch.log1p(-x.sigmoid() * y.sigmoid())",
        "torch.cdist(x, y).log()",
        "F.max_pool1d(x.sigmoid(), 2).log()",
        "torch.log(1 - (1 - x.sigmoid()).prod(1))",
        "x.softmax(1).scatter_add(1, labels[:, None], y.sigmoid()[:, :1]).log()",
    ],
    "root-pole": ["F.mse_loss(x, y).sqrt()", "x.sign() * x.abs() ** 0.5", "x.abs() ** 0.3", "x.var(0).sqrt() + 1e-5"],
    "zero-divisor": [
        "p / (x @ y.T)[:, :1]",
        "1 / (x - y).norm(dim=1)",
        "x / x.abs().max()",
        "torch.pdist(x) ** -6",
        "1 / (1 - x.square().sum(1))",
        "h / (h.norm(dim=1, keepdim=True) + 1e-8)",
    ],
    "arc-pole": ["x.clamp(-1 + 1e-8, 1 - 1e-8).acos()", "(x.tanh() * y.sigmoid()).atanh()"],
}

STABLE = """
torch.log1p(p) + torch.expm1(x) + F.softplus(x) + torch.logaddexp(x, y) + F.logsigmoid(x) + x.sigmoid() + x.tanh()
x.logsumexp(1, keepdim=True) + x.softmax(1) + x.log_softmax(1) + torch.hypot(x, y) + torch.xlogy(p, p)
(e := (x - x.max(1, keepdim=True).values).exp()) / e.sum(1, keepdim=True)
(m := y.amax(1, keepdim=True).detach()) + (y - m).exp().sum(1, keepdim=True).log()
(m := x.max()) + torch.log(torch.exp(x - m).sum())
(m := torch.maximum(x, y)) + torch.log((x - m).exp() + (y - m).exp())
x.clamp(min=0) - x * p + torch.log1p(torch.exp(-x.abs()))
y.relu() + torch.log(1 + torch.exp(-torch.abs(y)))
torch.log(x.softmax(1) + 1e-8) + torch.log(x.sigmoid().clamp(min=1e-7))
2 * (math.log(2) - x - F.softplus(-2 * x))
torch.log(-torch.expm1(-p)) + p + torch.exp(x - y) + p.log().sum()
((x - x.mean()) ** 2).mean() + x.var() + 2 * torch.sin(x / 2) ** 2
torch.where(x > 0, torch.sqrt(torch.where(x > 0, x, 1)), 0)
torch.where(y > 0, y.clamp(min=1e-12).sqrt(), 0)
(h.float() / h.float().pow(2).mean(-1, keepdim=True).sqrt()).half()
x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
((x * x).sum(1) + 1e-12).sqrt() + x.norm(dim=1)
torch.sqrt(x * x + y * y + 1e-12)
p * torch.log(torch.where(p == 0, 1, p)) + q * torch.log(q + 1e-9)
(c := p.clamp(min=1e-12)) * c.log()
F.normalize(x) + x / x.norm().clamp(min=1e-12) + y / (y.norm() + 1e-8)
(x - x.mean()) / (x.std() + 1e-8) + (y - y.mean()) / torch.sqrt(y.var() + 1e-5) + F.layer_norm(x, (4,))
torch.acos(x.clamp(-1 + 1e-6, 1 - 1e-6))
torch.softmax(x + y, -1) + torch.softmax(x + mask.clamp(min=-1e9), -1)
torch.log(one + p)
x * torch.log(torch.expm1(torch.tensor(0.3)))
F.cross_entropy(x, torch.tensor([0, 1, 2])) + F.binary_cross_entropy_with_logits(x, p) + F.kl_div(x, p, reduction="sum")
F.cosine_similarity(x, y).sum() + F.gelu(x).sum() + F.elu(x).sum()
torch.log(x.softmax(1)[torch.arange(3), labels] + 1e-9) + x.log_softmax(1)[:, 0] + torch.log(h.softmax(1) + 1e-4)[:, 0]
(x @ y.T).masked_fill(torch.ones(3, 3).tril() == 0, -math.inf).softmax(1)
x.masked_fill(x < x.topk(2).values[:, -1:], -math.inf).softmax(1)
x + y.detach().masked_fill(mask < 0, -math.inf).softmax(1)
x + y.detach().relu().sqrt() + torch.where(p.detach() > 0, p.detach().log(), 0)
torch.sqrt(1 - x.clamp(-0.99, 0.99) ** 2) + (x - x.min()) / (x.max() - x.min() + 1e-8)
(x @ y.T + torch.full((3, 3), -math.inf).triu(1)).softmax(1)
x * (1 - torch.cos(torch.arange(4.0) * 0.3)) + (1 - torch.exp(-p)) ** 2
x / (1 + y.abs()) + x / (F.softplus(y) + 0.1) + x / y.exp() + x / (1 + y * y).sqrt() + x / y.sigmoid()
(0.98 * x.sigmoid() + 0.01).log() + (1.01 - y.tanh() ** 2).log() + y.exp().log()
x / (1 - (0.4 * y.tanh()).square().sum(1, keepdim=True))
x / p.detach().square().sum() + x * (y.detach() - x.detach()).square().mean().sqrt()
torch.log(1 + torch.exp(5 * x.tanh())) + torch.acos(0.99 * y.tanh()) + torch.sqrt(1 - (0.9 * y.sin()) ** 2)
(s := x.softmax(1)) / s.sum(1, keepdim=True) + x.softmax(1).sum(1, keepdim=True).log()
torch.distributions.Normal(x, y.abs()).log_prob(p) + F.binary_cross_entropy(p, q.detach())
"""

PRELUDE = """\
import math, torch, torch.nn.functional as F
from torch import nn
torch.manual_seed(0)
x, y = (torch.randn(3, 4, requires_grad=True) for _ in "xy")
p, q = (torch.rand(3, 4).mul(0.8).add(0.1).requires_grad_() for _ in "pq")
h, mask = torch.randn(3, 4).half().requires_grad_(), torch.full((3, 4), -math.inf).triu(2)
labels = torch.tensor([0, 3, 1])
one = nn.Parameter(torch.ones(()))
one.backward()
torch.optim.SGD([one], lr=0).step()
"""
FIRST_LINE = PRELUDE.count("\n") + 1
CASES = [(rule, formula) for rule, formulas in UNSTABLE.items() for formula in formulas]


def findings_by_formula(folder, formulas):
    program = PRELUDE + "".join(f"({formula}).sum().backward()\n" for formula in formulas)
    found = {formula: [] for formula in formulas}
    for finding in lint(record_source(folder, program).trace).findings:
        found[formulas[finding.as_json()["line"] - FIRST_LINE]].append(finding)
    return found


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return findings_by_formula(tmp_path_factory.mktemp("unstable"), [formula for _, formula in CASES])


def test_every_built_in_rule_has_a_case():
    in_torch = {chain.rule for chain in CHAINS if chain.torch}
    assert set(UNSTABLE) == {rule.name for rule in unstable_rules()} | {*POLES.values(), *in_torch}


@pytest.mark.parametrize(("rule", "formula"), CASES)
def test_a_pattern_is_found_once_on_its_line(found, rule, formula):
    assert [(finding.rule, finding.count) for finding in found[formula]] == [(rule, 1)]


def test_a_default_device_does_not_hide_whose_formula_it_is(tmp_path):
    with torch.device("cpu"):
        found = findings_by_formula(tmp_path, ["torch.log(1 + p)"])
    assert [finding.rule for finding in found["torch.log(1 + p)"]] == ["log1p"]


def test_a_causal_mask_is_told_from_padding_where_nothing_is_counted(tmp_path):
    scores = torch.randn(2, 3, 3, requires_grad=True)
    with Recording(tmp_path, Options(defer_on_cpu=True)):
        scores.masked_fill(torch.ones(3, 3).tril() == 0, -torch.inf).softmax(2).sum().backward()
        scores.masked_fill(torch.eye(2, 3)[:, None] == 1, -torch.inf).softmax(2).sum().backward()
    (finding,) = eagerdbg.open(tmp_path).lint().findings
    assert "torch.eye" in finding.code


def test_stable_forms_are_not_flagged(tmp_path):
    found = findings_by_formula(tmp_path, STABLE.strip().splitlines())
    assert {formula: [each.rule for each in findings] for formula, findings in found.items() if findings} == {}


def test_a_clamp_that_keeps_an_exponential_within_float32_does_not_within_float16(tmp_path):
    found = findings_by_formula(tmp_path, [f"1 / (1 + torch.exp(-{each}.clamp(min=-50)))" for each in "xh"])
    assert [[finding.rule for finding in findings] for findings in found.values()] == [[], ["sigmoid"]]


def test_a_nan_that_a_where_discards_is_no_failure_until_it_reaches_the_gradient(tmp_path):
    found = findings_by_formula(tmp_path, [f"torch.where((v := {each}) > 0, v.log(), 0)" for each in ("x", "x.relu()")])
    assert [finding.nonfinite for (finding,) in found.values()] == [False, True]


def test_no_fix_is_itself_flagged(found, tmp_path):
    fixes = sorted({finding.fix for findings in found.values() for finding in findings if finding.rule != "half-rms"})
    second = {True: "q[:3, :3] > 0.5", False: "q[:3, :3]"}
    formulas = [f"(lambda x, y, z, axis=0: {fix})(p[:3, :3], {second['where(y,' in fix]}, q[:3, 1:])" for fix in fixes]
    assert not [formula for formula, findings in findings_by_formula(tmp_path, formulas).items() if findings]


def test_an_exact_fix_is_the_same_function_as_the_pattern_shown(found):
    for finding in (each for findings in found.values() for each in findings if each.kind in ("exact", "edge")):
        is_vector = "dim" not in finding.pattern and "dim=-1" in finding.fix
        x, y = torch.rand((2, 4) if is_vector else (2, 4, 4), dtype=torch.float64) + 0.1
        names = {**vars(torch), "torch": torch, "math": math, "x": -x if finding.rule == "log1m-exp" else x, "y": y}
        names |= {"binary_cross_entropy": F.binary_cross_entropy, "axis": 0}
        if finding.rule in ("log-det", "sigmoid-bce"):  # They need a positive determinant, and a probability.
            names["x"], y = x @ x.T, y - 0.1
        names |= {"y": y > 0.5 if "where(y," in finding.fix else y, "z": y + 1}
        torch.testing.assert_close(eval(finding.fix, names), eval(finding.pattern, names), msg=finding.fix)
