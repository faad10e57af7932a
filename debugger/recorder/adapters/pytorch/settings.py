"""The settings that can make two runs of one program differ."""

import sys
from contextlib import ExitStack

import torch

from eagerdbg.recorder.adapters.pytorch.backend import dtype_name
from eagerdbg.recorder.recorder import Recorder

_LIBRARIES = ("torch", "torchvision", "transformers", "accelerate", "lightning", "pytorch_lightning", "timm")


def watch_settings(recorder: Recorder, undo: ExitStack) -> None:
    """Programs choose their settings after the import, so look again after the first step and at the end."""

    def note() -> None:
        recorder.settings(current_settings())

    note()
    recorder.after_first_step.append(note)
    undo.callback(note)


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


def _precision(backend: str, op: str) -> str:
    """`tf32`, `bf16` or `ieee`."""
    precision: str = torch._C._get_fp32_precision_getter(backend, op)
    return "ieee" if precision == "none" else precision
