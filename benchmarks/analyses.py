"""Times `lint` and `replay` on a large trace.

python benchmarks/analyses.py [--ops 1000000]

Each figure is a whole process, start-up included, on a trace that is already indexed. The made-up run keeps no values,
so `replay` is timed on a real one: a NumPy program that fails in its last step. No other tool does either job.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from reading import measure
from synthetic import write_trace

OPS_PER_STEP = 8
PROGRAM = """
import numpy as np

weight = np.eye(8, dtype=np.float32)
for step in range({steps}):
    logits = np.full((4, 8), 30 if step == {steps} - 1 else 1, np.float32) @ weight
    p = 1 / (1 + np.exp(-logits))
    loss = np.log(1 - p).mean()
print(loss)
"""


def run(*words: object) -> str:
    command = [sys.executable, "-m", "eagerdbg", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout


def main(ops: int) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        made_up, real, program = write_trace(folder / "made-up", ops), folder / "real", folder / "train.py"
        program.write_text(PROGRAM.format(steps=ops // OPS_PER_STEP))
        run("run", "-o", real, program)
        counts = {trace: json.loads(run("info", trace, "--json"))["executions"] for trace in (made_up, real)}
        if not json.loads(run("replay", real, "--json"))["finite_in_float64"]:
            raise SystemExit("the fault did not replay")
        for name, trace, words, status in [
            ("lint, a transformer", made_up, ["lint"], 1),
            ("lint, a NumPy loop", real, ["lint"], 1),
            ("replay --script", real, ["replay", "--script", folder / "repro.py"], 0),
        ]:
            print(f"{name:22}{counts[trace]:>12,} ops {measure(*words, trace, status=status)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Time lint and replay on a large trace.")
    parser.add_argument("--ops", type=int, default=1_000_000)
    main(parser.parse_args().ops)
