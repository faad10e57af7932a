"""What recording costs a NumPy or a TensorFlow program.

    python benchmarks/frameworks.py [--rounds N] [WORKLOAD ...]

Each workload runs in a process of its own and times its own loop, so start-up is left out. The figure is the best
of the rounds, in CPU seconds. The exit status is 1 if a target is missed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

NUMPY_MLP = """
    import numpy as np

    rng = np.random.default_rng(0)
    sizes, lr = [784, 512, 256, 10], 0.01
    X, y = rng.normal(size=(4096, 784)).astype(np.float32), rng.integers(10, size=4096)
    W = [(rng.normal(size=shape) / shape[0] ** 0.5).astype(np.float32) for shape in zip(sizes, sizes[1:])]
    b = [np.zeros(size, np.float32) for size in sizes[1:]]

    def work():
        for step in range(300):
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
"""

NO_ARRAYS = """
    import numpy as np

    np.zeros(1)

    class Particle:
        def __init__(self, x):
            self.x, self.v = x, 0.0

        def move(self, dt):
            self.v -= self.x * dt
            self.x += self.v * dt

    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    def work():
        total, counts, particle = 0, {}, Particle(1.0)
        for i in range(400_000):
            total += i * i % 7
            word = f"w{i % 1000}".upper()
            counts[word] = counts.get(word, 0) + 1
            particle.move(0.01)
        return fibonacci(27), sum(x * 2 for x in range(400_000)), sorted(counts, key=lambda word: -counts[word])
"""

TENSORFLOW_MLP = """
    import os
    import keras
    import tensorflow as tf

    if "DUMP" in os.environ:
        tf.debugging.experimental.enable_dump_debug_info(os.environ["DUMP"], os.environ["DUMP_MODE"], -1)
    model = keras.Sequential([keras.layers.Dense(width, activation="relu") for width in (128, 128, 10)])
    optimizer, x, y = keras.optimizers.SGD(0.01), tf.random.normal((64, 64)), tf.range(64) % 10

    def train():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x)))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    train()
    if COMPILED:
        train = tf.function(train)
        train()

    def work():
        for _ in range(600 if COMPILED else 100):
            train()
"""

TIMED = """
import time
start = time.process_time()
work()
print(time.process_time() - start)
"""

NUMPY_TARGETS = {
    "numpy-mlp-128": (f"    BATCH = 128{NUMPY_MLP}", 1.5),
    "numpy-mlp-256": (f"    BATCH = 256{NUMPY_MLP}", 1.5),
    "no-arrays": (NO_ARRAYS, 2.0),
}
TENSORFLOW_WORKLOADS = {"tf-eager": False, "tf-function": True}
ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"], "1")


def seconds(source: str, rounds: int, mode: str | None = None, dump_mode: str | None = None) -> float:
    """Plain, recorded by us in `mode`, or recorded by TensorFlow in `dump_mode`."""
    times = []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "workload.py").write_text(source + TIMED)
            recorder = ["-m", "eagerdbg", "run", "--mode", mode, "-o", "trace"] if mode else []
            environment = os.environ | ONE_THREAD | ({"DUMP": "dump", "DUMP_MODE": dump_mode} if dump_mode else {})
            command = [sys.executable, *recorder, "workload.py"]
            done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=True)
            if mode and "recording stopped" in done.stderr:
                raise RuntimeError(done.stderr)
            times.append(float(done.stdout))
    return min(times)


def numpy_meets_target(name: str, rounds: int) -> bool:
    source, target = NUMPY_TARGETS[name]
    plain, recorded = (seconds(textwrap.dedent(source), rounds, mode) for mode in (None, "concise-health"))
    print(f"{name}: plain {plain:.3f} s, recorded {recorded / plain:.2f} times that (target {target})", flush=True)
    return recorded / plain <= target


def tensorflow_meets_target(name: str, rounds: int) -> bool:
    source = f"COMPILED = {TENSORFLOW_WORKLOADS[name]}\n{textwrap.dedent(TENSORFLOW_MLP)}"
    plain, shares = seconds(source, rounds), []
    for mode in ("CONCISE_HEALTH", "FULL_HEALTH"):
        ours, theirs = seconds(source, rounds, mode), seconds(source, rounds, dump_mode=mode)
        shares.append((ours - plain) / (theirs - plain))
        print(
            f"{name}, {mode}: plain {plain:.3f} s, recorded {ours / plain:.2f} times that, enable_dump_debug_info "
            f"{theirs / plain:.2f}; we add {shares[-1]:.2f} of what it adds (target 0.5)",
            flush=True,
        )
    return max(shares) <= 0.5


if __name__ == "__main__":
    checks = dict.fromkeys(NUMPY_TARGETS, numpy_meets_target) | dict.fromkeys(
        TENSORFLOW_WORKLOADS, tensorflow_meets_target
    )
    parser = argparse.ArgumentParser(description="What recording costs a NumPy or a TensorFlow program.")
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(checks))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(checks):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")
    met = [checks[name](name, arguments.rounds) for name in arguments.workloads or checks]
    sys.exit(0 if all(met) else 1)
