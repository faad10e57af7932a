"""torch_training.py WORKLOAD SCALE [CONTENDER ...]: trains a workload, and prints a line of JSON for each contender.

Each contender gets a forked process, which spares it the seconds of importing PyTorch. With none, it trains in this
process, as a user's script would under `eagerdbg run`.
"""

import contextlib
import json
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch
from measuring import folder_bytes
from torch.utils._debug_mode import DebugMode
from torch.utils._python_dispatch import TorchDispatchMode
from workloads import THREADS, WORKLOADS

import eagerdbg

WARM_UP_STEPS = 2
DEBUG_MODE_SCALE = 0.25  # It is slow, and as it starts afresh in each step, every step costs it the same.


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
RECORDINGS = {
    "default": {},
    "full-health": {"mode": "full-health"},
    "outside": {"steps": "999999:"},
    "watch": {"watch": True},
}


def build(name):
    torch.manual_seed(0)
    model, compute_loss, steps = WORKLOADS[name]()
    return torch.optim.AdamW(model.parameters(), lr=1e-4), compute_loss, steps


def train(name, scale, around_step=contextlib.nullcontext):
    torch.set_num_threads(THREADS.get(name, 1))
    optimizer, compute_loss, steps = build(name)
    steps = max(round(steps * scale), 2)
    for count in (WARM_UP_STEPS, steps):
        started = time.perf_counter()
        for _ in range(count):
            with around_step():
                optimizer.zero_grad()
                loss = compute_loss()
                if loss.requires_grad:
                    loss.backward()
                    optimizer.step()
    return {"step_seconds": (time.perf_counter() - started) / steps, "loss": repr(loss.item())}


def train_recorded(name, scale, options):
    with tempfile.TemporaryDirectory() as trace:
        with eagerdbg.record(trace, **options) as recording:
            result = train(name, scale)
        return result | {"bytes": folder_bytes(Path(trace)), "ops": recording.recorder.executions}


if __name__ == "__main__":
    name, scale, contenders = sys.argv[1], float(sys.argv[2]), sys.argv[3:]
    if not contenders:
        print(json.dumps(train(name, scale)))
        sys.exit()
    torch.set_num_threads(1)  # A pool of threads would not survive the fork.
    build(name)  # For the imports that it sets off.
    for contender in contenders:
        # Forked here and not by a library, whose frames would slow the peers that read the whole stack.
        if child := os.fork():
            os.waitpid(child, 0)
            continue
        try:
            if contender in RECORDINGS:
                result = train_recorded(name, scale, RECORDINGS[contender])
            else:
                result = train(name, scale * (DEBUG_MODE_SCALE if contender == "DebugMode" else 1), PEERS[contender])
            print(json.dumps(result), flush=True)
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(0)
