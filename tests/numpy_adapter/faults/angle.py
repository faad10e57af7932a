"""A cosine that rounds to just over 1, stored through a tuple of targets."""

import numpy as np

rng = np.random.default_rng(0)
vectors = rng.normal(size=(50, 3))
angles, lengths = np.zeros(50), np.zeros(50)


def measure(a, b):
    return np.arccos(a.dot(b) / (np.linalg.norm(a) * np.linalg.norm(b))), np.linalg.norm(a)  # cause


for i, vector in enumerate(vectors):
    angles[i], lengths[i] = measure(vector, vector * 3)
print("mean angle", np.degrees(angles).mean())
