"""What a stack says about the op at its end, judging by the PyTorch code that it passes through."""

from typing import NamedTuple

from eagerdbg.log.entries import Frame, Stack
from eagerdbg.log.layout import Owner


class Place(NamedTuple):
    in_backward: bool
    in_data_loader: bool
    in_collective: bool
    in_hook: bool  # The backward pass has called back into code that is not a derivative.
    in_custom_backward: bool


def _is_in(frame: Frame, path: str) -> bool:
    return frame.owner is Owner.FRAMEWORK and f"torch/{path}" in frame.file.replace("\\", "/")


def _starts_backward(frame: Frame) -> bool:
    return _is_in(frame, "autograd/__init__.py") and frame.function in ("backward", "grad")


def _applies_function(frame: Frame) -> bool:
    return _is_in(frame, "autograd/function.py") and frame.function.startswith("apply")


def place_of(stack: Stack) -> Place:
    frames = list(stack.outwards())
    depth = next((depth for depth, frame in enumerate(frames) if _starts_backward(frame)), None)
    called_back = frames[:depth]
    custom = any(map(_applies_function, called_back))
    return Place(
        in_backward=depth is not None,
        in_data_loader=any(_is_in(frame, "utils/data/") for frame in frames),
        in_collective=bool(frames) and _is_in(frames[0], "distributed/distributed_c10d.py"),
        in_hook=not custom and any(frame.owner is not Owner.FRAMEWORK for frame in called_back),
        in_custom_backward=custom,
    )


def is_recomputation(stack: Stack) -> bool:
    """Whether activation checkpointing is running a forward pass again. Ask only when gradients are enabled."""
    for frame in stack.outwards():
        if _starts_backward(frame):
            break
        if _is_in(frame, "utils/checkpoint.py"):
            return True
    return False


def frames_outside_function(stack: Stack) -> tuple[Frame, ...] | None:
    """For an op inside a custom Function's forward: the frames up to the `apply` call, outermost first."""
    frames = list(stack.outwards())
    depth = next((depth for depth, frame in enumerate(frames) if _applies_function(frame)), None)
    return None if depth is None else tuple(reversed(frames[depth:]))
