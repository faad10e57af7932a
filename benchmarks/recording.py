"""Training time under eagerdbg and its peers, over that of a plain run, on one CPU thread.

python benchmarks/recording.py [WORKLOAD ...] [--repeats 3] [--options]

`floor` is a dispatch mode that does nothing. `share` is the time that eagerdbg adds over the time that DebugMode adds,
with stacks, ids and hashes on; the target is 0.1. `--options` times the other ways of recording too. Each contender
runs in a process of its own, in turn, and its best time counts.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch.utils._debug_mode import DebugMode
from torch.utils._python_dispatch import TorchDispatchMode
from workloads import WORKLOADS

RECORDINGS = {"eagerdbg": []}
OPTIONS = {"full-health": ["--mode", "full-health"], "outside --steps": ["--steps", "999999:"], "--watch": ["--watch"]}


class PassThrough(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func._op(*args, **(kwargs or {}))


@contextlib.contextmanager
def debug_mode():
    with DebugMode(record_stack_trace=True, record_ids=True), DebugMode.log_tensor_hashes():
        yield


PEERS = {
    "plain": contextlib.nullcontext,
    "floor": PassThrough,
    "detect_anomaly": lambda: torch.autograd.set_detect_anomaly(True),
    "DebugMode": debug_mode,
}


def train(name, peer):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, compute_loss, steps = WORKLOADS[name]()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for count in (2, steps):  # The first round warms up.
        started = time.perf_counter()
        for _ in range(count):
            with PEERS[peer]():
                optimizer.zero_grad()
                loss = compute_loss()
                if loss.requires_grad:
                    loss.backward()
                    optimizer.step()
    print(json.dumps({"seconds": time.perf_counter() - started, "steps": steps, "loss": repr(loss.item())}))


def timed(name, contender):
    """None if the contender cannot finish: `detect_anomaly` raises at a NaN."""
    with tempfile.TemporaryDirectory() as trace:
        options = (RECORDINGS | OPTIONS).get(contender)
        launcher = [] if options is None else ["-m", "eagerdbg", "run", "-o", trace, *options]
        command = [sys.executable, *launcher, __file__, "--train", name, contender if options is None else "plain"]
        done = subprocess.run(command, capture_output=True, text=True, check=options is not None)
        if done.returncode:
            return None
        result = json.loads(done.stdout)
        if contender == "eagerdbg":
            from eagerdbg import open as open_trace

            size = sum(path.stat().st_size for path in Path(trace).glob("tfdbg*"))
            result["bytes per op"] = size / len(open_trace(trace))
    return result


def measure(name, contenders, repeats):
    rounds = [{contender: timed(name, contender) for contender in contenders} for _ in range(repeats)]
    first = rounds[0]
    assert first["eagerdbg"]["loss"] == first["plain"]["loss"], "recording changed the loss"
    best = {each: min(one[each]["seconds"] for one in rounds) for each in contenders if first[each]}
    ratios = {each: seconds / best["plain"] for each, seconds in best.items()}
    return [
        name,
        f"{1000 * best['plain'] / first['plain']['steps']:.2f}",
        *(f"{ratios[each]:.2f}" if each in ratios else "raises" for each in contenders[1:]),
        f"{(ratios['eagerdbg'] - 1) / (ratios['DebugMode'] - 1):.3f}",
        f"{first['eagerdbg']['bytes per op']:.0f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--options", action="store_true")
    parser.add_argument("--train", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.train:
        return train(*arguments.train)
    contenders = [*PEERS, *RECORDINGS, *(OPTIONS if arguments.options else ())]
    headings = ["workload", "step ms", *contenders[1:], "share", "bytes per op"]
    print("|", " | ".join(headings), "|\n" + "|---" * len(headings) + "|")
    for name in arguments.names or WORKLOADS:
        print("|", " | ".join(measure(name, contenders, arguments.repeats)), "|", flush=True)


if __name__ == "__main__":
    main()
