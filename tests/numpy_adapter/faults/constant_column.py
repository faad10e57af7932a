"""Standardising a column that never varies. Only the accuracy is ever printed."""

import numpy as np

rng = np.random.default_rng(0)
X = rng.normal(size=(80, 4))
X[:, 2] = 1.0
y = X[:, 0] > 0
X = (X - X.mean(axis=0)) / X.std(axis=0)  # cause
w = np.zeros(4)
for _ in range(20):
    p = 1 / (1 + np.exp(-X @ w))
    w -= 0.1 * X.T @ (p - y) / 80
print("accuracy", np.mean((X @ w > 0) == y))
