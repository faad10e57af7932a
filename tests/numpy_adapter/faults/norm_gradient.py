"""The hand-written gradient of a distance divides by that distance."""

import numpy as np

rng = np.random.default_rng(0)
points, anchors = rng.normal(size=(10, 2)), rng.normal(size=(10, 2))
points[4] = anchors[4]


def backward(diff, distance):
    return diff / distance[:, None]  # cause backward


for step in range(10):
    diff = points - anchors
    distance = np.linalg.norm(diff, axis=1)
    points -= 0.05 * backward(diff, distance)
    print(f"step {step} loss {distance.mean():.3f}")
