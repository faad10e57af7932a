"""A healthy run of a computation that calls another one twice, and of the computations for their gradients."""

import numpy as np

from eagerdbg import engine

rng = np.random.default_rng(0)
inputs = rng.normal(size=(8, 4)).astype("float32")
first, second = (engine.parameter(rng.normal(0, 0.5, (4, 4)), name, "float32") for name in ("first", "second"))


@engine.computation
def block(x, weight):
    return x + engine.tanh(x @ weight)


@engine.computation
def model_loss(x):
    return (block(block(x, first), second) ** 2).mean()


optimizer = engine.SGD([first, second], lr=0.1)
for _ in range(3):
    loss = model_loss(inputs)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"loss {loss.item():.3f}")
