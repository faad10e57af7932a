"""on_a_device.py FOLDER: records small programs on the simulated device, each into a trace of its own there."""

import io
import sys
from pathlib import Path

import torch
from simulated_device import DEVICE
from torch import nn

import eagerdbg


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)).to(DEVICE)


def train(loss_of=lambda y, step: y.square().mean(), zeroes=True, first_trained=0):
    model = new_model()
    optimizer = torch.optim.AdamW(model[first_trained:].parameters())
    for step in range(3):
        loss = loss_of(model(torch.randn(8, 4, device="cpu").to(DEVICE)), step)
        if zeroes:
            optimizer.zero_grad()
        loss.backward()  # backward
        optimizer.step()
    return [each.tolist() for each in model.state_dict().values()]


def distance_from_itself(y, step):
    return (y - y[0] * (step == 1)).square().sum(1).sqrt().mean()  # root


def saved_on_the_way(y, step):
    logarithms = (y * 0).log()  # saved
    torch.save(logarithms, io.BytesIO())
    return logarithms.mean()


def partly_filled(y, step):
    rows = torch.empty_like(y)  # allocated
    rows[:7] = y[:7]
    return rows.mean()


def complex_pole(y, step):
    return (y.detach().cfloat() * 0).reciprocal().real.mean() + y.mean()  # complex


def made_on_the_default_device():
    class Net(nn.Linear):
        def forward(self, x):
            return super().forward(x) / torch.zeros(2)  # default

    with DEVICE:
        model = Net(4, 2)
        optimizer = torch.optim.SGD(model.parameters())
        model(torch.ones(4)).sum().backward()
        optimizer.step()


def update_in_backward():
    weight = torch.ones(2, device=DEVICE, requires_grad=True)
    optimizer = torch.optim.SGD([weight])
    weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    weight.sum().backward()


def record(name, program, *arguments, **options):
    with eagerdbg.record(Path(sys.argv[1], name), **options):
        return program(*arguments)


assert record("healthy", train) == record("exact", train, mode="full-health") == train()
record("stale", lambda: train(zeroes=False), mode="full-health")
record("untrained", lambda: train(first_trained=1), mode="full-health")
for loss_of in (distance_from_itself, saved_on_the_way, complex_pole):
    record(loss_of.__name__, train, loss_of)
record("watched", made_on_the_default_device, watch=True)
record("update_in_backward", update_in_backward)
torch.use_deterministic_algorithms(True)  # `empty` then gives NaNs.
record("partly_filled", train, partly_filled)
record("partly_filled_exactly", train, partly_filled, mode="full-health")
