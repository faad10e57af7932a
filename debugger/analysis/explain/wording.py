"""Small phrases that the explanations share."""

from pathlib import PurePath

from eagerdbg.trace.model import Site, Stack
from eagerdbg.vocabulary import derivative_name


def line_of(stack: Stack) -> str:
    frame = stack.model_frame or stack.user_frame
    return f"{PurePath(frame.file).name}:{frame.line}"


def op_phrase(site: Site) -> str:
    """`log`, or `the backward pass of sqrt`."""
    if site.derivative and "AccumulateGrad" not in site.derivative:
        custom = any(frame.function == "apply" for frame in site.stack.frames[-1:])
        return f"the backward pass of {site.derivative.removesuffix('Backward') if custom else derivative_name(site.derivative)}"
    return site.name or "the data"


def number(value: float | None) -> str:
    return "?" if value is None else f"{value:.7g}" if 0.999 < abs(value) < 1.001 else f"{value:.4g}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
