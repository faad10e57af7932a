"""The traces that the benchmarks read. Each is made and indexed once, when it is first asked for."""

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from measuring import HERE, PROGRAMS, Settings, command
from synthetic import write_trace

from eagerdbg.modes import DEFAULT_MODE, Mode

TINY, MILLION, TEN_MILLION = 2_000, 1_000_000, 10_000_000


def sample(settings: Settings, name: str) -> Path:
    return _kept(settings.folder / name, lambda folder: shutil.copytree(HERE.parent / "sample_traces" / name, folder))


def faulty(settings: Settings, ops: int) -> Path:
    """A made-up transformer run with a late NaN. It keeps no values."""
    ops = _scaled(settings, ops)
    return _kept(settings.folder / f"faulty-{ops}", lambda folder: write_trace(folder, ops, fault=True))


def healthy(
    settings: Settings, ops: int, mode: Mode = DEFAULT_MODE, parting: bool = False, insert_every: int | None = None
) -> Path:
    """A made-up transformer run. With `parting`, its numbers differ from the plain one's from halfway."""
    ops = _scaled(settings, ops)
    drift = ops // 2 if parting else None
    return _kept(
        settings.folder / f"healthy-{ops}-{mode.value}-{drift}-{insert_every}",
        lambda folder: write_trace(folder, ops, mode=mode, drift=drift, insert_every=insert_every),
    )


def of_program(settings: Settings, name: str, ops: int) -> Path:
    """A real recording of about this many ops, which has values and computations."""
    ops = _scaled(settings, ops)
    return _kept(
        settings.folder / f"{name}-{ops}", lambda folder: command("run", "-o", folder, PROGRAMS / f"{name}.py", ops)
    )


@cache
def length(trace: Path) -> int:
    """Asked of a child process, which keeps this one's peak memory low."""
    return json.loads(command("info", trace, "--json").output)["executions"]


@contextmanager
def unindexed(trace: Path) -> Iterator[Path]:
    """The same log in a folder that has no index."""
    with tempfile.TemporaryDirectory(dir=trace.parent) as folder:
        for file in filter(Path.is_file, trace.iterdir()):
            os.link(file, Path(folder, file.name))
        yield Path(folder)


def _scaled(settings: Settings, ops: int) -> int:
    return max(settings.size(ops), TINY)


def _kept(folder: Path, write: Callable[[Path], object]) -> Path:
    """It gets its name once it is whole, so an interrupted run leaves no half of a trace to be used again."""
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            write(Path(scratch, "trace"))
            Path(scratch, "trace").rename(folder)
        length(folder)  # This indexes it.
    return folder
