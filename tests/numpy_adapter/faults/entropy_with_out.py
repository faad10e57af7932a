"""The logarithm is taken in place, on a view."""

import numpy as np

p = np.array([[0.5, 0.5], [1.0, 0.0], [0.2, 0.8]])
logs = p.copy()
np.log(logs[1:], out=logs[1:])  # cause
history = [np.einsum("ij,ij->i", p, logs).mean() for _ in range(20)]
print({"entropy": np.mean(history)})
