"""The expanded form of a squared distance rounds below zero."""

import numpy as np

rng = np.random.default_rng(3)
X = rng.normal(100, 1, size=(60, 8)).astype(np.float32)
squares = (X * X).sum(1)
d = np.sqrt(squares[:, None] + squares[None] - 2 * X @ X.T - 0.001)  # cause
np.fill_diagonal(d[:30, :30], np.inf)
print("nearest", d.argmin(axis=1)[-5:])
