"""The clocks, child processes and settings that every benchmark uses."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Container, Mapping
from pathlib import Path
from typing import Any, NamedTuple

HERE = Path(__file__).resolve().parent
PROGRAMS = HERE / "programs"
ONE_THREAD = dict.fromkeys(
    ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"], "1"
)
FINDING, UNKNOWN = 1, 3  # Exit statuses.
LONG_ENOUGH = 5  # Seconds. Noise matters little to work that has taken this long, so it is not repeated.
_MAXRSS_PER_MEGABYTE = 1e6 if sys.platform == "darwin" else 1e6 / 1024


class Settings(NamedTuple):
    folder: Path  # Where generated traces are kept.
    quick: bool = False
    workloads: tuple[str, ...] = ()
    minimalloc: Path | None = None

    @property
    def repeats(self) -> int:
        return 1 if self.quick else 3

    def size(self, full: int) -> int:
        """A hundredth at the quick scale."""
        return max(full // 100, 1) if self.quick else full


class Finished(NamedTuple):
    """A child process that has ended. Of several, `min` gives the fastest."""

    seconds: float
    cpu_seconds: float
    megabytes: float  # The peak of resident memory, with the mapped pages of an index.
    output: str


def wall_time(work: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def cpu_timed(work: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    """The seconds, and the result."""
    start = time.process_time()
    result = work(*arguments)
    return time.process_time() - start, result


def best(repeats: int, measure: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """The least that `measure` returns."""
    start, results = time.perf_counter(), []
    while len(results) < repeats and time.perf_counter() - start < LONG_ENOUGH:
        results.append(measure(*arguments, **options))
    return min(results)


def peak_megabytes(usage: Any) -> float:
    """Of a `resource.struct_rusage`."""
    return usage.ru_maxrss / _MAXRSS_PER_MEGABYTE


def python(
    *words: object, statuses: Container[int] = (0,), environment: Mapping[str, str] = {}, keep_output: bool = True
) -> Finished:
    """Run Python to its end. The child's peak memory is never below the caller's own, which it inherits."""
    command = [sys.executable, *map(str, words)]
    search_path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": search_path, **environment}
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        stdout = output if keep_output else subprocess.DEVNULL
        process = subprocess.Popen(command, stdout=stdout, stderr=errors, env=environment)
        _, ending, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(ending)
        output.seek(0)
        errors.seek(0)
        complaints = errors.read()
        # A crash exits 1, as a finding does, and a recorder that gave up would look fast.
        if process.returncode not in statuses or "Traceback" in complaints or "recording stopped" in complaints:
            raise RuntimeError(f"{' '.join(command)} failed, with status {process.returncode}:\n{complaints}")
        return Finished(seconds, usage.ru_utime + usage.ru_stime, peak_megabytes(usage), output.read())


def command(*words: object, **options: Any) -> Finished:
    return python("-m", "eagerdbg", *words, **options)


def recorded(*words: object, **options: Any) -> Finished:
    """`eagerdbg run`, with a trace that is thrown away."""
    with tempfile.TemporaryDirectory() as trace:
        return command("run", "-o", trace, *words, **options)


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
