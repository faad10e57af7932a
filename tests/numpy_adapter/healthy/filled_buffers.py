"""Uninitialised buffers are filled in pieces, and the branch that `where` drops divides by zero."""

import numpy as np

rng = np.random.default_rng(0)
for step in range(4):
    litter = [np.full(40, np.nan) for _ in range(4)]
    del litter
    z = rng.normal(size=40) * (rng.random(40) < 0.8)
    out, positive = np.empty_like(z), z >= 0
    out[positive] = 1 / (1 + np.exp(-z[positive]))
    out[~positive] = np.exp(z[~positive]) / (1 + np.exp(z[~positive]))
    rows = np.empty((4, 10))
    for i in range(4):
        rows[i] = out[i * 10 : i * 10 + 10]
    sinc = np.where(z != 0, np.sin(z) / z, 1.0)
    print(step, rows.mean(), sinc.mean(), np.divide(1, z, out=np.zeros(40), where=z != 0).max())
