"""Records the sample traces again: `python sample_traces/regenerate.py [FOLDER]`."""

import os
import shutil
import sys
from pathlib import Path

from eagerdbg.recorder.options import parse_options
from eagerdbg.recorder.recording import Recording

HERE = Path(__file__).resolve().parent

# Trace: its mode, and its program with the arguments.
SAMPLES = {
    "healthy": ("concise-health", "classifier.py"),
    "forward-fault": ("concise-health", "logistic.py"),
    "backward-fault": ("full-tensor", "distances.py"),
    "computation": ("concise-health", "blocks.py"),
    "diverging-a": ("full-health", "classifier.py"),
    "diverging-b": ("full-health", "classifier.py", "--shifted"),
}


def record(trace: Path, mode: str, script: str, *arguments: str) -> None:
    """The script is compiled under its bare name, and this file stays out of the stacks, so no path is recorded."""
    shutil.rmtree(trace, ignore_errors=True)
    sys.argv = [script, *arguments]
    code = compile(Path(script).read_bytes(), script, "exec")
    with Recording(trace, parse_options(mode), script) as recording:
        recording.set_floor(sys._getframe())
        exec(code, {"__name__": "__main__"})
    for file in trace.glob("tfdbg_events.*"):  # Without the time in their names, git sees the same files again.
        file.rename(trace / f"tfdbg_events.0.eagerdbg{file.suffix}")


if __name__ == "__main__":
    home = Path(sys.argv[1]).resolve() if sys.argv[1:] else HERE
    os.chdir(HERE / "programs")
    for name, sample in SAMPLES.items():
        print(name)
        record(home / name, *sample)
