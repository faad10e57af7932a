"""The peak that `memory` reports, beside that of PyTorch's profiler. `reading` has its speed."""

import itertools
import tempfile
from collections.abc import Iterator
from functools import partial

import torch
from measuring import Settings
from rows import PYTHON, Row, at_most, figures

import eagerdbg
from eagerdbg.analysis.memory import memory

ERROR = 0.05


def distilgpt2(quick):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=1, n_embd=48) if quick else GPT2Config(n_layer=6)
    model, tokens = GPT2LMHeadModel(config), torch.randint(50_000, (2, 128))
    return model, torch.optim.AdamW(model.parameters()), lambda: model(tokens, labels=tokens).loss


def resnet50(quick):
    from transformers import ResNetConfig, ResNetForImageClassification

    sizes = {"depths": [1] * 4, "hidden_sizes": [32] * 4} if quick else {}
    model = ResNetForImageClassification(ResNetConfig(num_labels=1000, **sizes))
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
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        program()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def measure(settings: Settings) -> Iterator[Row]:
    for make in (distilgpt2, resnet50):
        program = partial(train, partial(make, settings.quick))
        theirs = profiler_peak(program)
        with tempfile.TemporaryDirectory() as trace:
            with eagerdbg.record(trace, mode="shape"):
                program()
            ours = memory(eagerdbg.open(trace).trace).main
        arena = figures(ours.plan.nbytes / ours.peak_bytes, "x the peak")
        findings = f"arena {arena}, {len(ours.piles)} piles, {len(ours.pinned)} pinned"
        yield Row(
            "memory, the peak",
            PYTHON,
            make.__name__,
            f"{figures(ours.peak_bytes / 1e6, 'MB')} ({findings})",
            "torch.profiler",
            figures(theirs / 1e6, "MB"),
            [at_most(abs(ours.peak_bytes / theirs - 1), ERROR, "error")],
        )
