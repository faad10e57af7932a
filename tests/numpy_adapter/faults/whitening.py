"""An eigenvalue that should be 0 is slightly negative."""

from dataclasses import dataclass

import numpy as np


@dataclass
class Report:
    variance: float


base = np.random.default_rng(1).normal(size=(50, 2))
X = base @ np.random.default_rng(2).normal(size=(2, 8))
values, vectors = np.linalg.eigh(np.cov(X, rowvar=False))
scales = np.vectorize(lambda value: 1 / value)(np.sqrt(values))  # cause
print(Report((X @ vectors * scales).var()))
