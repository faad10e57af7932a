"""What recording costs a PyTorch program: the time of a training step over that of a plain run.

The *floor* is a dispatch mode that does nothing. A *share* is the time that eagerdbg adds over the time that the peer
adds. DebugMode has stacks, ids and hashes on. The contenders take turns, and each one's best time counts.
"""

import json
from collections.abc import Iterator

from measuring import PROGRAMS, Settings, python, recorded
from programs.workloads import WORKLOADS
from rows import COMMAND, PYTHON, Row, at_most, figures, slowdown

TRAINING = PROGRAMS / "torch_training.py"
WITH_OPTIONS = ("mlp", "cnn", "gpt_small", "gpt_medium")
THROUGH_THE_COMMAND = ("mlp", "gpt_small")
SHARE, FULL_HEALTH_SHARE, SHARE_OF_ANOMALY, OUTSIDE_STEPS, WATCHING, BYTES_AN_OP = 0.1, 0.333, 0.5, 1.02, 1.03, 250


def measure(settings: Settings) -> Iterator[Row]:
    if unknown := set(settings.workloads) - WORKLOADS.keys():
        raise ValueError(f"no workload is called {unknown.pop()}; choose from {', '.join(WORKLOADS)}")
    for name in settings.workloads or WORKLOADS:
        results = race(name, settings)
        step = results["plain"]["step_seconds"]
        times = {contender: result["step_seconds"] / step for contender, result in results.items()}
        yield beside_debug_mode(
            "record", PYTHON, f"{name}, {figures(1e3 * step, 'ms')} a step", times, "default", SHARE
        )
        if "command" in times:
            yield beside_debug_mode("run", COMMAND, name, times, "command", SHARE)
        yield beside_anomaly_detection(name, times)
        size = results["default"]["bytes"] / results["default"]["ops"]
        yield Row("record, size", PYTHON, name, figures(size, "bytes an op"), targets=[at_most(size, BYTES_AN_OP)])
        if name in WITH_OPTIONS:
            yield beside_debug_mode("record, full-health", PYTHON, name, times, "full-health", FULL_HEALTH_SHARE)
            for feature, contender, limit in [
                ("outside --steps", "outside", OUTSIDE_STEPS),
                ("--watch", "watch", WATCHING),
            ]:
                ours = times[contender]
                yield Row(f"record, {feature}", PYTHON, name, slowdown(ours), targets=[at_most(ours, limit)])


def race(name: str, settings: Settings) -> dict[str, dict]:
    """Each contender's best result."""
    contenders = ["plain", "floor", "default", "DebugMode"]
    if name != "stays_nan":  # At which it raises.
        contenders += ["detect_anomaly"]
    if name in WITH_OPTIONS:
        contenders += ["full-health", "outside", "watch"]
    turns, scale = contenders * settings.repeats, settings.size(100) / 100
    lines = python(TRAINING, name, scale, *turns).output.splitlines()
    if name in THROUGH_THE_COMMAND:
        turns += ["command"] * settings.repeats
        lines += [recorded(TRAINING, name, scale).output for _ in range(settings.repeats)]
    results = list(zip(turns, map(json.loads, lines), strict=True))
    if len({result["loss"] for contender, result in results if contender != "DebugMode"}) > 1:  # It takes fewer steps.
        raise RuntimeError(f"a contender changed the loss of {name}: {results}")
    return dict(sorted(results, key=lambda turn: turn[1]["step_seconds"], reverse=True))  # The last of a key stays.


def beside_debug_mode(feature: str, interface: str, name: str, times: dict[str, float], ours: str, limit: float) -> Row:
    share = at_most((times[ours] - 1) / (times["DebugMode"] - 1), limit, "share")
    return Row(feature, interface, name, slowdown(times[ours]), "DebugMode", slowdown(times["DebugMode"]), [share])


def beside_anomaly_detection(name: str, times: dict[str, float]) -> Row:
    """There is no target for `mlp`, nor for `generation`, in which `detect_anomaly` has no backward pass to check."""
    beyond, theirs = times["default"] - times["floor"], times.get("detect_anomaly")
    has_target = theirs and name not in ("mlp", "generation")
    return Row(
        "record, beyond the floor",
        PYTHON,
        f"{name}, floor {slowdown(times['floor'])}",
        f"adds {slowdown(beyond)}",
        "detect_anomaly",
        f"adds {slowdown(theirs - 1)}" if theirs else "raises",
        [at_most(beyond, round(SHARE_OF_ANOMALY * (theirs - 1), 3))] if has_target else [],
    )
