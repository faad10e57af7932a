"""What a stack says about the op at its end, judging by the PyTorch code that it passes through."""

from functools import lru_cache, reduce
from typing import NamedTuple

from eagerdbg.log.entries import Frame, Stack
from eagerdbg.log.layout import Owner


class Place(NamedTuple):
    in_backward: bool = False
    in_data_loader: bool = False
    in_collective: bool = False
    # The rest count from the innermost backward pass inwards, or else from the outermost frame.
    outside_pytorch: bool = False
    in_custom_function: bool = False
    in_checkpoint: bool = False  # In a backward pass with gradients enabled, the forward pass is being run again.

    @property
    def in_hook(self) -> bool:
        """Whether the backward pass has called back into code that is not a derivative."""
        return self.outside_pytorch and not self.in_custom_function


class Places:
    def __init__(self) -> None:
        self._known: dict[Stack | None, Place] = {None: Place()}
        self._entered = lru_cache(maxsize=1 << 12)(_entered)  # Many stacks share each frame.

    def of(self, stack: Stack) -> Place:
        unknown: list[Stack] = []
        link: Stack | None = stack
        while link is not None and link not in self._known:
            unknown.append(link)
            link = link.outer
        place = self._known[link]
        for link in reversed(unknown):
            place = self._known[link] = reduce(self._entered, link.own_frames, place)
        return place


def _entered(place: Place, frame: Frame) -> Place:
    if _starts_backward(frame):
        return Place(in_backward=True, in_data_loader=place.in_data_loader)
    return Place(
        place.in_backward,
        place.in_data_loader or _is_in(frame, "utils/data/"),
        _is_in(frame, "distributed/distributed_c10d.py"),
        place.outside_pytorch or frame.owner is not Owner.FRAMEWORK,
        place.in_custom_function or _applies_function(frame),
        place.in_checkpoint or _is_in(frame, "utils/checkpoint.py"),
    )


def _is_in(frame: Frame, path: str) -> bool:
    return frame.owner is Owner.FRAMEWORK and f"torch/{path}" in frame.file.replace("\\", "/")


def _starts_backward(frame: Frame) -> bool:
    return _is_in(frame, "autograd/__init__.py") and frame.function in ("backward", "grad")


def _applies_function(frame: Frame) -> bool:
    return _is_in(frame, "autograd/function.py") and frame.function.startswith("apply")


def frames_outside_function(stack: Stack) -> tuple[Frame, ...] | None:
    """For an op inside a custom Function's forward: the frames up to the `apply` call, outermost first."""
    frames = list(stack.outwards())
    depth = next((depth for depth, frame in enumerate(frames) if _applies_function(frame)), None)
    return None if depth is None else tuple(reversed(frames[depth:]))
