"""numpy_mlp.py STEPS BATCH: trains an MLP in plain NumPy, and prints the CPU seconds of its loop."""

import sys
from itertools import pairwise

import numpy as np
from measuring import cpu_timed

STEPS, BATCH = map(int, sys.argv[1:])
rng = np.random.default_rng(0)
sizes, lr = [784, 512, 256, 10], 0.01
X, y = rng.normal(size=(4096, 784)).astype(np.float32), rng.integers(10, size=4096)
W = [(rng.normal(size=shape) / shape[0] ** 0.5).astype(np.float32) for shape in pairwise(sizes)]
b = [np.zeros(size, np.float32) for size in sizes[1:]]


def work():
    for _ in range(STEPS):
        batch = rng.integers(len(X), size=BATCH)
        activations = [X[batch]]
        for i in range(3):
            z = activations[-1] @ W[i] + b[i]
            activations.append(np.maximum(z, 0) if i < 2 else z)
        e = np.exp(z - z.max(axis=1, keepdims=True))
        delta = e / e.sum(axis=1, keepdims=True)
        loss = -np.log(delta[np.arange(BATCH), y[batch]]).mean()
        delta[np.arange(BATCH), y[batch]] -= 1
        delta /= BATCH
        for i in reversed(range(3)):
            dW, db = activations[i].T @ delta, delta.sum(axis=0)
            if i:
                delta = delta @ W[i].T * (activations[i] > 0)
            W[i] -= lr * dW
            b[i] -= lr * db
    return loss


print(cpu_timed(work)[0])
