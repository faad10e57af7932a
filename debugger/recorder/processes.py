"""Gives each rank, restart and child process a folder of its own inside one trace."""

import functools
import os
from collections.abc import Callable
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path
from types import ModuleType
from typing import Any

from eagerdbg.errors import EagerdbgError
from eagerdbg.log.fileset import DEFAULT_HOME, claim_numbered_folder
from eagerdbg.recorder.imports import when_imported
from eagerdbg.recorder.patches import replace_attribute

# The variables in which torchrun, Slurm and Open MPI give a process its rank and the number of ranks.
_LAUNCHERS = [
    ("RANK", "WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
]


def launched_rank() -> int | None:
    """This process's rank, if a launcher has started it as one of several."""
    for rank, size in _LAUNCHERS:
        is_job = _number(size) > 1 or (rank == "RANK" and "TORCHELASTIC_RUN_ID" in os.environ)
        if is_job and os.environ.get(rank, "").isdecimal():
            return _number(rank)
    return None


def local_writers() -> int:
    return max(_number("LOCAL_WORLD_SIZE"), 1)


def _number(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0


def default_job_folder(program: str) -> Path:
    """A name on which the ranks agree without talking: they share a job, or at least the launcher's process."""
    job = os.environ.get("SLURM_JOB_ID", "")
    return DEFAULT_HOME / f"{program}-{datetime.now():%Y%m%d}-job{job if job.isdecimal() else os.getppid()}"


def claim_rank_folder(trace: Path, rank: int) -> Path:
    """Other ranks, and earlier starts of this one, may be in the trace already. Nothing else may."""
    try:
        trace.mkdir(parents=True, exist_ok=True)
        if any(not entry.name.startswith(("rank-", "process")) for entry in trace.iterdir()):
            raise EagerdbgError(f"{trace} is in use: choose a new or empty folder for the trace")
        trace.chmod(0o700)
    except OSError as error:
        raise EagerdbgError(f"cannot write a trace to {trace}: {error.strerror}") from None
    return claim_child_folder(trace, rank)


def claim_child_folder(trace: Path, rank: int | None) -> Path:
    return claim_numbered_folder(trace / ("process" if rank is None else f"rank-{rank}"))


class _CalledWhenUnpickled:
    def __init__(self, function: Callable[[], None]) -> None:
        self.function = function

    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        return self.function, ()


def follow_spawns(in_child: Callable[[], None], undo: ExitStack) -> None:
    """A spawned child inherits nothing, so `in_child` travels with the data that multiprocessing sends it first."""

    def patch(spawn: ModuleType) -> None:
        original = spawn.get_preparation_data

        @functools.wraps(original)
        def preparation_data(name: str) -> dict[str, Any]:
            return {**original(name), "eagerdbg": _CalledWhenUnpickled(in_child)}

        replace_attribute(spawn, "get_preparation_data", preparation_data, undo)

    when_imported("multiprocessing.spawn", patch, undo)
