"""A document with no known word has norm 0. The scores are summed one by one, in Python."""

import numpy as np

counts = np.random.default_rng(0).poisson(1.0, size=(12, 9)).astype(float)
counts[7] = 0
unit = counts / np.linalg.norm(counts, axis=1, keepdims=True)  # cause
total = 0.0
for score in unit @ unit[0]:
    total += score
print(f"mean similarity {total / 12}")
