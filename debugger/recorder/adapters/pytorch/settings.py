"""The settings that can make two runs of one program differ."""

import sys
from typing import Any

import torch

from eagerdbg.recorder.adapters.pytorch.backend import dtype_name
from eagerdbg.recorder.adapters.pytorch.members import tensors_in
from eagerdbg.recorder.recorder import Recorder

_LIBRARIES = ("torch", "torchvision", "transformers", "accelerate", "lightning", "pytorch_lightning", "timm")


def watch_settings(recorder: Recorder) -> None:
    """Programs choose their settings after the import, so look again after the first step and at the end."""

    def note() -> None:
        recorder.settings(current_settings())

    note()
    recorder.after_first_step.append(note)
    recorder.on_close.append(note)


def current_settings() -> dict[str, object]:
    backends = torch.backends
    settings: dict[str, object] = {
        **{name: getattr(sys.modules[name], "__version__", "") for name in _LIBRARIES if name in sys.modules},
        "cpu capability": backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "default dtype": dtype_name(torch.get_default_dtype()),
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
        "cpu matmul precision": _precision("mkldnn", "matmul"),
    }
    if torch.initial_seed() < 2**32:  # One that the program did not choose is all but sure to be larger.
        settings["seed"] = torch.initial_seed()
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        settings |= {"rank": torch.distributed.get_rank(), "world size": torch.distributed.get_world_size()}
    if torch.cuda.is_initialized():
        settings |= {
            "device model": torch.cuda.get_device_name(),
            "cuda": torch.version.cuda,
            "cuda matmul precision": _precision("cuda", "matmul"),
            "cudnn convolution precision": _precision("cuda", "conv"),
            "cudnn benchmark": backends.cudnn.benchmark,
            "cudnn deterministic": backends.cudnn.deterministic,
        }
    return settings


def optimizer_settings(optimizer: Any) -> dict[str, object]:
    """Those of its first group. The learning rate changes as the run goes, so it is the one that it was built with."""
    group = optimizer.param_groups[0] if optimizer.param_groups else {}
    options = {**group, "lr": getattr(optimizer, "defaults", {}).get("lr")}
    plain = [(name, value) for name, value in options.items() if isinstance(value, int | float | tuple | None)]
    return {f"{type(optimizer).__name__} {name}": value for name, value in plain if not tensors_in(value)}


def _precision(backend: str, op: str) -> str:
    """`tf32`, `bf16` or `ieee`."""
    precision: str = torch._C._get_fp32_precision_getter(backend, op)
    return "ieee" if precision == "none" else precision
