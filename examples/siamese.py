"""Learns an embedding from random pairs, and goes to NaN. To see why: eagerdbg run examples/siamese.py"""

import torch
from torch import nn

torch.manual_seed(1)
labels = torch.randint(8, (400,))
points = 2 * torch.randn(8, 16)[labels] + torch.randn(400, 16)

encoder = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))
optimizer = torch.optim.AdamW(encoder.parameters(), lr=1e-2)


def pair_loss(a, b, alike):
    distance = (a - b).pow(2).sum(-1).sqrt()
    return torch.where(alike, distance, (3 - distance).relu()).mean()


for step in range(40):
    left, right = torch.randint(400, (2, 16))
    loss = pair_loss(encoder(points[left]), encoder(points[right]), labels[left] == labels[right])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 5 == 0:
        print(f"step {step} loss {loss.item():.3f}")
