"""A large table that is updated row by row, with one row normalised by 0."""

import numpy as np

rng = np.random.default_rng(0)
table = rng.normal(size=(2000, 16))
table[13] = 0
for step in range(30):
    row = table[step]
    table[step] = row / np.sqrt(row @ row)  # cause
    table[step + 100] *= 0.5
print("spread", table[:50].std())
