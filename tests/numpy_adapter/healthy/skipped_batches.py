"""Batches with no labelled sample are skipped, the last one among them."""

import numpy as np

rng = np.random.default_rng(0)
X, y = rng.normal(size=(6, 4, 2)), rng.normal(size=(6, 4))
y[[2, 5]] = np.nan


def fit(w):
    loss = np.float64(np.inf)
    w -= 0.01 * w
    for step in range(6):
        known = ~np.isnan(y[step])
        error = X[step][known] @ w - y[step][known]
        loss = np.sum(error**2) / known.sum()
        if not np.isfinite(loss):
            continue
        w -= 0.1 * X[step][known].T @ error
        print(step, loss)


fit(np.ones(2))
