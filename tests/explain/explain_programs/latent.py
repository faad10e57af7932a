"""Faults that leave finite numbers, on which a later op fails, and their look-alikes."""

import torch
from torch import nn

from explain_programs.kit import batch, fault, mlp, train


@fault("forward", "overflow", "turns the infinity into 0", step=2)
def total_overflows_and_every_share_vanishes():
    model = mlp()

    def loss(step):
        counts = torch.full((400,), 900.0 if step == 2 else 9.0).half()
        total = counts.sum()  # cause
        shares = counts / total
        return (model(batch(rows=400)).squeeze(1) * shares.float().log()).mean()

    train(model, loss)


@fault("forward", "division-by-zero", "turns the infinity into 0", step=0)
def priorities_of_empty_slots_set_the_largest_weight():
    model, priorities = mlp(), torch.arange(16.0).clamp(max=1)

    def loss(step):
        weights = priorities**-0.4  # cause
        weights = (weights / weights.max())[torch.multinomial(priorities, 8)]
        return (model(batch()).squeeze(1) * weights / weights.sum()).sum()

    train(model, loss)


@fault("forward", "division-by-zero", "exp at", step=2)
def bandwidth_anneals_to_zero():
    model = mlp(outputs=4)

    def loss(step):
        exponents = -torch.cdist(model(batch()), batch()) / (1 - step / 2)  # cause
        density = exponents.exp().mean(1)
        return -density.log().mean()

    train(model, loss)


@fault("forward", "overflow", "the backward pass of sqrt", step=2)
def root_of_what_an_infinite_scale_left():
    model = mlp()

    def loss(step):
        scale = torch.full((8, 1), 1e30 if step == 2 else 1.0).square()  # cause
        errors = model(batch()).square() / scale
        return errors.sqrt().mean()

    train(model, loss)


@fault("forward", "log-of-zero", step=2)
def sigmoid_by_hand_rightly_gives_zero():
    model = mlp()

    def loss(step):
        odds = torch.exp(batch(step, 2, 200.0, columns=1))
        prior = 1 / (1 + odds)
        return (model(batch()) * prior.log()).mean()  # cause

    train(model, loss)


@fault("forward", "zero-over-zero", step=2)
def stray_infinity_beside_an_empty_row():
    model = mlp()

    def loss(step):
        gaps = torch.arange(64.0).reshape(8, 8)
        weights = torch.exp(-1 / gaps) * batch(step, 2, columns=8).abs()
        return (weights / weights.sum(1, keepdim=True) @ model(batch())).mean()  # cause

    train(model, loss)


@fault("forward", "overflow", "uint8 overflow", step=2)
def brightest_pixel_wraps_round():
    model = mlp()

    def loss(step):
        shifted = torch.full((8, 4), 253 + step, dtype=torch.uint8) + 1  # cause
        return model(shifted.log()).mean()

    train(model, loss, steps=3)


@fault("forward", "overflow", "int16 overflow", step=2)
def squared_differences_wrap_round():
    model = mlp()

    def loss(step):
        squares = torch.full((8, 4), 100 * step, dtype=torch.int16) ** 2  # cause
        return model(squares.float().sqrt()).mean()

    train(model, loss, steps=3)


@fault("forward", "root-of-negative", "difference", step=2)
def integer_discriminant_is_negative():
    model = mlp()

    def loss(step):
        discriminant = torch.full((8, 4), 3, dtype=torch.int32) ** 2 - 5 * step
        return model(discriminant.float().sqrt()).mean()  # cause

    train(model, loss, steps=3)


@fault("forward", "zero-over-zero", "underflow", step=0)
def probability_of_a_long_sequence_underflows():
    model = nn.ParameterList([torch.zeros(2, 2)])

    def loss(step):
        moves, paths = model[0].softmax(1), torch.ones(2)
        for likelihood in torch.full((20, 2), 1e-4):
            paths = paths @ moves * likelihood
        return (paths / paths.sum())[0]  # cause

    train(model, loss, steps=1)


@fault("forward", "overflow", "int64 overflow", step=0)
def wavelengths_wrap_round():
    model = mlp()
    wavelengths = 10000 ** torch.arange(0, 32, 8)  # cause
    train(model, lambda step: model(batch() / wavelengths).mean())


@fault("forward", "division-by-zero", "may have wrapped round in int64", step=0)
def factorial_wraps_round():
    factorials = torch.arange(1, 70).cumprod(0)
    print((torch.ones(69) / factorials).sum().item())  # cause
