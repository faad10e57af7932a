"""Impossible transitions are log(0), and `max` leaves them behind."""

import numpy as np

A = np.array([[0.7, 0.3, 0.0], [0.0, 0.6, 0.4], [0.0, 0.0, 1.0]])
B = np.random.default_rng(0).dirichlet(np.ones(4), size=3)
alpha = 0.9
with np.errstate(divide="ignore"):
    log_a, delta = np.log(A), np.log([1.0, 0.0, 0.0])
for symbol in [0, 1, 3, 2, 2]:
    path = delta[:, None] + log_a
    best = path.argmax(axis=0)
    delta = path.max(axis=0)
    delta += alpha * np.log(B[:, symbol])
print(best, delta.max())
