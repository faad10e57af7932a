"""Each unstable pattern fails on its example, is found, and its rewrite gives the right value."""

import numpy as np
import pytest
from engine.programs import built, ops
from numpy import inf, nan
from numpy.testing import assert_allclose

import eagerdbg.engine as E
from eagerdbg.engine import cos, exp, log, mean, norm, prod, sigmoid, softmax, sqrt, tanh, var, where

RULES = E.builtin_rules("unstable")

# name: (kind, formula, inputs, what the formula gives, what the rewrite gives)
TABLE = {
    "log1p": ("exact", lambda x: log(1 + x), [1e-8], 0, 1e-8),
    "expm1": ("exact", lambda x: exp(x) - 1, [1e-8], 0, 1e-8),
    "softplus": ("exact", lambda x: log(1 + exp(x)), [100], inf, 100),
    "logaddexp": ("exact", lambda x, y: log(exp(x) + exp(y)), [-200, -200], -inf, -199.3),
    "logsumexp": ("exact", lambda x: log(exp(x).sum()), [[100, 100]], inf, 100.7),
    "softmax": ("exact", lambda x: exp(x) / exp(x).sum(), [[100, 100]], nan, 0.5),
    "log-softmax": ("exact", lambda x: log(softmax(x)), [[0, -200]], [0, -inf], [0, -200]),
    "log-sigmoid": ("exact", lambda x: log(sigmoid(x)), [-200], -inf, -200),
    "log1m-sigmoid": ("exact", lambda x: log(1 - sigmoid(x)), [20], -inf, -20),
    "sigmoid": ("exact", lambda x: 1 / (1 + exp(-x)), [-200], nan, 0),
    "sigmoid-ratio": ("exact", lambda x: exp(x) / (1 + exp(x)), [100], nan, 1),
    "tanh": ("exact", lambda x: (exp(x) - exp(-x)) / (exp(x) + exp(-x)), [100], nan, 1),
    "log1m-tanh2": ("exact", lambda x: log(1 - tanh(x) ** 2), [10], -inf, -18.61),
    "log1m-exp": ("exact", lambda x: log(1 - exp(x)), [-1e-8], -inf, -18.42),
    "log-expm1": ("exact", lambda x: log(exp(x) - 1), [100], inf, 100),
    "exp-ratio": ("exact", lambda x, y: exp(x) / exp(y), [100, 99], nan, 2.718),
    "log-prod": ("exact", lambda x: log(prod(x)), [[1e-30, 1e-30]], -inf, -138.2),
    "variance": ("exact", lambda x: mean(x * x) - mean(x) ** 2, [[10000, 10001]], 0, 0.25),
    "hypot": ("exact", lambda x, y: sqrt(x * x + y * y), [3e20, 4e20], inf, 5e20),
    "one-minus-cos": ("exact", lambda x: 1 - cos(x), [1e-4], 0, 5e-9),
    "masked-sqrt": ("exact", lambda x: where(x > 0, sqrt(x), 0), [-1], nan, 0),
    "half-rms": ("widen", lambda x: x / sqrt(mean(x * x)), [[300, 300]], 0, 1),
    "norm": ("edge", lambda x: sqrt((x * x).sum()), [[0, 0]], nan, 0),
    "xlogx": ("edge", lambda x: x * log(x), [0], nan, 0),
    "normalize": ("changes", lambda x: x / norm(x), [[0, 0]], nan, 0),
    "standardize": ("changes", lambda x: (x - mean(x)) / sqrt(var(x)), [[1, 1]], nan, 0),
    "acos": ("changes", lambda x: E.acos(x), [1], -inf, 0),
    "masked-softmax": ("changes", lambda x: softmax(x + np.float32([-inf, -inf])), [[1, 2]], nan, 0.5),
}
FAILS_IN_THE_GRADIENT = {"sigmoid", "masked-sqrt", "norm", "acos"}


def flagged(tracker, handle):
    found = E.Matcher(E.make_voters(RULES)).match(E.nodes_of(tracker.instructions(handle)))
    return {each.rule.name for candidates in found.values() for each in candidates if each.rule}


def test_the_file_holds_the_28_patterns_with_their_kinds():
    assert {(rule.name, rule.kind) for rule in RULES} == {(name, row[0]) for name, row in TABLE.items()}
    assert len(TABLE) == 28


@pytest.mark.parametrize("name", TABLE)
def test_the_pattern_fails_and_its_rewrite_does_not_and_is_not_flagged(name):
    kind, formula, inputs, before, after = TABLE[name]
    arrays = [np.array(each, "float16" if kind == "widen" else "float32") for each in inputs]
    tracker, original = built(formula, *arrays)
    rewritten = E.simplify(tracker, original, RULES)
    assert name in flagged(tracker, original)
    assert not flagged(tracker, rewritten)
    for handle, expected in ((original, before), (rewritten, after)):
        handle = E.differentiate(tracker, handle, 0) if name in FAILS_IN_THE_GRADIENT else handle
        assert_allclose(E.run(tracker, handle, *arrays), expected, rtol=5e-4)


@pytest.mark.parametrize("name", [name for name, row in TABLE.items() if row[0] in ("exact", "edge")])
def test_an_exact_rewrite_keeps_value_and_gradient_on_ordinary_numbers(name):
    formula, inputs = TABLE[name][1:3]
    arrays = np.random.default_rng(0).uniform(0.2, 2, (len(inputs), 3, 3)) * (-1 if name == "log1m-exp" else 1)
    tracker, original = built(lambda *x: E.sin(formula(*x)).sum(), *arrays)
    handles = (original, E.simplify(tracker, original, RULES))
    before, after = (E.run(tracker, E.differentiate(tracker, each, with_value=True), *arrays) for each in handles)
    assert_allclose(after[0], before[0])
    assert_allclose(after[1], before[1])


@pytest.mark.parametrize(
    ("formula", "rewritten"),
    [
        (lambda x: exp(x) / exp(x).sum(1, keepdims=True), ["softmax"]),
        (lambda x: exp(x) / exp(x).sum(0), ["softmax"]),
        (lambda x: exp(x) / exp(x).sum(1), ["exp", "sum", "div"]),  # The sums of the rows divide the columns.
        (lambda x: log(exp(x).sum(1)), ["logsumexp"]),
        (lambda x: log(exp(x) / exp(x).sum(-1, keepdims=True)), ["log_softmax"]),
        (lambda x: mean(x**2, 1) - mean(x, 1) ** 2, ["mean", "sub", "pow", "mean"]),
        (lambda x: mean(x**2, 1) - mean(x, 0) ** 2, ["pow", "mean", "mean", "pow", "sub"]),
        (lambda x: x / sqrt(mean(x * x)), ["mul", "mean", "sqrt", "div"]),  # Only float16 needs widening.
        (lambda x: -(p := exp(x)) * log(p), ["exp", "neg", "eq", "where", "log", "mul"]),
        (lambda x: softmax(x + x.T), ["transpose", "add", "softmax"]),  # Not a mask.
    ],
)
def test_rewrites_respect_axes_dtypes_and_masks(formula, rewritten):
    x = np.random.default_rng(0).normal(size=(3, 3))
    tracker, original = built(formula, x)
    handle = E.simplify(tracker, original, RULES)
    assert ops(tracker, handle) == rewritten
    assert_allclose(E.run(tracker, handle, x), E.run(tracker, original, x))
