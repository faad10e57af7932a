"""Trains a denoiser, and takes more memory with each step. To see why, follow docs/memory.md."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 3, 3, padding=1))
optimizer = torch.optim.Adam(model.parameters())
held_out = torch.rand(4, 3, 32, 32)
scores = []


def denoising_loss(clean):
    return (model(clean + 0.1 * torch.randn_like(clean)) - clean).abs().mean()


for _ in range(40):
    loss = denoising_loss(torch.rand(4, 3, 32, 32))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    scores.append(denoising_loss(held_out))
print(f"best held-out loss {min(scores).item():.3f}")
