"""The phrases for lines, ops and numbers that all analyses share."""

import math
from collections.abc import Iterable
from pathlib import PurePath

from eagerdbg.trace.model import Frame, Site, Stack
from eagerdbg.vocabulary import derivative_name

UNINITIALISED_FIX = "initialise all of it, or allocate it with zeros"
_LISTED = 5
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
    return line_of_frame(stack.telling_frame)


def line_of_frame(frame: Frame) -> str:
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


def number(value: float) -> str:
    """With all its digits near 1, where the last of them decides."""
    if math.isnan(value):
        return "NaN"
    return f"{value:.8g}" if 0.999 < abs(value) < 1.001 else f"{value + 0:.4g}"  # Adding 0 drops the sign of -0.


def listing(words: Iterable[str]) -> str:
    """The first few distinct ones."""
    distinct = list(dict.fromkeys(words))
    more = f" and {len(distinct) - _LISTED:,} more" if len(distinct) > _LISTED else ""
    return ", ".join(distinct[:_LISTED]) + more
