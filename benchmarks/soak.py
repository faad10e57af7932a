"""Records ten million ops with `keep_steps`, over which memory should stay flat and the disk use bounded."""

import resource
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from measuring import Settings, folder_bytes, peak_megabytes
from programs.workloads import mlp
from rows import PYTHON, Row, counts, figures, growth

import eagerdbg

KEPT_STEPS = 200
MEMORY_GROWTH, DISK_GROWTH = 1.05, 1.1


def measure(settings: Settings) -> Iterator[Row]:
    torch.set_num_threads(1)
    model, compute_loss, _ = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    ops, resident, disk = [], [], []
    with tempfile.TemporaryDirectory() as trace, eagerdbg.record(trace, keep_steps=KEPT_STEPS) as recording:
        for goal in map(settings.size, (1_000_000, 10_000_000)):
            # Each figure is taken at the end of a segment, where the disk use is at its highest.
            while recording.recorder.executions < goal:
                for _ in range(KEPT_STEPS):
                    optimizer.zero_grad()
                    compute_loss().backward()
                    optimizer.step()
            recording.recorder.drain(flush=True)
            ops.append(recording.recorder.executions)
            resident.append(peak_megabytes(resource.getrusage(resource.RUSAGE_SELF)))
            disk.append(folder_bytes(Path(trace)) / 1e6)
    for name, sizes, limit in [("peak memory", resident, MEMORY_GROWTH), ("disk", disk, DISK_GROWTH)]:
        feature, target = f"record, --keep-steps {KEPT_STEPS}: {name}", growth(sizes, limit)
        yield Row(feature, PYTHON, f"mlp, {counts(ops)}", figures(sizes, "MB"), targets=[target])
