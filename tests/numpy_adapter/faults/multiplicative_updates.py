"""Non-negative factorisation of a matrix with an empty column."""

import numpy as np

rng = np.random.default_rng(0)
V = rng.poisson(2.0, (20, 12)).astype(float)
V[:, 5] = 0
W, H = rng.random((20, 3)), rng.random((3, 12))
for step in range(10):
    H *= (W.T @ V) / (W.T @ W @ H)  # cause
    W *= (V @ H.T) / (W @ H @ H.T)
    print(f"step {step} loss {float(np.linalg.norm(V - W @ H)):.4f}")
