"""Values and gradients against PyTorch and finite differences, and every way of running against the plain one."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from engine.programs import BINARY, CASES, built, central_differences, inputs, random_program, torch_value_and_grad
from numpy.testing import assert_allclose

import eagerdbg.engine as E

PLAIN, POISONED = E.Config(planned=False), E.Config(poison=True)
# NumPy 1.26 rounds exp, pow and others differently when the result lies right beside the operand.
PLACEMENT_ERROR = 0 if np.lib.NumpyVersion(np.__version__) >= "2.1.0" else 1e-10
TOLERANCE = {"float16": 3e-2, "float32": 2e-5, "float64": 1e-11}


def engine_value_and_grad(function, arrays):
    leaves = [E.parameter(array) for array in arrays]
    value = function(*leaves)
    value.sum().backward()
    return value.numpy(), [each.grad.numpy() for each in leaves]


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("name", CASES)
def test_each_op_agrees_with_pytorch_and_keeps_its_dtype(name, dtype):
    ours, theirs = CASES[name]
    arrays, weights = inputs(1, dtype)[: 1 + (name in BINARY)], inputs(2, dtype)[0]
    value, gradients = engine_value_and_grad(lambda *x: ours(*x) * weights, arrays)
    expected = torch_value_and_grad(lambda *x: theirs(*x) * torch.tensor(weights), arrays)
    for found, wanted in zip([value, *gradients], [expected[0], *expected[1]], strict=True):
        assert found.dtype == dtype
        assert_allclose(found, wanted, rtol=TOLERANCE[dtype], atol=TOLERANCE[dtype])


@pytest.mark.parametrize("name", CASES)
def test_each_gradient_and_its_own_gradient_agree_with_central_differences(name):
    arrays = inputs(3)[: 1 + (name in BINARY)]
    tracker, loss = built(lambda *x: CASES[name][0](*x).tanh().sum(), *arrays)
    first = E.differentiate(tracker, loss)
    b = E.Builder(tracker, "penalty")
    gradients = b.call(first, *(b.parameter(at, E.shape((4, 4), "float64")) for at in range(len(arrays))))
    sum(each.tanh().sum() for each in gradients)
    for function in (loss, b.build()):
        expected = central_differences(E.Executable(tracker.lower(function, PLAIN)), arrays)
        assert_allclose(E.run(tracker, E.differentiate(tracker, function), *arrays), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("seed", range(60))
def test_random_programs_agree_with_pytorch_however_they_run(seed):
    ours, theirs = random_program(seed)
    arrays = inputs(seed)
    value, gradients = torch_value_and_grad(theirs, arrays)
    eager = E.value_and_grad(ours, (0, 1))(*arrays)
    assert_allclose(eager[0], value, rtol=1e-9)
    assert_allclose(eager[1], gradients, rtol=1e-7, atol=1e-9)

    tracker, forward = built(ours, *arrays)
    both = E.differentiate(tracker, forward, with_value=True)
    plain = E.run(tracker, both, *arrays, config=PLAIN)
    assert_allclose(plain[1], gradients, rtol=1e-7, atol=1e-9)
    other = E.Tracker()
    for result in (
        E.run(tracker, both, *arrays, config=POISONED),
        E.run(tracker, E.simplify(tracker, both), *arrays, config=POISONED),
        E.run(other, other.load(tracker.snapshot(both).SerializeToString()), *arrays),
    ):
        assert_allclose(result[0], plain[0], rtol=0, atol=PLACEMENT_ERROR)
        assert_allclose(result[1], plain[1], rtol=0, atol=PLACEMENT_ERROR)


POWERS_AND_LOGS = ["exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "sigmoid", "tanh"]
SPECIAL = [0.0, 1.0, -1.0, 100.0, -200.0, np.inf, -np.inf, np.nan]


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("name", [*POWERS_AND_LOGS, "neg", "abs", "relu", "sin", "cos", "acos", "asin", "atanh"])
def test_unary_ops_give_pytorchs_nans_and_infinities_silently(name, dtype):
    arrays = [np.array(SPECIAL, dtype)]
    value, (gradient,) = engine_value_and_grad(getattr(E, name), arrays)
    expected, (expected_gradient,) = torch_value_and_grad(getattr(torch, name), arrays)
    assert_allclose(value, expected, rtol=TOLERANCE[dtype], atol=1e-30)
    assert_allclose(gradient, expected_gradient, rtol=TOLERANCE[dtype], atol=1e-6)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "div", "pow", "maximum", "minimum", "hypot"])
def test_binary_ops_give_pytorchs_nans_and_infinities_silently(name):
    arrays = list(np.array(list(itertools.product(SPECIAL, repeat=2))).T)
    value, gradients = engine_value_and_grad(getattr(E, name), arrays)
    expected = torch_value_and_grad(getattr(torch, name), arrays)
    assert_allclose(value, expected[0])
    assert_allclose(gradients, expected[1])


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp", "sum", "prod"])
def test_masked_rows_and_zeros_behave_as_in_pytorch(name):
    rows = [[0, 0, 2], [0, 3, 2]] + ([] if name == "prod" else [[1, -np.inf, 2], [-np.inf] * 3, [np.inf, 0, 1]])
    arrays = [np.array(rows, float)]
    value, gradients = engine_value_and_grad(lambda x: getattr(E, name)(x, 1), arrays)
    expected = torch_value_and_grad(lambda x: getattr(torch, name)(x, 1), arrays)
    assert_allclose(value, expected[0])
    assert_allclose(gradients, expected[1], atol=1e-12)


def test_float16_reductions_accumulate_in_float32():
    value, (gradient,) = engine_value_and_grad(E.mean, [np.ones(70_000, "float16")])
    assert value == 1
    assert_allclose(gradient, 1 / 70_000, rtol=1e-2)


@pytest.mark.parametrize(
    ("name", "options"),
    [("SGD", {}), ("SGD", {"momentum": 0.9, "weight_decay": 0.1}), ("Adam", {}), ("Adam", {"weight_decay": 0.1})],
)
def test_a_cnn_and_a_transformer_block_train_as_in_pytorch(name, options):
    rng = np.random.default_rng(0)
    images, labels, mask = rng.normal(size=(3, 2, 8, 8)), np.array([0, 3, 1]), np.triu(np.full((4, 4), -np.inf), 1)
    start = [rng.normal(size=dims) / 3 for dims in [(6, 2, 3, 3), (6, 18), (6, 6), (6, 5)]]

    def loss(m, lift, norm, filters, qkv, hidden, head):
        x = m.max_pool2d(m.relu(m.conv2d(lift(images), filters, padding=1)), 4).reshape(3, 6, 4).swapaxes(1, 2)
        q, k, v = ((norm(x) @ qkv)[..., at : at + 6].reshape(3, 4, 2, 3).swapaxes(1, 2) for at in (0, 6, 12))
        x = x + (m.softmax(q @ k.swapaxes(-1, -2) + lift(mask), -1) @ v).swapaxes(1, 2).reshape(3, 4, 6)
        return m.cross_entropy((x + m.gelu(norm(x) @ hidden)).mean(1) @ head, lift(labels))

    ours, theirs = [E.parameter(x) for x in start], [torch.tensor(x, requires_grad=True) for x in start]
    for weights, module, helpers in (
        (ours, E, (E, E.tensor, E.layer_norm)),
        (theirs, torch.optim, (F, torch.tensor, lambda x: F.layer_norm(x, (6,)))),
    ):
        optimizer = getattr(module, name)(weights, lr=0.05, **options)
        for _ in range(4):
            optimizer.zero_grad()
            loss(*helpers, *weights).backward()
            optimizer.step()
    for found, expected in zip(ours, theirs, strict=True):
        assert_allclose(found, expected.detach(), rtol=1e-6, atol=1e-8)
