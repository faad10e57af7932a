"""A healthy run. With `--shifted`, the same run but for a learning rate that is halved one step early."""

import sys

import numpy as np

from eagerdbg import engine

rng = np.random.default_rng(0)
labels = np.arange(16) % 3
points = (rng.normal(size=(3, 4))[labels] + 0.3 * rng.normal(size=(16, 4))).astype("float32")
is_allowed = np.array([True, True, True, False])  # The last class is padding.

hidden = engine.parameter(rng.normal(0, 0.5, (4, 8)), "hidden.weight", "float32")
head = engine.parameter(rng.normal(0, 0.5, (8, 4)), "head.weight", "float32")
optimizer = engine.SGD([hidden, head], lr=0.5)
halve_at = 2 if "--shifted" in sys.argv else 3

for step in range(5):
    if step == halve_at:
        optimizer.lr /= 2
    x = engine.tensor(points)
    with engine.scope("hidden"):
        features = engine.tanh(x @ hidden)
    with engine.scope("head"):
        logits = engine.where(is_allowed, features @ head, -np.inf)
    loss = engine.cross_entropy(logits, labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}  loss {loss.item():.3f}")
