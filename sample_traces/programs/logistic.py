"""A fault in the forward pass: one sample is in the wrong unit, and its probability rounds to exactly 1."""

import numpy as np

from eagerdbg import engine

rng = np.random.default_rng(0)
features = rng.normal(size=(5, 8, 3)).astype("float32")
features[3, 5] = np.abs(features[3, 5]) * 1000
targets = (features.sum(axis=-1) > 0).astype("float32")

weight = engine.parameter(np.zeros(3), "weight", "float32")
optimizer = engine.SGD([weight], lr=0.5)

for batch, target in zip(features, targets, strict=True):
    x, y = engine.tensor(batch), engine.tensor(target)
    p = engine.sigmoid(x @ weight)
    if_true = engine.log(p)
    if_false = engine.log(1 - p)
    loss = -(y * if_true + (1 - y) * if_false).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"loss {loss.item():.3f}")
