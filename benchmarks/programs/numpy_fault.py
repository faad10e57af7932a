"""numpy_fault.py OPS: a NumPy loop whose last step takes the log of 0."""

import sys

import numpy as np

OPS_PER_STEP = 9
steps = int(sys.argv[1]) // OPS_PER_STEP
weight = np.eye(8, dtype=np.float32)
for step in range(steps):
    logits = np.full((4, 8), 30 if step == steps - 1 else 1, np.float32) @ weight
    p = 1 / (1 + np.exp(-logits))
    loss = np.log(1 - p).mean()
print(loss)
