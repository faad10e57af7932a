"""The kernel underflows for an outlier, and the scaling divides by its row."""

import functools

import numpy as np

rng = np.random.default_rng(0)
a, b = rng.normal(size=10), rng.normal(size=10)
a[3] = 12
cost = np.subtract.outer(a, b) ** 2
kernel = functools.partial(np.exp, dtype=np.float64)(-cost / 0.05)
v = np.ones(10)
for step in range(5):
    u = 0.1 / kernel.dot(v)  # cause
    v = 0.1 / np.ndarray.dot(kernel.T, u)
    print(step, max(abs(u * (kernel @ v) - 0.1)), sum(map(np.sum, u[:, None] * kernel * v * cost)))
