"""Each op as the engine and PyTorch spell it, and seeded random programs made of them."""

import random

import numpy as np
import torch
import torch.nn.functional as F

import eagerdbg.engine as E

ROWS, COLUMNS = np.array([2, 0, 2, 1]), np.array([[1, 1], [0, 3], [2, 0], [3, 3]])


def same(function):
    """For code that reads the same in both; `m` is the module."""
    return lambda *x: function(E, *x), lambda *x: function(torch, *x)


def positive(x):
    return x * x + 0.5


def pooled(pool):
    return lambda x: pool(x[None, None], 3, 1, 1)[0, 0]


def convolved(m, x, y):
    return m.conv2d(x.reshape(1, 2, 2, 4), y.reshape(2, 2, 2, 2), stride=(2, 1), padding=(1, 0)).reshape(4, 3) @ y[:3]


# Each takes and gives 4 x 4 arrays.
UNARY = {
    **{
        name: same(lambda m, x, name=name: getattr(m, name)(x))
        for name in ["neg", "abs", "sigmoid", "tanh", "relu", "sin", "cos", "erf"]
    },
    **{name: same(lambda m, x, name=name: getattr(m, name)(positive(x))) for name in ["log", "log1p", "sqrt", "rsqrt"]},
    **{
        name: same(lambda m, x, name=name: getattr(m, name)(0.9 * m.tanh(x)))
        for name in ["exp", "expm1", "asin", "acos", "atanh"]
    },
    **{name: (getattr(E, name), getattr(F, name)) for name in ["softplus", "gelu", "silu"]},
    **{name: same(lambda m, x, name=name: getattr(m, name)(x, 0)) for name in ["softmax", "log_softmax"]},
    **{
        name: same(lambda m, x, name=name: x * getattr(m, name)(x, 1, True))
        for name in ["sum", "mean", "prod", "logsumexp"]
    },
    "sum_dropping_axis": same(lambda m, x: x + m.sum(x, 1)),
    "mean_of_all": same(lambda m, x: x - x.mean()),
    "sign": same(lambda m, x: x * m.sign(x + 0.123)),
    "floor": same(lambda m, x: x + m.floor(x + 0.123)),
    "gelu_tanh": (lambda x: E.gelu(x, approximate=True), lambda x: F.gelu(x, approximate="tanh")),
    "var": (lambda x: x + x.var(1, ddof=1), lambda x: x + x.var(1)),
    "norm": (lambda x: x / (1 + E.norm(x, -1)), lambda x: x / (1 + torch.linalg.vector_norm(x, dim=-1))),
    "max": (lambda x: x - x.max(1), lambda x: x - x.amax(1)),
    "min": (lambda x: x - x.min((0, 1), keepdims=True), lambda x: x - x.amin((0, 1), keepdim=True)),
    "clip": same(lambda m, x: m.clip(x, -0.47, 0.73)),
    "square": same(lambda m, x: m.tanh(x) ** 2),
    "transpose": same(lambda m, x: x.T),
    "reshape": same(lambda m, x: x.T.reshape(2, -1).reshape(4, 4)),
    "broadcast": (lambda x: E.broadcast(x[1], (4, 4)), lambda x: x[1].expand(4, 4)),
    "reverse": (lambda x: x[::-1, ::-1], lambda x: x.flip(0, 1)),
    "take": same(lambda m, x: x[ROWS] + x[:, ROWS] + x[ROWS, ROWS[::-1].copy()]),
    "gather": (lambda x: x * E.gather(x, COLUMNS)[:, 1:], lambda x: x * x.gather(-1, torch.tensor(COLUMNS))[:, 1:]),
    "layer_norm": (lambda x: E.layer_norm(x, eps=0.1), lambda x: F.layer_norm(x, (4,), eps=0.1)),
    "cross_entropy": (lambda x: x * E.cross_entropy(x, ROWS), lambda x: x * F.cross_entropy(x, torch.tensor(ROWS))),
    "max_pool2d": (pooled(E.max_pool2d), pooled(F.max_pool2d)),
    "avg_pool2d": (pooled(E.avg_pool2d), pooled(F.avg_pool2d)),
    "neutral": same(lambda m, x: (m.neg(-x) * 1 + 0) / 1),
}
BINARY = {
    **{name: same(lambda m, x, y, name=name: getattr(m, name)(x, y)) for name in ["add", "sub", "mul", "logaddexp"]},
    **{
        name: same(lambda m, x, y, name=name: getattr(m, name)(x, y + 0.123))
        for name in ("maximum", "minimum", "hypot")
    },
    "add_scaled": (lambda x, y: E.apply("add_scaled", x, y, x[0]), lambda x, y: x + y * x[0]),
    "div": same(lambda m, x, y: x / positive(y)),
    "pow": same(lambda m, x, y: positive(x) ** m.tanh(y)),
    "where": same(lambda m, x, y: m.where((x > y + 0.123) & ~(x >= 1.23) | (y < -1.23), x, y)),
    "clip_between": same(lambda m, x, y: m.clip(x, y - 0.31, y + 0.43)),
    "matmul": same(lambda m, x, y: x @ y / 4),
    "matmul_vectors": same(lambda m, x, y: (x @ y[0] + x[1] @ y) * (x[2] @ y[2]) / 16 + x),
    "matmul_batched": same(
        lambda m, x, y: (x.reshape(2, 2, 4) @ y).reshape(4, 4) + (x[:2] @ m.stack([x, y])).reshape(4, 4)
    ),
    "concat_rows": same(lambda m, x, y: m.concat([m.tanh(x), m.sin(y)], 0)[1::2]),
    "concat_columns": same(lambda m, x, y: m.concat([m.concat([x + y, x * y], 1), x @ y], 1)[:, 1::3]),
    "concat_of_anything": same(lambda m, x, y: m.concat([x, y], 1)[:, 2:6]),
    "conv2d": (lambda x, y: convolved(E, x, y), lambda x, y: convolved(F, x, y)),
}
CASES = UNARY | BINARY


def inputs(seed, dtype="float64"):
    return list(np.random.default_rng(seed).normal(size=(2, 4, 4)).astype(dtype))


def random_program(seed, length=12):
    """The same scalar function of two arrays, for the engine and for PyTorch."""
    chance = random.Random(seed)
    names = [chance.choice(sorted(chance.choice([UNARY, BINARY]))) for _ in range(length)]
    steps = [(name, chance.choices(range(2 + at), k=1 + (name in BINARY))) for at, name in enumerate(names)]

    def for_side(side):
        def program(x, y):
            values = [x, y]
            for name, operands in steps:
                values.append(CASES[name][side](*(values[at] for at in operands)))
            return sum((value * (x + 2)).tanh().mean() for value in values[1:])

        return program

    return for_side(0), for_side(1)


def built(function, *arrays, tracker=None, name="f"):
    tracker = tracker or E.Tracker()
    builder = E.Builder(tracker, name)
    values = [builder.parameter(at, E.shape(np.shape(x), np.asarray(x).dtype)) for at, x in enumerate(arrays)]
    result = function(*values)
    builder.set_result(builder.tuple(*result) if isinstance(result, tuple) else result)
    return tracker, builder.build()


def ops(tracker, handle):
    """The names of the instructions that compute something."""
    return [each.op for each in tracker.instructions(handle) if each.op not in ("parameter", "constant", "result")]


def torch_value_and_grad(function, arrays):
    leaves = [torch.tensor(array, requires_grad=True) for array in arrays]
    value = function(*leaves)
    gradients = torch.autograd.grad(value.sum(), leaves, materialize_grads=True)
    return value.detach().numpy(), [each.numpy() for each in gradients]


def central_differences(function, arrays, step=1e-6):
    gradients = [np.zeros_like(array) for array in arrays]
    for array, gradient in zip(arrays, gradients, strict=True):
        for index in np.ndindex(array.shape):
            kept = array[index]
            array[index] = kept + step
            above = float(function(*arrays))
            array[index] = kept - step
            gradient[index] = (above - float(function(*arrays))) / (2 * step)
            array[index] = kept
    return gradients
