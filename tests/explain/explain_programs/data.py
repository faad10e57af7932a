"""Faults that begin in the data, in a checkpoint or in memory that nothing wrote."""

import contextlib
import io

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from explain_programs.kit import INF, NAN, batch, fault, labels, mlp, train


def with_gaps(rows=8):
    return torch.randn(rows, 1).masked_fill(torch.arange(rows)[:, None] % 4 == 1, NAN)


@contextlib.contextmanager
def empty_is_nan():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@fault("forward", "masked-by-multiplying", "0 * NaN")
def missing_targets_masked_by_multiplying():
    model = mlp()

    def loss(step):
        y = with_gaps()
        known = (~y.isnan()).float()
        errors = (model(batch()) - y).square()
        kept = errors * known  # cause
        return kept.sum() / known.sum()

    train(model, loss)


@fault("backward", "masked-too-late")
def missing_targets_masked_too_late():
    model = mlp()

    def loss(step):
        y = with_gaps()
        errors = F.mse_loss(model(batch()), y, reduction="none")  # cause
        return errors[~y.isnan()].mean()

    train(model, loss)


@fault("backward", "masked-too-late")
def nanmean_of_squared_errors():
    model = mlp()

    def loss(step):
        errors = (model(batch()) - with_gaps()) ** 2  # cause
        return errors.nanmean()

    train(model, loss)


@fault("forward", "missing-values-mixed", "nanmean")
def missing_targets_reach_a_plain_mean():
    model, targets = mlp(), with_gaps()
    known = ~targets.isnan()
    centre = targets.mean()  # cause
    train(model, lambda step: (model(batch())[known] - (targets - centre)[known]).square().mean())


@fault("forward", "log-of-negative", step=2)
def new_nans_among_missing_targets():
    model = mlp()

    def loss(step):
        y = with_gaps().abs() + 1
        known = ~y.isnan()
        y[0] = -1.0 if step == 2 else 1.0
        logged = y.log()  # cause
        return (model(batch())[known] - logged[known]).square().mean()

    train(model, loss)


@fault("data", "bad-data", "inf")
def infinity_in_a_table():
    rows = np.ones((40, 4), np.float32)
    rows[27, 1] = np.inf
    table = torch.from_numpy(rows)  # cause
    model = mlp(outputs=3, activation=nn.ReLU)
    train(model, lambda step: F.cross_entropy(model(table[8 * step : 8 * step + 8]), labels()))


@fault("forward", "division-by-zero", step=2)
def nan_to_num_keeps_an_infinity_huge():
    model = nn.Linear(4, 1)

    def loss(step):
        ratio = batch() / batch(step, 2)  # cause
        return model(ratio.nan_to_num()).square().mean()

    train(model, loss)


@fault("data", "bad-data", step=3)
def bad_features_beside_missing_targets():
    model, targets = mlp(), with_gaps()

    def loss(step):
        x = torch.tensor([[1.0, 2.0, 3.0, NAN if step == 3 else 4.0]] * 8)  # cause
        errors = model(x) - targets
        return errors[~targets.isnan()].sum()

    train(model, loss)


@fault("data", "bad-data", "0.weight")
def checkpoint_holds_a_nan():
    file, weights = io.BytesIO(), np.ones((8, 4), np.float32)
    weights[1, 2] = np.nan
    np.save(file, weights)
    model = mlp()
    model.load_state_dict({"0.weight": torch.tensor(np.load(io.BytesIO(file.getvalue())))}, strict=False)  # cause
    train(model, lambda step: model(batch()).square().mean())


@fault("forward", "nan-argument", "Python", step=2)
def schedule_gives_nan():
    model = mlp()

    def loss(step):
        weight = (INF if step == 2 else 1.0) * 0.0
        return model(batch()).square().mean() * weight  # cause

    train(model, loss)


@fault("forward", "uninitialised")
def buffer_is_partly_filled():
    model = mlp()

    def loss(step):
        x = torch.empty(8, 4)  # cause
        for row in range(7 if step == 2 else 8):
            x[row] = torch.randn(4)
        return model(x).square().mean()

    with empty_is_nan():
        train(model, loss)


@fault("forward", "uninitialised")
def replay_buffer_sampled_past_its_end():
    with empty_is_nan():
        model, memory = mlp(), torch.empty(32, 4)  # cause
        memory[:16] = batch(rows=16)
        train(model, lambda step: model(memory[torch.arange(8) + 4 * step]).square().mean())


@fault("data", "unseen-write", "NumPy", step=2)
def buffer_filled_through_numpy():
    model, x = mlp(), torch.zeros(8, 4)

    def loss(step):
        x.numpy()[:] = NAN if step == 2 else 1.0  # cause
        return model(x).square().mean()

    train(model, loss)


@fault("data", "bad-data", "checkpoint")
def saved_checkpoint_holds_a_nan():
    file, weights = io.BytesIO(), mlp().state_dict()
    weights["2.weight"].numpy()[0, 1] = NAN
    torch.save(weights, file)
    model = mlp()
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue())))  # cause
    train(model, lambda step: model(batch()).square().mean())


@fault("backward", "masked-too-late", "backward pass")
def nan_padding_goes_through_the_model():
    model = mlp()

    def loss(step):
        x = nn.utils.rnn.pad_sequence([batch(rows=3), batch(rows=5)], True, NAN)
        y = model(x)  # cause
        return y[~x.isnan().any(-1)].square().mean()

    train(model, loss)
