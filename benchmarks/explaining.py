"""Times `explain` on an indexed trace, as it is and with its columns changed to the cases that are hardest to scan.

python benchmarks/explaining.py [--ops 10000000] [--trace FOLDER]
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from synthetic import write_trace

from eagerdbg.analysis.explain import explain
from eagerdbg.log.layout import CHECKED, NAN, NEG_INF, NONFINITE, WRITTEN, Role
from eagerdbg.trace.trace import Trace


def set_flags(trace, flags):
    """Gives the tensors these flags, and their executions the matching ones."""
    made = trace.tensors["producer"] >= 0
    trace.tensors["flags"], trace.ops["flags"] = flags, flags[made] & NONFINITE


def late_fault(trace):
    """As `write_trace` leaves it."""


def healthy_with_masks(trace):
    set_flags(trace, trace.tensors["flags"] & ~np.uint8(NAN))


def masks_in_every_parameter(trace):
    """Each update passes on the -inf of the one before, and is marked."""
    flags = trace.tensors["flags"] & ~np.uint8(NAN)
    marks, updated = trace.tables["marks"], np.flatnonzero(flags & WRITTEN)
    flags[updated] |= NEG_INF
    flags[trace.tensor_rows(marks["id"][marks["role"] == Role.PARAMETER])] |= NEG_INF
    set_flags(trace, flags)
    indexes = trace.tensors["producer"][updated]
    trace.tables["marks"] = {name: np.full(len(updated), column[0]) for name, column in marks.items()} | {
        "id": trace.tensors["id"][updated],
        "index": indexes + 1,
        "step": trace.ops["step"][indexes],
    }


def nan_for_a_thousand_steps(trace):
    """Nothing is marked but one number read at the end, so the walk starts a thousand steps after the cause."""
    flags = trace.tensors["flags"].copy()
    start = int(trace.ops["step"].searchsorted(max(int(trace.ops["step"][-1]) - 1000, 1)))
    flags[trace.tensors["producer"] >= start] = CHECKED | NAN
    set_flags(trace, flags)
    last = {"id": trace.tensors["id"][-1:], "index": trace.ops["index"][-1:], "role": np.array([Role.READ])}
    trace.tables["marks"] = {name: column[-1:] for name, column in trace.tables["marks"].items()} | last


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ops", type=int, default=10_000_000)
    parser.add_argument("--trace", type=Path, help="one that `synthetic.py --fault` has written")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.trace or write_trace(Path(scratch) / "trace", arguments.ops, fault=True)
        for case in (late_fault, healthy_with_masks, masks_in_every_parameter, nan_for_a_thousand_steps):
            trace = Trace(folder)
            case(trace)
            start = time.process_time()
            explanation = explain(trace)
            seconds = time.process_time() - start
            print(f"{case.__name__:26} {len(trace):,} ops  {seconds:5.2f} s of CPU  {explanation.summary}")


if __name__ == "__main__":
    main()
