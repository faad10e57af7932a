"""Trains for 20 steps, or with --resume for the last 10 of them. The two runs should agree, and do not.

To see why, follow docs/diff.md. --restore-generator applies the fix.
"""

import argparse

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--resume", action="store_true")
parser.add_argument("--restore-generator", action="store_true")
options = parser.parse_args()

torch.manual_seed(0)
inputs = torch.randn(20, 16, 8)
targets = inputs.sin().sum(-1, keepdim=True)
model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

if options.resume:
    weights, moments, generator = torch.load("checkpoint.pt")
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
    if options.restore_generator:
        torch.set_rng_state(generator)

for step in range(10 if options.resume else 0, 20):
    loss = nn.functional.mse_loss(model(inputs[step]), targets[step])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step == 9:
        torch.save((model.state_dict(), optimizer.state_dict(), torch.get_rng_state()), "checkpoint.pt")
print(f"final loss {loss.item():.4f}")
