"""Times `diff` on large traces: equal ones, ones that part halfway, and ones with many ops inserted.

python benchmarks/diffing.py [OPS]

The seconds are CPU time, with both indexes already built.
"""

import argparse
import functools
import tempfile
import time
from pathlib import Path
from unittest import mock

import synthetic

from eagerdbg.analysis.diff import diff, side_by_side
from eagerdbg.log.entries import Detail, Tensor
from eagerdbg.log.layout import CHECKED
from eagerdbg.log.writer import Writer
from eagerdbg.modes import Mode
from eagerdbg.trace.trace import Trace


class WriterWithLogging(Writer):
    """Follows one op in `every` with one of its own, of the same type and line: the hardest to tell apart."""

    def __init__(self, *arguments, every):
        super().__init__(*arguments)
        self.every = every

    def moved(self, index):
        return index + index // self.every

    def add_execution(self, index, time, step, site, arguments, forward, inputs, outputs):
        (result,) = outputs
        result.id *= 2  # The odd ids are for the inserted ops.
        forward = forward and self.moved(forward)
        super().add_execution(self.moved(index), time, step, site, arguments, forward, inputs, outputs)
        if (index + 1) % self.every == 0:
            logged = Tensor(result.id + 1, 1 << 40 | index, result.spec, CHECKED, 9.0 + index, Detail(digest=index + 1))
            super().add_execution(self.moved(index) + 1, time, step, site, arguments, None, outputs, (logged,))

    def add_seen(self, tensor, index, *rest):
        tensor.id *= 2
        super().add_seen(tensor, self.moved(index), *rest)


def write(folder, ops, mode=Mode.FULL_HEALTH, drift=None, every=None):
    writer = functools.partial(WriterWithLogging, every=every) if every else Writer
    with mock.patch.object(synthetic, "Writer", writer):
        return Trace(synthetic.write_trace(folder, ops, mode=mode, drift=drift))


def measure(label, a, b, expected):
    a, b = Trace(a.folder), Trace(b.folder)  # Nothing is left over from the last comparison.
    start = time.process_time()
    found = diff(a, b)
    compared = time.process_time()
    side_by_side(found)
    seconds, rows = compared - start, time.process_time() - compared
    assert found.verdict == expected, found.reason
    per_op = seconds / (len(a) + len(b)) * 1e6
    print(f"{label:32}{len(a):>11,}{len(b):>11,}{seconds:9.2f}{per_op:7.2f}{rows:9.2f}  {found.verdict}", flush=True)


def main(folder, ops):
    print(f"{'':32}{'ops of A':>11}{'ops of B':>11}{'diff s':>9}{'us/op':>7}{'rows s':>9}")
    for size in (ops // 10, ops):
        place = folder / str(size)
        plain = write(place / "plain", size)
        measure("equal", plain, plain, "same")
        measure("parting halfway", plain, write(place / "drift", size, drift=size // 2), "different")
        measure("1 op in 100 inserted", plain, write(place / "few", size, every=100), "same")
        measure("1 op in 3 inserted", plain, write(place / "many", size, every=2), "same")
        measure("the same, parting halfway", plain, write(place / "both", size, drift=size // 2, every=2), "different")
    default = [write(folder / name, ops, Mode.CONCISE_HEALTH, drift) for name, drift in (("a", None), ("b", ops // 2))]
    measure("default mode, parting halfway", *default, "different")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Time the comparison of two large traces.")
    parser.add_argument("ops", type=int, nargs="?", default=1_000_000)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), parser.parse_args().ops)
