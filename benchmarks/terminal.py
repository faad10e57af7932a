"""Drives the real `eagerdbg tui` in a pseudo-terminal, and times each key until its answer arrives. It needs Linux."""

import codecs
import fcntl
import os
import pty
import re
import select
import struct
import subprocess
import sys
import termios
import time
from pathlib import Path

COLUMNS, LINES = 200, 50
PATIENCE = 60  # Seconds.
_ESCAPE = re.compile(r"\x1b\[[0-9;?<>=$]*[A-Za-z]")


class Terminal:
    """`peak_megabytes` is the most memory seen beyond the mapped files."""

    def __init__(self, *traces: Path) -> None:
        self.fd, theirs = pty.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", LINES, COLUMNS, 0, 0))
        environment = {**os.environ, "TERM": "xterm-256color", "COLORTERM": "truecolor", "COLUMNS": "", "LINES": ""}
        self.since, self.output, self.peak_megabytes = time.perf_counter(), "", 0
        self.decoder = codecs.getincrementaldecoder("utf-8")()
        command = [sys.executable, "-m", "eagerdbg", "tui", *traces]
        self.process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment)
        os.close(theirs)

    def _read(self, seconds: float) -> bool:
        ready = bool(select.select([self.fd], [], [], seconds)[0])
        if ready:
            self.output += self.decoder.decode(os.read(self.fd, 1 << 20))
        heap = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())
        self.peak_megabytes = max(self.peak_megabytes, int(heap[1]) * 1024 / 1e6 if heap else 0)
        return ready

    def wait_for(self, pattern: str) -> float:
        """Seconds since the last key, or since the start."""
        while not re.search(pattern, _ESCAPE.sub("", self.output)):
            self.output = self.output[-200:]
            while not self._read(0.01):
                if time.perf_counter() - self.since > PATIENCE:
                    raise TimeoutError(f"the screen never showed {pattern!r}")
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
