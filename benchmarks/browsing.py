"""How fast `eagerdbg tui` answers on a trace of ten million executions, beside a tiny one.

    python benchmarks/browsing.py [--trace FOLDER]

It runs the real command in a 200x50 pseudo-terminal, and times each key until the bytes of its answer arrive.
Without --trace it writes a synthetic trace of about 3 GB to a temporary folder. It needs Linux, for /proc.
"""

import argparse
import codecs
import fcntl
import os
import pty
import re
import select
import statistics
import struct
import subprocess
import sys
import tempfile
import termios
import time
from contextlib import closing
from pathlib import Path

from synthetic import write_trace

from eagerdbg.trace.processes import open_processes

ROWS = r"index +step +phase"
CURSOR = r"▶. +\d+ +\d+ "
VERDICT = r"the cause, link 1"
FILTERS = ["op:log", "phase:backward", "module:blocks.3 step:100:", "nonfinite", "mm", "where num_inputs > 1"]
_ESCAPE = re.compile(r"\x1b\[[0-9;?<>=$]*[A-Za-z]")


class Terminal:
    def __init__(self, trace: Path) -> None:
        self.fd, theirs = pty.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 50, 200, 0, 0))
        environment = {**os.environ, "TERM": "xterm-256color", "COLORTERM": "truecolor", "COLUMNS": "", "LINES": ""}
        self.since, self.output, self.peak_heap = time.perf_counter(), "", 0
        self.decoder = codecs.getincrementaldecoder("utf-8")()
        command = [sys.executable, "-m", "eagerdbg", "tui", str(trace)]
        self.process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment)
        os.close(theirs)

    def _read(self, seconds: float) -> bool:
        ready = bool(select.select([self.fd], [], [], seconds)[0])
        if ready:
            self.output += self.decoder.decode(os.read(self.fd, 1 << 20))
        heap = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())
        self.peak_heap = max(self.peak_heap, int(heap[1]) * 1024 if heap else 0)
        return ready

    def wait_for(self, pattern: str) -> float:
        """Seconds since the last key, or since the start."""
        while not re.search(pattern, _ESCAPE.sub("", self.output)):
            self.output = self.output[-200:]
            while not self._read(0.01):
                if time.perf_counter() - self.since > 60:
                    raise TimeoutError(pattern)
        return time.perf_counter() - self.since

    def press(self, keys: str, pattern: str, settle: float = 0.15) -> float:
        """First wait until the screen has been still for a moment."""
        while self._read(settle):
            pass
        self.since, self.output = time.perf_counter(), ""
        os.write(self.fd, keys.encode())
        return self.wait_for(pattern)

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        os.close(self.fd)


def first_screen(trace: Path) -> tuple[float, float]:
    with closing(Terminal(trace)) as terminal:
        return terminal.wait_for(ROWS), terminal.wait_for(VERDICT)


def report(name: str, seconds: list[float]) -> None:
    spread = f"  (slowest of {len(seconds)}: {max(seconds) * 1e3:,.0f} ms)" * (len(seconds) > 1)
    print(f"{name:46}{statistics.median(seconds) * 1e3:8,.0f} ms{spread}")


def report_memory(name: str, terminal: Terminal) -> None:
    print(f"{name:46}{terminal.peak_heap / 1e6:8,.0f} MB")


def measure_opening(tiny: Path, large: Path) -> None:
    runs = [(first_screen(tiny), first_screen(large)) for _ in range(5)]
    small, big = ([run[side][0] for run in runs] for side in (0, 1))
    report("first screen, tiny trace", small)
    report("first screen", big)
    print(f"{'  ratio (target: 1.5 at most)':46}{statistics.median(big) / statistics.median(small):8.2f}")
    report("cursor on the cause", [run[1][1] for run in runs])


def measure_keys(large: Path) -> None:
    with closing(Terminal(large)) as terminal:
        terminal.wait_for(VERDICT)
        for name, keys in [("up a line", "k"), ("up a page", "\x1b[5~"), ("first and last row", "gG")]:
            presses = (keys[turn % 2] if keys == "gG" else keys for turn in range(30))
            report(f"key: {name}", [terminal.press(key, CURSOR) for key in presses])
        report("key: up a line, until the op's details show", [terminal.press("k", "#\\d+ aten") for _ in range(30)])
        for text in FILTERS:  # Pasted, so that the time is that of one query.
            terminal.press("/", "filter")
            report(f"filter: {text}", [terminal.press(f"\x1b[200~{text}\x1b[201~", r"of [\d,]+ ops")])
            terminal.press("\x1b", "flow")
        report("the charts of the Steps tab", [terminal.press("3", "activation RMS in step")])
        report("key: a step in the charts", [terminal.press("h", "loss in step") for _ in range(30)])
        report_memory("peak memory beyond the mapped files", terminal)
        terminal.press("8", "Finding the peak")
        terminal.press("2", ROWS, settle=0)
        report("key: a line, while `memory` runs", [terminal.press("k", CURSOR, settle=0.05) for _ in range(20)])
        terminal.press("8", "timeline")
        report_memory("peak memory, with the Memory tab's analysis", terminal)


def measure_unindexed(large: Path) -> None:
    with tempfile.TemporaryDirectory(dir=large.parent) as folder:
        for file in filter(Path.is_file, large.iterdir()):
            os.link(file, Path(folder) / file.name)
        with closing(Terminal(Path(folder))) as terminal:
            start = terminal.since
            report("no index: first rows", [terminal.wait_for(ROWS)])
            presses = [terminal.press("j", CURSOR, settle=0.05) for _ in range(20)]
            report("no index: a key while it indexes", presses)
            terminal.wait_for("press c|inf from|NaN from")
            report("no index: the verdict", [time.perf_counter() - start])
            report_memory("no index: peak memory", terminal)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trace", type=Path, help="one that synthetic.py wrote, with a fault")
    large = parser.parse_args().trace
    with tempfile.TemporaryDirectory() as folder:
        tiny = Path(folder) / "tiny"
        write_trace(tiny, 2_000, fault=True)
        if large is None:
            write_trace(large := Path(folder) / "large", 10_000_000, fault=True)
        print(f"{len(open_processes(large)[0]):,} executions")
        measure_opening(tiny, large)
        measure_keys(large)
        measure_unindexed(large)


if __name__ == "__main__":
    main()
