"""Stops the program at a fault, or opens the user's debugger in their own frame."""

import builtins
import fnmatch
import inspect
import os
import pkgutil
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from types import FrameType
from typing import Any

import numpy as np

from eagerdbg.errors import StoppedAtFault
from eagerdbg.log.layout import Owner
from eagerdbg.recorder.backend import Backend
from eagerdbg.recorder.events import Execution
from eagerdbg.recorder.options import Condition, Options
from eagerdbg.recorder.stacks import is_ours, owner_of
from eagerdbg.text import warn
from eagerdbg.vocabulary import matching_op_types


@dataclass
class Hit:
    """What the debugger finds under the name `hit`."""

    index: int
    step: int
    op_type: str
    operands: list[Any]
    results: list[Any]


class Breakpoints:
    def __init__(self, options: Options, looking_away: Callable[[], AbstractContextManager[None]]) -> None:
        self._looking_away = looking_away
        self._conditions = [condition for condition in options.break_on if not condition.fault]
        self._stops = options.stop_on_fault
        self._breaks_on_fault = len(self._conditions) < len(options.break_on)
        self.awaits_fault = self._stops or self._breaks_on_fault
        # It explains the trace so far, and gives the faulty op. The layer that can read traces sets it.
        self.examine_fault: Callable[[], Hit | None] = lambda: None
        self._last_steps: dict[Condition, int] = {}

    @property
    def never_met(self) -> list[str]:
        """The conditions that no op has met, as they are typed."""
        return [_as_typed(condition) for condition in self._conditions if condition not in self._last_steps]

    def after_op(self, execution: Execution, operands: Sequence[Any], results: list[Any], backend: Backend) -> None:
        index, _, step, call = execution[:4]
        for condition in self._conditions:
            # Without a named op, a condition holds for many ops in a row. Once in a step is enough.
            repeats = condition.op is None and self._last_steps.get(condition) == step
            if not repeats and _holds(condition, execution, results, backend):
                self._last_steps[condition] = step
                warn(f"break at #{index} {call.site.op_type} in step {step}")
                if not self._open(Hit(index, step, call.site.op_type, list(operands), results)):
                    self._conditions = [other for other in self._conditions if other is not condition]
                return

    def at_fault(self) -> None:
        self.awaits_fault = False
        if self._breaks_on_fault:
            self._open(self.examine_fault())
        if self._stops:
            raise StoppedAtFault("stopped at the first harmful NaN or infinity")

    def _open(self, hit: Hit | None) -> bool:
        with self._looking_away():
            return _open_debugger(hit)


def _as_typed(condition: Condition) -> str:
    steps = condition.steps
    step = steps and (steps.start if len(steps) == 1 else f"{steps.start}:{steps.stop}")
    parts = {"op": condition.op, "module": condition.module, "step": step, "magnitude": condition.magnitude}
    return ",".join(f"{name}={value}" for name, value in parts.items() if value is not None)


def _holds(condition: Condition, execution: Execution, results: list[Any], backend: Backend) -> bool:
    _, _, step, call, _, _, values, _ = execution
    module = (call.site.forward_stack or call.site.stack).module
    if condition.steps is not None and step not in condition.steps:
        return False
    if condition.op is not None and not _is_named(call.site.op_type, condition.op):
        return False
    if condition.module is not None and not fnmatch.fnmatchcase(f"{module}.", f"{condition.module}.*"):
        return False
    limit = condition.magnitude
    return limit is None or any(
        _largest(backend.to_numpy(tensor)) >= limit
        for tensor, value in zip(results, values, strict=False)
        if not abs(value.norm) < limit
        and value.spec.dtype.startswith(("float", "bfloat"))  # No element beats the norm.
    )


@cache
def _is_named(op_type: str, typed: str) -> bool:
    return bool(matching_op_types([op_type], typed))


def _largest(array: Any) -> float:
    """Masks are not magnitudes, so only finite elements count."""
    return 0.0 if array is None else float(np.abs(array).max(initial=0, where=np.isfinite(array)))


def _open_debugger(hit: Hit | None) -> bool:
    """Return false if there is nobody to hand over to."""
    frame, name = _users_frame(), os.environ.get("PYTHONBREAKPOINT") or "pdb.set_trace"
    hooked = sys.breakpointhook is not sys.__breakpointhook__  # By an editor or a notebook, which needs no terminal.
    has_terminal = sys.stdin is not None and sys.stdin.isatty()
    if not hooked and (name == "0" or (name.endswith("db.set_trace") and not has_terminal)):
        place = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        warn(f"at {place}, with no terminal for a debugger; the program goes on")
        return False
    warn("`hit.operands` and `hit.results` hold the op's tensors; `continue` goes on")
    vars(builtins)["hit"] = hit
    if not hooked and name == "pdb.set_trace":
        _run_pdb(frame)
    else:
        enter = sys.breakpointhook if hooked else pkgutil.resolve_name(name)
        enter(**({"frame": frame} if "frame" in inspect.signature(enter).parameters else {}))
    # A debugger that stops at the next line needs it a little longer, but must not keep the tensors for good.
    if sys.gettrace() is None:
        vars(builtins).pop("hit", None)
    return True


def _run_pdb(frame: FrameType) -> None:
    """`set_trace` would stop only at the next line, when an update may have run."""
    import pdb

    debugger = pdb.Pdb(nosigint=True)
    debugger.reset()
    callers = [each for each, _ in traceback.walk_stack(frame)]
    debugger.botframe = callers[-1]
    debugger.interaction(frame, None)
    if debugger.quitting:
        raise SystemExit(1)
    stepping = getattr(debugger, "stoplineno", -1) != -1
    if stepping:
        debugger.set_next(frame)
    if stepping or debugger.breaks:
        for each in callers:
            each.f_trace = debugger.trace_dispatch
        sys.settrace(debugger.trace_dispatch)


def _users_frame() -> FrameType:
    frames = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return min(frames, key=lambda frame: Owner.FRAMEWORK + 1 if is_ours(frame) else owner_of(frame))
