"""A marker of a missing value is filled in for one column and forgotten in another."""

import numpy as np

rng = np.random.default_rng(0)
X, y = rng.normal(size=(40, 3)), rng.normal(size=40)
X[rng.random(X.shape) < 0.05] = np.nan
X[np.isnan(X[:, 0]), 0] = 0
w = np.zeros(3)
for epoch in range(3):
    for i in rng.permutation(40):
        w += 0.01 * (y[i] - X[i] @ w) * X[i]  # cause
    print(epoch, np.mean((X @ w - y) ** 2))
