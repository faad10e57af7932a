"""A fault in the backward pass: a point is paired with itself, and sqrt has no finite gradient at 0."""

import numpy as np

from eagerdbg import engine

rng = np.random.default_rng(0)
points = engine.parameter(rng.normal(size=(6, 2)), "points", "float32")
optimizer = engine.SGD([points], lr=0.1)

for pairs in [[(0, 1), (2, 3), (4, 5)], [(0, 2), (1, 4), (3, 5)], [(0, 3), (4, 4), (1, 2)], [(0, 5), (1, 3), (2, 4)]]:
    left, right = np.transpose(pairs)
    with engine.scope("metric"):
        distance = ((points[left] - points[right]) ** 2).sum(axis=-1).sqrt()
    loss = ((distance - 1) ** 2).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"loss {loss.item():.3f}")
