"""Records ten million ops, and shows that memory stays flat and that `--keep-steps` bounds the disk.

python benchmarks/soak.py [--ops 10000000] [--keep-steps 200]
"""

import argparse
import resource
import tempfile
from pathlib import Path

import torch
from workloads import mlp

import eagerdbg


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", type=int, default=10_000_000)
    parser.add_argument("--keep-steps", type=int, default=200, help="0 keeps everything")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    model, compute_loss, _ = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    print("| ops | peak resident MB | disk MB |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as trace, eagerdbg.record(trace, keep_steps=arguments.keep_steps or None) as run:
        for tenths in (1, 2, 5, 10):
            # Each figure is taken at the end of a segment, where the disk use is at its highest.
            while run.recorder.executions < arguments.ops * tenths // 10:
                for _ in range(arguments.keep_steps or 200):
                    optimizer.zero_grad()
                    compute_loss().backward()
                    optimizer.step()
            run.recorder.drain(flush=True)
            resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
            disk = sum(path.stat().st_size for path in Path(trace).rglob("*") if path.is_file()) / 1e6
            print(f"| {run.recorder.executions:,} | {resident:.1f} | {disk:.1f} |", flush=True)


if __name__ == "__main__":
    main()
