"""What a program does with a number after reading it out. No op is recorded for that, so only its source can tell."""

import re

from eagerdbg.families import IGNORES_NAN
from eagerdbg.log.layout import Owner
from eagerdbg.trace.model import Stack
from eagerdbg.trace.trace import Trace

_SKIPS_NANS = rf"(?:\b(?:{'|'.join(sorted(IGNORES_NAN))})|(?:~|if not )[\w.]*isnan|\[[\w.]*isfinite)\("
_KEEPS_IT = re.compile(r"\s*(?:\w+\.)*(\w+)(?:\[.*?\])*\s*(?:=(?!=)|\.(?:append|extend)\()")


def line_skips_nans(stack: Stack) -> bool:
    return re.search(_SKIPS_NANS, stack.user_frame.code) is not None


def nans_are_skipped_later(trace: Trace, stack: Stack) -> bool:
    """Whether the value is kept under a name that the same file hands to a function such as `np.nanmean`."""
    frames = [frame for frame in stack.frames if frame.owner is Owner.USER]
    while frames and frames[-1].code.lstrip().startswith("return "):
        frames.pop()
        if frames and re.search(_SKIPS_NANS, frames[-1].code):
            return True
    kept = _KEEPS_IT.match(frames[-1].code) if frames else None
    if kept is None:
        return False
    use = re.compile(rf"{_SKIPS_NANS}[^)]*\b{kept[1]}\b")
    return any(map(use.search, trace.catalog.source(frames[-1].file)))
