"""Small phrases that the explanations share."""

from pathlib import PurePath

from eagerdbg.trace.model import Site, Stack
from eagerdbg.vocabulary import derivative_name

# Common names that a user would not know from their own code.
_SPOKEN = {
    "": "the data",
    "addmm": "linear",
    "check_errors": "a matrix factorisation",
    "copy_slices": "an in-place op",
    "enter": "the data",
    "gather": "indexing",
    "rsub": "sub",
    "set": "the data",
    "weight_norm_interface": "weight_norm",
}


def line_of(stack: Stack) -> str:
    frame = stack.model_frame or stack.user_frame
    return f"{PurePath(frame.file).name}:{frame.line}"


def spoken(name: str) -> str:
    return _SPOKEN.get(name, name)


def op_phrase(site: Site) -> str:
    """`log`, or `the backward pass of sqrt`."""
    if not site.derivative or "AccumulateGrad" in site.derivative:
        return spoken(site.name)
    custom = any(frame.function == "apply" for frame in site.stack.frames[-1:])
    name = site.derivative.removesuffix("Backward") if custom else spoken(derivative_name(site.derivative))
    return f"the backward pass of {name}"


def op_at_line(site: Site) -> str:
    return f"{op_phrase(site)} at {line_of(site.stack)}"


def number(value: float | None) -> str:
    """With all its digits near 1, where the last of them decides."""
    return "?" if value is None else f"{value:.8g}" if 0.999 < abs(value) < 1.001 else f"{value + 0:.4g}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
