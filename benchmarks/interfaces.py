"""Each reading feature through the command line and Python, on a small trace and on two large ones.

python benchmarks/interfaces.py [--ops 1000000]

The large traces have a tenth of OPS and OPS executions, and are indexed. A command's time includes its start-up. The
last column is how much longer the command takes on the longer trace; the target is at most 12 times.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from synthetic import write_trace

import eagerdbg

SMALL = Path(__file__).parent.parent / "sample_traces" / "backward-fault"
GROUP_BY = "SELECT op_type, count(*) FROM executions GROUP BY ALL"

# The words after the trace, and the same in Python.
FEATURES = {
    "info": ([], lambda run: run.info()),
    "query": (["--op", "log", "--limit", "50"], lambda run: list(run.query(op="log", limit=50))),
    "show": (["100"], lambda run: run.show(100)),
    "sql": ([GROUP_BY], lambda run: list(run.sql(GROUP_BY))),
    "explain": ([], lambda run: run.explain()),
    "replay": ([], lambda run: run.replay()),
    "lint": ([], lambda run: run.lint()),
    "memory": ([], lambda run: run.memory()),
    "diff": (["TRACE"], lambda run: run.diff(run.path)),
}


def best_of_three(action, *arguments):
    times = []
    for _ in range(3):
        started = time.perf_counter()
        action(*arguments)
        times.append(time.perf_counter() - started)
    return min(times)


def python(*words):
    status = subprocess.run([sys.executable, *map(str, words)], capture_output=True).returncode
    assert status in (0, 1, 3), words


def command(name, trace):
    python("-m", "eagerdbg", name, trace, *(trace if word == "TRACE" else word for word in FEATURES[name][0]))


def method(name, trace):
    FEATURES[name][1](eagerdbg.open(trace))


def run_nothing(script):
    with tempfile.TemporaryDirectory() as trace:
        python("-m", "eagerdbg", "run", "-o", trace, script)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ops", type=int, default=1_000_000)
    sizes = [parser.parse_args().ops // 10, parser.parse_args().ops]
    with tempfile.TemporaryDirectory() as scratch:
        traces = [SMALL, *(write_trace(Path(scratch) / str(ops), ops, fault=True) for ops in sizes)]
        counts = [f"{len(eagerdbg.open(trace)):,}" for trace in traces]
        headings = ["seconds", *(f"{way}, {count}" for way in ("command", "Python") for count in counts), "growth"]
        print("|", " | ".join(headings), "|\n" + "|---" * len(headings) + "|")
        for name in FEATURES:
            times = [best_of_three(way, name, trace) for way in (command, method) for trace in traces]
            print(f"| {name} |", " | ".join(f"{each:.2f}" for each in times), f"| {times[2] / times[1]:.1f} |")

        script = Path(scratch) / "nothing.py"
        script.write_text("import torch\n")
        print(f"\npython -c pass: {best_of_three(python, '-c', 'pass'):.2f} s")
        print(f"eagerdbg --help: {best_of_three(python, '-m', 'eagerdbg', '--help'):.2f} s")
        plain, recorded = best_of_three(python, script), best_of_three(run_nothing, script)
        print(f"a script that only imports torch: {plain:.2f} s, and {recorded:.2f} s under run")


if __name__ == "__main__":
    main()
