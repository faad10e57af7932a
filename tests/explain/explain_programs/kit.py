"""What the programs share: their labels, a training loop, and the decoys that run in each of its steps."""

import inspect
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

INF, NAN = math.inf, math.nan
FAULTS, HEALTHY = {}, {}


class Fault(NamedTuple):
    program: Callable
    phase: str
    kind: str
    says: str  # Words that the reason or the fix has to hold.
    step: int | None
    report: str  # A public report of such a fault, on GitHub.

    @property
    def lines(self):
        source, first = inspect.getsourcelines(self.program)
        return [number for number, line in enumerate(source, first) if line.rstrip().endswith("# cause")]


def fault(phase, kind, says="", step=None, report=""):
    def register(program):
        FAULTS[program.__name__] = Fault(program, phase, kind, says, step, report)

    return register


def healthy(program):
    HEALTHY[program.__name__] = program


def mlp(inputs=4, outputs=1, activation=nn.Tanh):
    return nn.Sequential(nn.Linear(inputs, 8), activation(), nn.Linear(8, outputs))


def decoys():
    torch.zeros(3, 3).masked_fill(torch.eye(3, dtype=torch.bool), -INF).softmax(-1)
    hits = torch.tensor([2.0, 0.0])
    print((hits / hits).nanmean().item(), torch.tensor([1.0, NAN]).nan_to_num().tolist())


def train(model, loss_at, steps=5, optimizer=None, scaler=None):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), lr=1e-2)
    for step in range(steps):
        decoys()
        with torch.autocast("cpu", dtype=torch.float16, enabled=scaler is not None):
            loss = loss_at(step)
        optimizer.zero_grad()
        if scaler:
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        else:
            loss.backward()
            optimizer.step()
        print(loss.item())


def batch(step=0, at=None, value=0.0, rows=8, columns=4):
    """Random rows. In step `at`, row 2 is all `value`."""
    x = torch.randn(rows, columns)
    if step == at:
        x[2] = value
    return x


def allowed(step=0, at=None, rows=8, columns=4):
    """A mask that always allows column 0 and never the last. In step `at`, it allows nothing in row 2."""
    mask = torch.rand(rows, columns) < 0.6
    mask[:, 0], mask[:, -1] = True, False
    if step == at:
        mask[2] = False
    return mask


def labels(rows=8):
    return torch.zeros(rows, dtype=torch.long)
