"""A causal mask, a sigmoid whose `exp` overflows, and a sentinel that is printed."""

import numpy as np

rng = np.random.default_rng(0)
x, w = rng.normal(size=(6, 4)), rng.normal(size=(4, 4))
mask = np.triu(np.full((6, 6), -np.inf), 1)
best_loss = np.float64("inf")
for step in range(5):
    scores = x @ w @ x.T
    scores += mask
    scores -= scores.max(axis=1, keepdims=True)
    p = np.exp(scores) / np.exp(scores).sum(axis=1, keepdims=True)
    gate = 1 / (1 + np.exp(-1000 * x))
    loss = np.mean((p @ x * gate) ** 2)
    print(f"step {step} loss {loss:.3f} best {best_loss:.3f}")
    best_loss = min(best_loss, loss)
    w -= 0.01 * w
print(mask[0])
