"""What recording costs a NumPy or a TensorFlow program, in CPU time. Each program times its own loop."""

import tempfile
from collections.abc import Callable, Iterator

from measuring import ONE_THREAD, PROGRAMS, Finished, Settings, best, python, recorded
from rows import COMMAND, Row, at_most, figures, slowdown

SHARE_OF_TENSORFLOWS = 0.5


def measure(settings: Settings) -> Iterator[Row]:
    yield from numpy_programs(settings)
    yield from tensorflow_programs(settings)


def loop_seconds(launch: Callable[..., Finished], *words: object) -> list[float]:
    return [float(line) for line in launch(*words, environment=ONE_THREAD).output.splitlines()]


def numpy_programs(settings: Settings) -> Iterator[Row]:
    for name, program, limit in [
        ("MLP, batch 128", (PROGRAMS / "numpy_mlp.py", settings.size(300), 128), 1.5),
        ("MLP, batch 256", (PROGRAMS / "numpy_mlp.py", settings.size(300), 256), 1.5),
        ("Python that touches no array", (PROGRAMS / "no_arrays.py", settings.size(400_000)), 2),
    ]:
        [plain], [ours] = (best(settings.repeats, loop_seconds, launch, *program) for launch in (python, recorded))
        given = f"{name}, {figures(plain, 's')}"
        yield Row("run, NumPy", COMMAND, given, slowdown(ours / plain), targets=[at_most(ours / plain, limit)])


def tensorflow_programs(settings: Settings) -> Iterator[Row]:
    """Importing TensorFlow takes seconds, so the program does the repeating."""
    program = PROGRAMS / "tensorflow_mlp.py", settings.size(100), settings.repeats
    plain_times = loop_seconds(python, *program)
    for mode in ("CONCISE_HEALTH", "FULL_HEALTH"):
        our_times = loop_seconds(recorded, "--mode", mode, *program)
        with tempfile.TemporaryDirectory() as dump:
            their_times = loop_seconds(python, *program, dump, mode)
        for name, plain, ours, theirs in zip(
            ("eager", "tf.function"), plain_times, our_times, their_times, strict=True
        ):
            yield Row(
                f"run, TensorFlow, {mode}",
                COMMAND,
                f"MLP, {name}, {figures(plain, 's')}",
                slowdown(ours / plain),
                "enable_dump_debug_info",
                slowdown(theirs / plain),
                [at_most((ours - plain) / (theirs - plain), SHARE_OF_TENSORFLOWS, "share")],
            )
