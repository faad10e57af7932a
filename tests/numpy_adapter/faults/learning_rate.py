"""Gradient descent on unscaled features diverges."""

import numpy as np

rng = np.random.default_rng(0)
X = rng.normal(size=(100, 3)) * [1, 30, 5]
y = X @ [1.0, 2.0, 3.0]
theta = np.zeros(3)
for step in range(200):
    error = X @ theta - y
    cost = (error**2).mean() / 2
    gradient = X.T @ error / len(y)
    theta = theta - 0.1 * gradient  # cause optimizer
    print(f"step {step} cost {cost:.3g}")
