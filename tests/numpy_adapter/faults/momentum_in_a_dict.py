"""Heavy-ball momentum with a rate that is too high, on parameters kept in a dict."""

import numpy as np

rng = np.random.default_rng(0)
X = rng.normal(size=(64, 6)).astype(np.float32)
y = X[:, :1] * 3
params = {"W1": rng.normal(size=(6, 8)).astype(np.float32), "W2": rng.normal(size=(8, 1)).astype(np.float32)}
velocity = {name: np.zeros_like(value) for name, value in params.items()}
lr = 0.4
for step in range(40):
    h = np.maximum(X @ params["W1"], 0)
    diff = h @ params["W2"] - y
    grads = {"W2": h.T @ diff / 64, "W1": X.T @ (diff @ params["W2"].T * (h > 0)) / 64}
    for name in params:
        velocity[name] = 0.9 * velocity[name] - lr * grads[name]
        params[name] += velocity[name]  # cause optimizer
    print("step %d loss %.3f" % (step, float(np.mean(diff**2))))  # noqa: UP031
