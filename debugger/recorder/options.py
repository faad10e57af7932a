"""What to record, as `run` and `eagerdbg.record` take it."""

import math
import re
from dataclasses import dataclass

from eagerdbg.errors import EagerdbgError
from eagerdbg.modes import DEFAULT_MODE, Mode
from eagerdbg.text import parse_steps

MIN_BUDGET = 1 << 20
_CONDITION_HELP = "fault, op=NAME, module=PATH, step=N or magnitude=X"


@dataclass(frozen=True)
class Condition:
    """When to break. Every part that is given has to hold."""

    fault: bool = False
    op: str | None = None
    module: str | None = None
    steps: range | None = None
    magnitude: float | None = None


@dataclass(frozen=True)
class Options:
    mode: Mode = DEFAULT_MODE
    frameworks: str | None = None
    steps: range = range(2**32)
    keep_steps: int | None = None
    budget: int | None = None  # In bytes.
    watch: bool = False
    eager: bool = False
    stop_on_fault: bool = False
    break_on: tuple[Condition, ...] = ()
    defer_on_cpu: bool = False  # Treat the CPU as an accelerator, which lets that path be tested anywhere.

    def records(self, step: int) -> bool:
        return step in self.steps and not self.watch


def parse_options(
    mode: str = DEFAULT_MODE.value,
    framework: str | None = None,
    steps: str | int | None = None,
    every: int | None = None,
    keep_steps: int | None = None,
    budget: str | int | None = None,
    watch: bool = False,
    eager: bool = False,
    stop_on_fault: bool = False,
    break_on: str | list[str] | None = None,
) -> Options:
    for name, count in [("--every", every), ("--keep-steps", keep_steps)]:
        if count is not None and count < 1:
            raise EagerdbgError(f"{name} takes a number of steps from 1 up, not {count}")
    window = range(*parse_steps(":" if steps is None else str(steps)), every or 1)
    if not window:
        raise EagerdbgError(f"--steps {steps} holds no step: the end is excluded")
    if watch and (steps is not None or every or keep_steps):
        raise EagerdbgError("--watch chooses the step to record by itself: leave out --steps, --every and --keep-steps")
    conditions = tuple(map(_condition, [break_on] if isinstance(break_on, str) else break_on or []))
    chosen = Mode.parse(mode)
    if not chosen.checks_health and (
        watch or stop_on_fault or any(each.fault or each.magnitude for each in conditions)
    ):
        raise EagerdbgError(
            f"the {chosen.value} mode does not look at values, so it cannot watch, stop or break for them"
        )
    size = None if budget is None else _size(str(budget))
    return Options(chosen, framework, window, keep_steps, size, watch, eager, stop_on_fault, conditions)


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])i?)?b?", text.strip().lower())
    size = int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " ")) if match else 0
    if size < MIN_BUDGET:
        raise EagerdbgError(f"--budget takes a size of 1M or more, such as 500M or 20G, not {text!r}")
    return size


def _condition(text: str) -> Condition:
    parts = [re.fullmatch(r"\s*(\w+)\s*(?:[=:>]\s*(\S.*?))?\s*", part) for part in text.split(",")]
    given = {part[1].lower(): part[2] for part in parts if part}
    if given == {"fault": None}:
        return Condition(fault=True)
    if not all(parts) or not all(given.values()) or not given.keys() <= {"op", "module", "step", "magnitude"}:
        raise EagerdbgError(f"--break-on takes {_CONDITION_HELP}, not {text!r}")
    steps = range(*parse_steps(given["step"])) if "step" in given else None
    magnitude = _magnitude(given["magnitude"]) if "magnitude" in given else None
    return Condition(False, given.get("op"), given.get("module"), steps, magnitude)


def _magnitude(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise EagerdbgError(f"a magnitude is a positive number such as 1e4, not {text!r}")
