"""Elements are stored in an uninitialised table one at a time, and read back in the same way."""

import numpy as np

counts = np.array([[3.0, 1.0], [0.0, 0.0], [2.0, 2.0]])
table = np.empty((3, 2))
for i in range(3):
    for j in range(2):
        table[i, j] = counts[i, j] / counts[i].sum()  # cause
total = 0.0
for i in range(3):
    total = total + table[i, 0]
print(total)
