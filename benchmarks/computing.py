"""The engine: training, recording, planned memory, long programs and the arena. Times are CPU time on one thread."""

import os

from measuring import ONE_THREAD, Settings, cpu_timed

os.environ.update(ONE_THREAD)  # Before NumPy loads.

import csv
import random
import statistics
import tempfile
import tracemalloc
from collections.abc import Callable, Iterator
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from rows import A_FEW_SECONDS, NEAR_LINEAR, PYTHON, Row, at_most, counts, figures, growth, slowdown

import eagerdbg
from eagerdbg import engine
from eagerdbg.engine.arena import Buffer, arena_size

Arrays = list[Any]
# The widths of an MLP, and its batch.
MID_SIZED, SMALL, TINY = ([784, 512, 512, 10], 128), ([256, 256, 256, 10], 64), ([16, 32, 10], 16)


def measure(settings: Settings) -> Iterator[Row]:
    for part in (training, recording, memory, scaling, arena):
        yield from part(settings)


def mlp_name(widths: list[int], batch: int) -> str:
    return f"MLP {'-'.join(map(str, widths))}, batch {batch}"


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


def training(settings: Settings) -> Iterator[Row]:
    makers = {"NumPy": numpy_steps, "engine": engine_steps, "PyTorch": torch_steps}
    # Freeing one large block stops glibc from returning memory after every step, which would slow NumPy's loop most.
    np.empty(30 << 20, np.uint8)
    for mlp in (MID_SIZED, SMALL, TINY):
        loops = {name: make(*mlp_problem(*mlp)) for name, make in makers.items()}
        times: dict[str, list[float]] = {name: [] for name in loops}
        for _ in range(settings.size(8)):  # In turns, so that a busy machine slows all alike.
            losses = []
            for name, loop in loops.items():
                steps = [cpu_timed(next, loop) for _ in range(10)]
                times[name] += [seconds for seconds, _ in steps]
                losses.append(steps[-1][1])
            np.testing.assert_allclose(losses, losses[0], rtol=1e-2)
        by_hand, ours, pytorch = (1e3 * statistics.median(each) for each in times.values())
        yield Row(
            "engine, training",
            PYTHON,
            mlp_name(*mlp),
            figures(ours, "ms a step"),
            "NumPy by hand / PyTorch",
            figures([by_hand, pytorch], "ms a step"),
            [at_most(ours / by_hand, 1.3, "over NumPy")] if mlp is MID_SIZED else [],
        )


def recording(settings: Settings) -> Iterator[Row]:
    for mlp in (MID_SIZED, TINY):
        loop, steps = engine_steps(*mlp_problem(*mlp)), settings.size(100)
        next(loop)
        plain, _ = cpu_timed(list, islice(loop, steps))
        with tempfile.TemporaryDirectory() as folder, eagerdbg.record(folder) as running:
            next(loop)
            recorded, _ = cpu_timed(list, islice(loop, steps))
        each_op = figures((recorded - plain) / running.recorder.executions * 1e6, "µs an op")
        yield Row("record, engine", PYTHON, mlp_name(*mlp), f"{slowdown(recorded / plain)} (adds {each_op})")


def allocated_megabytes(work: Callable[..., Any], *arguments: Any) -> float:
    tracemalloc.start()
    work(*arguments)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def dense_block(weights: Arrays, x: Any, labels: Any) -> Any:
    """Two branches, joined by a concat that the planner can fill in place."""
    wide = engine.concat([engine.tanh(x @ weights[0]), engine.relu(x @ weights[0])], axis=1)
    return engine.cross_entropy(wide[:, ::2] @ weights[-2], labels)


def memory(settings: Settings) -> Iterator[Row]:
    """The peak of one run, arena and results included."""
    problem = mlp_problem([256, *[512] * 6, 10], batch=settings.size(2048))
    functions = {"MLP forward": mlp_loss, "MLP gradient": engine.grad(mlp_loss), "concat forward": dense_block}
    for name, function in functions.items():
        tracker = engine.Tracker()
        handle = engine.computation(function, tracker=tracker).build(*problem)
        arguments = (*problem[0], *problem[1:])
        planned, unplanned = (
            allocated_megabytes(lambda module, arguments: engine.Executable(module)(*arguments), module, arguments)
            for module in (tracker.lower(handle, engine.Config(planned=each)) for each in (True, False))
        )
        lifetimes = engine.Executable(tracker.lower(handle)).schedules[handle].lifetimes.values()
        total = sum(each.size for each in lifetimes) / 1e6
        peers = "freeing op by op / no reuse", figures([unplanned, total], "MB")
        yield Row("engine, a planned run's peak", PYTHON, name, figures(planned, "MB"), *peers)


def long_program(tracker: engine.Tracker, count: int) -> engine.VersionedHandle:
    builder = engine.Builder(tracker, "long")
    x = total = builder.parameter(0, engine.shape(4))
    one = builder.constant(1, "float32")
    for _ in range(count // 5):
        x = engine.log(one + engine.exp(-x))
        total = total + x
    total.sum()
    return builder.build()


def scaling(settings: Settings) -> Iterator[Row]:
    lengths = [settings.size(10_000), settings.size(100_000)]
    short, long = map(stage_seconds, lengths)
    for stage in short:
        each_op = [1e6 * seconds[stage] / ops for seconds, ops in zip((short, long), lengths, strict=True)]
        targets = [growth([short[stage], long[stage]], NEAR_LINEAR)] if stage not in ("plan", "run") else []
        yield Row(f"engine, {stage}", PYTHON, counts(lengths), figures(each_op, "µs an op"), targets=targets)


def stage_seconds(ops: int) -> dict[str, float]:
    matcher = engine.Matcher(engine.make_voters(engine.builtin_rules("unstable") + engine.builtin_rules("algebra")))
    tracker, seconds = engine.Tracker(), {}
    seconds["build"], handle = cpu_timed(long_program, tracker, ops)
    seconds["differentiate"], _ = cpu_timed(engine.differentiate, tracker, handle)
    seconds["match"], _ = cpu_timed(matcher.match, engine.nodes_of(tracker.instructions(handle)))
    seconds["plan"], executable = cpu_timed(engine.Executable, tracker.lower(handle))
    seconds["run"], _ = cpu_timed(executable, np.ones(4, np.float32))
    return seconds


def arena(settings: Settings) -> Iterator[Row]:
    chance, count = random.Random(0), settings.size(100_000)
    for name, lifetime in {
        "short lives": lambda start: chance.randint(1, 50),
        "long lives": lambda start: chance.randint(1, count),
        "lives as in training": lambda start: 2 * (count - start) if start % 3 else chance.randint(1, 4),
    }.items():
        buffers = [(start, start + lifetime(start), chance.randint(1, 1 << 20)) for start in range(count)]
        yield packed(f"{counts(count, 'buffers')}, {name}", [buffers])
    if settings.minimalloc:
        problems = [*map(read_problem, sorted(settings.minimalloc.glob("*.csv")))][: 1 if settings.quick else None]
        yield packed(f"MiniMalloc, {counts(len(problems), 'problems')}", problems, limit=1.1)


def read_problem(path: Path) -> list[Buffer]:
    rows = csv.DictReader(path.read_text().splitlines())
    return [(int(row["lower"]), int(row["upper"]), int(row["size"])) for row in rows]


def packed(name: str, problems: list[list[Buffer]], limit: float | None = None) -> Row:
    """The mean of the arena's size over the most bytes alive at once, and the longest time."""
    ratios, slowest = [], 0.0
    for buffers in problems:
        seconds, offsets = cpu_timed(engine.plan_arena, buffers)
        ratios.append(arena_size(buffers, offsets) / engine.max_live(buffers))
        slowest = max(slowest, seconds)
    ratio = statistics.mean(ratios)
    targets = [at_most(slowest, A_FEW_SECONDS, unit="s"), *([at_most(ratio, limit)] if limit else [])]
    figure = f"{figures(ratio, 'x the lower bound')} in {figures(slowest, 's')}"
    return Row("engine, plan_arena", PYTHON, name, figure, targets=targets)
