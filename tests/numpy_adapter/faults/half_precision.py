"""A sum of squares overflows float16."""

import numpy as np

x = np.random.default_rng(0).normal(0, 40, size=(4, 128)).astype(np.float16)
variance = (x * x).sum(axis=1, keepdims=True)  # cause
scaled = x * np.sqrt(variance) / variance
print(round(scaled.mean(), 3))
