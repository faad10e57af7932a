"""Infinity means no edge, and a class with no predictions has its precision replaced."""

import numpy as np

d = np.array([[0, 3, np.inf], [np.inf, 0, 1], [2, np.inf, 0]])
print(d)
for k in range(3):
    d = np.minimum(d, d[:, k, None] + d[k])
precision = np.array([3.0, 0.0]) / np.array([4.0, 0.0])
np.nan_to_num(precision, copy=False)
print(d.mean(), precision)
