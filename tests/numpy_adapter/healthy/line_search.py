"""Trial steps overflow, and are rejected."""

import numpy as np

rng = np.random.default_rng(0)
X = rng.normal(size=(60, 3)) * 5
y = rng.poisson(2.0, 60)


def objective(w):
    loss = np.mean(np.exp(X @ w) - y * (X @ w))
    return loss


w = np.zeros(3)
for step in range(8):
    gradient = X.T @ (np.exp(X @ w) - y) / 60
    step_size = 1000.0
    while not objective(w - step_size * gradient) <= objective(w):
        step_size /= 4
    w = w - step_size * gradient
    print(step, objective(w))
