"""The unscaled forward algorithm underflows on a long sequence."""

import numpy as np

rng = np.random.default_rng(0)
A, B = np.array([[0.9, 0.1], [0.2, 0.8]]), rng.dirichlet(np.ones(40), size=2)
observed = rng.integers(40, size=300)
alpha = np.empty((300, 2))
alpha[0] = 0.5 * B[:, observed[0]]
for t in range(1, 300):
    alpha[t] = alpha[t - 1] @ A * B[:, observed[t]]
posterior = alpha / alpha.sum(axis=1, keepdims=True)  # cause
print("time in each state", posterior.sum(axis=0))
