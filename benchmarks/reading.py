"""Times the reading commands on large traces, beside TensorFlow's reader and its NaN monitor.

python benchmarks/reading.py [--keep FOLDER] [--ops 1000000] [--large-ops 10000000]

Each figure is a whole process, start-up included, but for TensorFlow's, which leaves out importing it.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from synthetic import write_trace

REPEATS = 3
GROUP_BY = "SELECT op_type, count(*) FROM executions GROUP BY ALL"
TENSORFLOW = """
import sys, time
from tensorflow.python.debug.lib import debug_events_monitors, debug_events_reader

start = time.perf_counter()
with debug_events_reader.DebugDataReader(sys.argv[1]) as reader:
    monitor = debug_events_monitors.InfNanMonitor(reader)
    reader.update()
    assert monitor.alerts() and reader.num_executions() == int(sys.argv[2])
    print(time.perf_counter() - start)
"""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float  # The peak of resident memory, which counts the mapped pages of the index too.

    def __str__(self) -> str:
        return f"{self.seconds:6.2f} s {self.cpu_seconds:6.2f} s of CPU {self.megabytes:6.0f} MB"


def measure(*words: object, status: int = 0) -> Cost:
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "eagerdbg", *map(str, words)], stdout=subprocess.DEVNULL)
    _, ending, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(ending) != status:
        raise SystemExit(f"eagerdbg {words[0]} did not exit with {status}")
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return Cost(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, megabytes)


def best(*words: object, status: int = 0) -> Cost:
    return min(measure(*words, status=status) for _ in range(REPEATS))


def unindexed_trace(home: Path, ops: int) -> Path:
    folder = home / f"fault-{ops}"
    if not folder.exists():
        write_trace(folder, ops, fault=True)
    shutil.rmtree(folder / "index", ignore_errors=True)
    return folder


def report(label: str, cost: Cost, remark: str = "") -> None:
    print(f"  {label:22}{cost}  {remark}".rstrip(), flush=True)


def beside_tensorflow(trace: Path, ops: int) -> None:
    print(f"{ops:,} ops")
    done = subprocess.run([sys.executable, "-c", TENSORFLOW, trace, str(ops)], capture_output=True, check=True)
    theirs = float(done.stdout)
    print(f"  {'DebugDataReader':22}{theirs:6.2f} s")
    cold, warm = measure("explain", trace, status=1), best("explain", trace, status=1)
    report("explain, no index", cold, f"{theirs / cold.seconds:.0f} times as fast (target: 5)")
    report("explain, indexed", warm, f"{theirs / warm.seconds:.0f} times as fast (target: 20)")
    report("query --json, all", best("query", trace, "--json"))


def at_scale(trace: Path, ops: int) -> None:
    print(f"{ops:,} ops (target once indexed: about 1 s each)")
    report("indexing", measure("info", trace))
    report("info", best("info", trace))
    report("query --op --step", best("query", trace, "--op", "log", "--step", "100:"))
    report("query --where", best("query", trace, "--where", "op = 'log' AND step >= 100"))
    report("sql GROUP BY", best("sql", trace, GROUP_BY))
    report("show", best("show", trace, ops // 2))
    report("explain", best("explain", trace, status=1))


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the reading commands on large traces.")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the traces here, and use them again")
    parser.add_argument("--ops", type=int, default=1_000_000)
    parser.add_argument("--large-ops", type=int, default=10_000_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        home = arguments.keep or Path(scratch)
        beside_tensorflow(unindexed_trace(home, arguments.ops), arguments.ops)
        at_scale(unindexed_trace(home, arguments.large_ops), arguments.large_ops)


if __name__ == "__main__":
    main()
