"""A feature that is always zero has a zero gradient, and so a zero accumulator."""

import numpy as np

rng = np.random.default_rng(0)
X, y = rng.normal(size=(50, 4)), rng.normal(size=50)
X[:, 3] = 0


class Adagrad:
    def __init__(self, params, lr):
        self.params, self.lr, self.cache = params, lr, [np.zeros_like(p) for p in params]

    def step(self, grads):
        for p, g, cache in zip(self.params, grads, self.cache, strict=True):
            cache += g * g
            p -= self.lr * g / np.sqrt(cache)  # cause optimizer


w = np.zeros(4)
optimizer = Adagrad([w], 0.1)
for step in range(5):
    loss = np.mean((X @ w - y) ** 2)
    optimizer.step([2 * X.T @ (X @ w - y) / 50])
    print(step, loss)
