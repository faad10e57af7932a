"""A recurrent network without clipping, with its states in a dict."""

import numpy as np

rng = np.random.default_rng(0)
Wx, Wh, Wy = rng.normal(size=(8, 1)) * 0.5, rng.normal(size=(8, 8)) * 0.3, rng.normal(size=(1, 8)) * 0.5


def loss_and_gradients(xs):
    hs, loss, errors = {-1: np.zeros((8, 1))}, 0, {}
    for t in range(len(xs) - 1):
        hs[t] = np.maximum(0, np.dot(Wx, xs[t]) + np.dot(Wh, hs[t - 1]))
        errors[t] = np.dot(Wy, hs[t]) - xs[t + 1]
        loss += errors[t][0, 0] ** 2
    dWx, dWh, dWy, dh = np.zeros_like(Wx), np.zeros_like(Wh), np.zeros_like(Wy), 0
    for t in reversed(range(len(xs) - 1)):
        dWy += np.dot(errors[t], hs[t].T)
        dz = (np.dot(Wy.T, errors[t]) + dh) * (hs[t] > 0)
        dWx += dz * xs[t]
        dWh += np.dot(dz, hs[t - 1].T)
        dh = np.dot(Wh.T, dz)
    return loss, dWx, dWh, dWy


n, learning_rate = 0, 0.5
while n < 12:
    loss, *gradients = loss_and_gradients(3 * np.sin(np.arange(12) + n))
    for param, dparam in zip([Wx, Wh, Wy], gradients, strict=True):
        param += -learning_rate * dparam  # cause optimizer
    print("iter", n, "loss", loss)
    n += 1
