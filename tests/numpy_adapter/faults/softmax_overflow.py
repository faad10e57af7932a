"""A softmax that does not subtract the maximum, on unscaled pixels."""

import numpy as np

rng = np.random.default_rng(0)
X, y = rng.uniform(0, 255, (64, 30)), rng.integers(3, size=64)
X[40] *= 400


class Dense:
    def __init__(self, n, m):
        self.W, self.b = rng.normal(size=(n, m)) * 0.01, np.zeros(m)

    def forward(self, x):
        self.x = x
        return x @ self.W + self.b

    def backward(self, upstream, lr):
        down = upstream @ self.W.T
        self.W -= lr * self.x.T @ upstream
        self.b -= lr * upstream.sum(axis=0)
        return down


layers = [Dense(30, 20), Dense(20, 3)]
layers[1].W *= 100
for epoch in range(2):
    for start in range(0, 64, 16):
        out, labels = X[start : start + 16], y[start : start + 16]
        for layer in layers:
            out = layer.forward(out)
        e = np.exp(out)  # cause
        p = e / e.sum(axis=1, keepdims=True)
        p[np.arange(16), labels] -= 1
        for layer in reversed(layers):
            p = layer.backward(p, 1e-8)
    print("epoch", epoch, "done")
