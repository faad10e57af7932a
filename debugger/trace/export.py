"""Writes a run in formats that other tools read."""

import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from eagerdbg.errors import EagerdbgError
from eagerdbg.log.framing import varint
from eagerdbg.text import parse_choice, to_json
from eagerdbg.trace.model import Json
from eagerdbg.trace.trace import Trace

_NO_RANK = -1  # Readers disagree on the name of a NULL partition, and one that misses it reads every rank as text.


def export(traces: Sequence[Trace], output: Path, format: str | None = None) -> Json:
    """What `export --json` prints. The output appears whole or not at all, and never replaces anything."""
    if format is None:
        format = "stream" if output.suffix.lower() == ".pb" else "parquet"
    format = parse_choice("format", format, _WRITERS)
    try:
        one_file = format == "stream" and len(traces) == 1
        if os.path.lexists(output) and (one_file or not output.is_dir() or any(output.iterdir())):
            raise EagerdbgError(f"{output} is in use: choose a new name for the export")
        output.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(prefix=".export-", dir=output.absolute().parent))
        try:
            count = sum(_WRITERS[format](trace, draft, traces) for trace in traces)
            if format == "npy" and not count:
                raise EagerdbgError("the trace keeps no tensor values: record with --mode full-tensor")
            _publish(next(draft.iterdir()) if one_file else draft, output)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    except OSError as error:
        raise EagerdbgError(f"cannot export to {output}: {error.strerror}") from None
    losses = [loss for trace in traces for loss in trace.labelled_losses]
    counted = "tensors" if format == "npy" else "executions"
    return {"path": str(output), "format": format, counted: count, "complete": not losses, "losses": losses}


def _publish(draft: Path, output: Path) -> None:
    if output.is_dir():  # It may be the working directory, which has to stay where it is.
        for each in draft.iterdir():
            each.rename(output / each.name)
    else:
        draft.chmod(0o700 if draft.is_dir() else 0o600)
        draft.rename(output)


def _write_parquet(trace: Trace, folder: Path, run: Sequence[Trace]) -> int:
    from eagerdbg.trace.sql import as_utf8, connect, sql_errors
    from eagerdbg.trace.views import TABLES

    distributed = any(each.rank is not None for each in run)
    unranked = _NO_RANK if distributed else 0
    rank = unranked if trace.rank is None else trace.rank
    with sql_errors(), closing(connect([trace], TABLES, files=True)) as connection:
        for table in TABLES:
            path = folder.absolute() / table / f"rank={rank}" / f"part-{run.index(trace)}.parquet"
            path.parent.mkdir(parents=True, exist_ok=True)
            rows = connection.sql(f"SELECT * EXCLUDE (rank) FROM {table}")
            rows.to_parquet(as_utf8(str(path), "the path of the export"), compression="zstd")
    return len(trace)


def _write_arrays(trace: Trace, folder: Path, run: Sequence[Trace]) -> int:
    """One `.npy` for each kept tensor, and a line about it in `tensors.jsonl`."""
    place, count = folder / trace.process, 0
    place.mkdir(exist_ok=True)
    with (place / "tensors.jsonl").open("w") as listing:
        for number in sorted({kept.tensor for kept in trace.notes.values}):
            if (kept := trace.value(number)) is not None:
                tensor = trace.tensor(number)
                np.save(place / f"t{number}.npy", kept.array, allow_pickle=False)
                facts = {"id": number, "file": f"t{number}.npy", "name": trace.name_of(tensor) or None}
                facts |= {"producer": tensor.producer, "dtype": tensor.spec.dtype, "shape": tensor.spec.shape}
                print(to_json(facts | {"start": kept.start}), file=listing)
                count += 1
    return count


def _write_stream(trace: Trace, folder: Path, run: Sequence[Trace]) -> int:
    count = 0
    with (folder / f"{trace.process or 'main'}.pb").open("xb") as file:
        for segment in trace.segments:
            for event in segment.events("execution"):
                if event.HasField("execution"):
                    event.execution.ClearField("columns")
                    message = event.execution.SerializeToString()
                    file.write(varint(len(message)) + message)
                    count += 1
    return count


_WRITERS: dict[str, Callable[[Trace, Path, Sequence[Trace]], int]] = {
    "parquet": _write_parquet,
    "npy": _write_arrays,
    "stream": _write_stream,
}
