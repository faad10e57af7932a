"""Compares the peak that `memory` reports with that of PyTorch's profiler, and times it on a long trace.

python benchmarks/memory.py [peaks] [speed] [--ops 1000000]
"""

import argparse
import itertools
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import eagerdbg
from eagerdbg.analysis.memory import memory


def distilgpt2():
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    model, tokens = GPT2LMHeadModel(GPT2Config(n_layer=6)), torch.randint(50_000, (2, 128))
    return model, torch.optim.AdamW(model.parameters()), lambda: model(tokens, labels=tokens).loss


def resnet50():
    import torch
    from transformers import ResNetConfig, ResNetForImageClassification

    model = ResNetForImageClassification(ResNetConfig(num_labels=1000))
    images, labels = torch.randn(4, 3, 224, 224), torch.randint(1000, (4,))
    return model, torch.optim.SGD(model.parameters(), 0.01, 0.9), lambda: model(images, labels=labels).loss


def train(make):
    """The weights are random, which changes no allocation."""
    model, optimizer, loss = make()
    model.train()
    for _ in range(2):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()


def profiler_peak(program):
    """The most bytes that PyTorch's CPU allocator held, in a run without the recorder."""
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        program()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def peaks(folder, ops):
    print(f"{'model':12}{'profiler':>16}{'eagerdbg':>16}{'ratio':>8}{'arena / peak':>14}{'piles':>7}{'pinned':>7}")
    for make in (distilgpt2, resnet50):
        theirs = profiler_peak(lambda make=make: train(make))
        with eagerdbg.record(folder / make.__name__, mode="shape"):
            train(make)
        ours = memory(eagerdbg.open(folder / make.__name__).trace).main
        ratios = f"{ours.peak_bytes / theirs:8.3f}{ours.plan.nbytes / ours.peak_bytes:14.3f}"
        print(f"{make.__name__:12}{theirs:16,}{ours.peak_bytes:16,}{ratios}{len(ours.piles):7}{len(ours.pinned):7}")


def speed(folder, ops):
    from synthetic import write_trace

    trace = write_trace(folder / "long", ops)
    for index in ("to be built", "ready"):
        before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
        subprocess.run([sys.executable, "-m", "eagerdbg", "memory", trace], check=True, stdout=subprocess.DEVNULL)
        wall, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
        cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        print(f"{ops:,} ops, index {index}: {wall:.2f} s, {cpu:.2f} s of CPU")


if __name__ == "__main__":
    parts = {"speed": speed, "peaks": peaks}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help="speed, peaks, or by default both")
    parser.add_argument("--ops", type=int, default=1_000_000)
    arguments = parser.parse_args()
    if not set(arguments.parts) <= parts.keys():
        parser.error("a part is speed or peaks")
    with tempfile.TemporaryDirectory() as home:
        for name in arguments.parts or parts:
            parts[name](Path(home), arguments.ops)
