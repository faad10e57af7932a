"""Benchmarks of the engine: `python benchmarks/computing.py [PART ...] [--minimalloc DIR]`.

Times are CPU seconds with one BLAS thread. The exit status is 1 if a target is missed.
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"

import argparse
import csv
import random
import statistics
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np

import eagerdbg
from eagerdbg import engine
from eagerdbg.engine.arena import Buffer, arena_size

Arrays = list[Any]


def timed(work: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    start = time.process_time()
    result = work(*arguments)
    return time.process_time() - start, result


def mlp_problem(widths: list[int], batch: int) -> tuple[Arrays, Any, Any]:
    rng = np.random.default_rng(0)
    weights = []
    for inputs, outputs in pairwise(widths):
        weights += [rng.standard_normal((inputs, outputs), np.float32) / inputs**0.5, np.zeros(outputs, np.float32)]
    return weights, rng.standard_normal((batch, widths[0]), np.float32), rng.integers(widths[-1], size=batch)


def mlp_loss(weights: Arrays, x: Any, labels: Any) -> Any:
    for layer in range(0, len(weights), 2):
        x = (engine.relu(x) if layer else x) @ weights[layer] + weights[layer + 1]
    return engine.cross_entropy(x, labels)


def numpy_steps(weights: Arrays, x: Any, labels: Any) -> Iterator[float]:
    rows = np.arange(len(labels))
    while True:
        inputs = [x]
        for layer in range(0, len(weights) - 2, 2):
            inputs.append(np.maximum(inputs[-1] @ weights[layer] + weights[layer + 1], 0))
        logits = inputs[-1] @ weights[-2] + weights[-1]
        g = np.exp(logits - logits.max(1, keepdims=True))
        g /= g.sum(1, keepdims=True)
        loss = -np.log(g[rows, labels]).mean()
        g[rows, labels] -= 1
        g /= len(labels)
        for layer in range(len(weights) - 2, -1, -2):
            below = inputs[layer // 2]
            weight_gradient, bias_gradient = below.T @ g, g.sum(0)
            if layer:
                g = (g @ weights[layer].T) * (below > 0)
            weights[layer] -= 0.01 * weight_gradient
            weights[layer + 1] -= 0.01 * bias_gradient
        yield float(loss)


def engine_steps(weights: Arrays, x: Any, labels: Any) -> Iterator[float]:
    optimizer = engine.SGD([engine.parameter(each) for each in weights], lr=0.01)
    while True:
        optimizer.zero_grad()
        loss = mlp_loss(optimizer.parameters, x, labels)
        loss.backward()
        optimizer.step()
        yield loss.item()


def torch_steps(weights: Arrays, x: Any, labels: Any) -> Iterator[float]:
    import torch

    parameters = [torch.tensor(each, requires_grad=True) for each in weights]
    optimizer = torch.optim.SGD(parameters, lr=0.01)
    while True:
        optimizer.zero_grad()
        h = torch.from_numpy(x)
        for layer in range(0, len(parameters), 2):
            h = (h.relu() if layer else h) @ parameters[layer] + parameters[layer + 1]
        loss = torch.nn.functional.cross_entropy(h, torch.from_numpy(labels))
        loss.backward()
        optimizer.step()
        yield loss.item()


def training(options: argparse.Namespace) -> bool:
    print("Eager training, median ms per step (target for the mid-sized MLP: 1.3 times NumPy)")
    makers = {"numpy": numpy_steps, "engine": engine_steps} | ({"torch": torch_steps} if options.torch else {})
    # Freeing one large block stops glibc from returning memory after every step, which would slow NumPy's loop most.
    np.empty(30 << 20, np.uint8)
    ratios = []
    for widths, batch in [([784, 512, 512, 10], 128), ([256, 256, 256, 10], 64), ([16, 32, 10], 16)]:
        loops = {name: make(*mlp_problem(widths, batch)) for name, make in makers.items()}
        times: dict[str, list[float]] = {name: [] for name in loops}
        for _ in range(8):  # In turns, so that a busy machine slows all alike.
            losses = []
            for name, loop in loops.items():
                steps = [timed(next, loop) for _ in range(10)]
                times[name] += [seconds for seconds, _ in steps]
                losses.append(steps[-1][1])
            np.testing.assert_allclose(losses, losses[0], rtol=1e-2)
        medians = {name: statistics.median(each) for name, each in times.items()}
        ratios.append(medians["engine"] / medians["numpy"])
        figures = ", ".join(f"{name} {1000 * seconds:.2f}" for name, seconds in medians.items())
        print(f"  {'-'.join(map(str, widths))}, batch {batch}: {figures}; engine/numpy {ratios[-1]:.2f}")
    return ratios[0] <= 1.3


def peak_megabytes(work: Callable[..., Any], *arguments: Any) -> float:
    tracemalloc.start()
    work(*arguments)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def dense_block(weights: Arrays, x: Any, labels: Any) -> Any:
    """Two branches, joined by a concat that the planner can fill in place."""
    wide = engine.concat([engine.tanh(x @ weights[0]), engine.relu(x @ weights[0])], axis=1)
    return engine.cross_entropy(wide[:, ::2] @ weights[-2], labels)


def memory(options: argparse.Namespace) -> bool:
    print("Peak MB of one run, arena and results included. An unplanned run frees each value after its last use.")
    problem = mlp_problem([256, *[512] * 6, 10], batch=2048)
    functions = {"MLP forward": mlp_loss, "MLP gradient": engine.grad(mlp_loss), "concat forward": dense_block}
    for name, function in functions.items():
        tracker = engine.Tracker()
        handle = engine.computation(function, tracker=tracker).build(*problem)
        arguments = (*problem[0], *problem[1:])
        planned, unplanned = (
            peak_megabytes(lambda module, arguments: engine.Executable(module)(*arguments), module, arguments)
            for module in (tracker.lower(handle, engine.Config(planned=each)) for each in (True, False))
        )
        lifetimes = engine.Executable(tracker.lower(handle)).schedules[handle].lifetimes.values()
        total = sum(each.size for each in lifetimes) / 1e6
        print(f"  {name}: planned {planned:.1f}, unplanned {unplanned:.1f}, all buffers with no reuse {total:.1f}")
    return True


def long_program(tracker: engine.Tracker, count: int) -> engine.VersionedHandle:
    builder = engine.Builder(tracker, "long")
    x = total = builder.parameter(0, engine.shape(4))
    one = builder.constant(1, "float32")
    for _ in range(count // 5):
        x = engine.log(one + engine.exp(-x))
        total = total + x
    total.sum()
    return builder.build()


def scaling(options: argparse.Namespace) -> bool:
    print("Microseconds per forward op (target: at 100,000 ops within 1.5 times that at 10,000)")
    matcher = engine.Matcher(engine.make_voters(engine.builtin_rules("unstable") + engine.builtin_rules("algebra")))
    rows = []
    for count in (10_000, 100_000):
        tracker, row = engine.Tracker(), {}
        row["build"], handle = timed(long_program, tracker, count)
        row["differentiate"], _ = timed(engine.differentiate, tracker, handle)
        row["match"], _ = timed(matcher.match, engine.nodes_of(tracker.instructions(handle)))
        row["plan"], executable = timed(engine.Executable, tracker.lower(handle))
        row["run"], _ = timed(executable, np.ones(4, np.float32))
        rows.append({name: 1e6 * seconds / count for name, seconds in row.items()})
        print(f"  {count:,} ops: " + ", ".join(f"{name} {each:.1f}" for name, each in rows[-1].items()))
    return all(rows[1][name] <= 1.5 * rows[0][name] for name in ("build", "differentiate", "match"))


def packed(name: str, buffers: list[Buffer]) -> float:
    seconds, offsets = timed(engine.plan_arena, buffers)
    ratio = arena_size(buffers, offsets) / engine.max_live(buffers)
    print(f"  {name}: {len(buffers):,} buffers, {ratio:.3f} in {seconds:.1f} s")
    return ratio


def recording(options: argparse.Namespace) -> bool:
    print("Training under the recorder in its default mode, ms per step (no target)")
    for widths, batch in [([784, 512, 512, 10], 128), ([16, 32, 10], 16)]:
        loop, steps = engine_steps(*mlp_problem(widths, batch)), 100
        next(loop)
        plain, _ = timed(list, islice(loop, steps))
        with tempfile.TemporaryDirectory() as folder, eagerdbg.record(folder) as running:
            next(loop)
            recorded, _ = timed(list, islice(loop, steps))
        each_op = (recorded - plain) / running.recorder.executions * 1e6
        times = f"plain {plain / steps * 1e3:.2f}, recorded {recorded / steps * 1e3:.2f}"
        print(f"  {widths}: {times}, {recorded / plain:.2f} times, {each_op:.0f} us more for each op")
    return True


def arena(options: argparse.Namespace) -> bool:
    print("Arena size over the most bytes alive at once (target for MiniMalloc's problems: 1.10 on average)")
    chance, count = random.Random(0), 100_000
    for name, lifetime in {
        "short lives": lambda start: chance.randint(1, 50),
        "long lives": lambda start: chance.randint(1, count),
        "training-like": lambda start: 2 * (count - start) if start % 3 else chance.randint(1, 4),
    }.items():
        packed(name, [(start, start + lifetime(start), chance.randint(1, 1 << 20)) for start in range(count)])
    ratios = []
    for path in sorted(options.minimalloc.glob("*.csv")) if options.minimalloc else []:
        rows = csv.DictReader(path.read_text().splitlines())
        ratios.append(packed(path.stem, [(int(row["lower"]), int(row["upper"]), int(row["size"])) for row in rows]))
    print(f"  MiniMalloc mean: {statistics.mean(ratios):.3f}" if ratios else "  MiniMalloc's problems were not given")
    return not ratios or statistics.mean(ratios) <= 1.10


def main() -> int:
    parts = {each.__name__: each for each in (training, recording, memory, scaling, arena)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", type=parts.__getitem__, help=f"any of {', '.join(parts)}; all by default")
    parser.add_argument("--minimalloc", type=Path, help="a folder with the CSV problems of google/minimalloc")
    parser.add_argument("--torch", action="store_true", help="time PyTorch's training too")
    options = parser.parse_args()
    missed = [part.__name__ for part in options.parts or parts.values() if not part(options)]
    print(f"Missed: {', '.join(missed)}" if missed else "Every target was met")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
