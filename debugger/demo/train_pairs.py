"""Learns to embed short sequences so that those of one class lie together. It goes to NaN, after a good start."""
# mypy: warn-return-any=False

import numpy as np

from eagerdbg import engine

CLASSES, LENGTH, FEATURES, WIDTH, BATCH = 4, 6, 8, 16, 12
rng = np.random.default_rng(19)

labels = np.arange(400) % CLASSES
patterns = rng.normal(size=(CLASSES, LENGTH, FEATURES))
sequences = (patterns[labels] + rng.normal(size=(len(labels), LENGTH, FEATURES))).astype("float32")

shapes = {"query": (FEATURES, WIDTH), "key": (FEATURES, WIDTH), "value": (FEATURES, WIDTH), "out": (WIDTH, 4)}
weights = {name: engine.parameter(rng.normal(0, 0.3, shape), name, "float32") for name, shape in shapes.items()}
is_past = np.tri(LENGTH, dtype=bool)


def embed(x: engine.Tensor) -> engine.Tensor:
    with engine.scope("attention"):
        scores = (x @ weights["query"]) @ (x @ weights["key"]).transpose(0, 2, 1) / WIDTH**0.5
        scores = engine.where(is_past, scores, -np.inf)
        mixed = engine.softmax(scores, axis=-1) @ (x @ weights["value"])
    with engine.scope("head"):
        return engine.tanh(mixed.mean(axis=1)) @ weights["out"]


def contrastive_loss(a: engine.Tensor, b: engine.Tensor, same: np.ndarray) -> engine.Tensor:
    with engine.scope("loss"):
        distance = ((a - b) ** 2).sum(axis=-1).sqrt()
        return engine.where(same, distance, engine.relu(2 - distance)).mean()


optimizer = engine.Adam(weights, lr=0.02)
for step in range(21):
    left, right = rng.integers(len(labels), size=(2, BATCH))
    a, b = engine.tensor(sequences[left]), engine.tensor(sequences[right])
    loss = contrastive_loss(embed(a), embed(b), labels[left] == labels[right])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 4 == 0:
        print(f"step {step:2}  loss {loss.item():.3f}")
