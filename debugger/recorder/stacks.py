"""Captures the Python stack of an op. Stacks repeat, so each is described once and then found by a cheap key."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from eagerdbg.log.entries import Frame, Stack
from eagerdbg.log.layout import Owner
from eagerdbg.recorder.imports import STANDARD_LIBRARY, is_installed

_FRAMEWORKS = {"torch", "numpy", "tensorflow", "keras", "optree"}
_SCOPE = "__eagerdbg_scope__"
_MAX_KNOWN_STACKS = 1 << 16  # In one scope. Only code that is generated without end gets there.


def is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] == "eagerdbg"


def owner_of(frame: FrameType) -> Owner:
    module, path = str(frame.f_globals.get("__name__")), frame.f_code.co_filename
    if module in ("__main__", "__mp_main__"):
        return Owner.FRAMEWORK if path.endswith(f"bin{os.sep}eagerdbg") else Owner.USER
    if module.partition(".")[0] in _FRAMEWORKS or path.startswith(("<frozen ", "<eval_with_key>")):
        return Owner.FRAMEWORK
    if is_installed(path):
        return Owner.LIBRARY
    return Owner.FRAMEWORK if path.startswith(STANDARD_LIBRARY) else Owner.USER


@dataclass(slots=True, eq=False)
class Scope:
    """A call of a module from a given place, and the stacks seen inside it."""

    outer: Stack | None
    module: str
    known: dict[tuple[int, ...], Stack] = field(default_factory=dict)
    by_frame: dict[tuple[int, ...], dict[int, Stack]] = field(default_factory=dict)  # Then by the innermost offset.


class Stacks:
    def __init__(self, floor: FrameType | None = None) -> None:
        # By the id of a code object through which modules are called: how to name the module, from that call's locals.
        self.module_calls: dict[int, Callable[[dict[str, Any], Stack], str]] = {}
        self._top = Scope(None, "")
        self._floor = floor
        self._anchor = floor, self._top  # The frame at which a walk ends, and what lies beyond it.
        self._may_hold_frames = False
        self._last: tuple[FrameType | None, dict[int, Stack]] = None, {}
        self._scopes: dict[tuple[Stack, str], Scope] = {}
        self._frames: dict[tuple[str, int, str], Frame] = {}
        self._codes: dict[int, CodeType] = {}  # Keeps the ids in the keys from being reused.
        self._ids = itertools.count(1)

    def capture(self, start: FrameType | None) -> Stack:
        """Walk out only as far as the anchor, or the innermost module call, which remembers the rest."""
        last, by_offset = self._last
        if start is last and start is not None and (stack := by_offset.get(start.f_lasti)):
            return stack
        key: list[int] = []
        frame, module_calls, (floor, scope) = start, self.module_calls, self._anchor
        while frame is not floor and frame is not None:
            code = id(frame.f_code)
            key += (code, frame.f_lasti)
            if code in module_calls:
                # The frame's own locals are the one place that lives exactly as long as the call.
                variables = frame.f_locals
                scope = variables.get(_SCOPE) or self._enter(frame, variables)
                break
            frame = frame.f_back
        else:
            if frame is None:  # Another thread's stack does not pass through the anchor.
                scope = self._top
        stack = scope.known.get(tuple(key)) or self._describe(start, scope, tuple(key))
        if self._may_hold_frames and key and frame is floor:
            offset = key.pop(1)
            self._last = start, scope.by_frame.setdefault(tuple(key), {})
            self._last[1][offset] = stack
        return stack

    def set_floor(self, frame: FrameType | None) -> None:
        """Leave this frame and its callers out of all stacks."""
        self._floor = frame
        self.release()

    def anchor(self, frame: FrameType | None, caller: Stack, hold_frames: bool = False) -> bool:
        """Take `caller` for the stack out from `frame`, which spares walking it for each op.

        With `hold_frames`, further ops from the last op's frame need no walk at all. That keeps the frame's locals
        alive until the next op, so it is for a framework's own code. Only the outermost anchor counts.
        If this is it, the result is true, and `release` has to follow.
        """
        if self._anchor[1] is not self._top:
            return False
        self._may_hold_frames, key = hold_frames, (caller, caller.module)
        self._anchor = frame, self._scopes.get(key) or self._scopes.setdefault(key, Scope(*key))
        return True

    def release(self) -> None:
        self._anchor, self._last, self._may_hold_frames = (self._floor, self._top), (None, {}), False

    @contextmanager
    def called_from(self, frame: FrameType, caller: Stack) -> Iterator[None]:
        anchored = self.anchor(frame, caller)
        try:
            yield
        finally:
            if anchored:
                self.release()

    def make(self, frames: Sequence[Frame], outer: Stack | None = None, module: str = "") -> Stack:
        return Stack(next(self._ids), outer, tuple(frames), module)

    def frame(self, file: str, line: int, function: str, owner: Owner) -> Frame:
        key = file, line, function
        if key not in self._frames:
            self._frames[key] = Frame(len(self._frames) + 1, file, line, function, owner)
        return self._frames[key]

    def _enter(self, frame: FrameType, variables: dict[str, Any]) -> Scope:
        caller = self.capture(frame.f_back)
        key = caller, self.module_calls[id(frame.f_code)](variables, caller)
        scope = self._scopes.get(key) or self._scopes.setdefault(key, Scope(*key))
        variables[_SCOPE] = scope
        return scope

    def _describe(self, frame: FrameType | None, scope: Scope, key: tuple[int, ...]) -> Stack:
        frames = []
        for _ in range(len(key) // 2):
            assert frame is not None
            code = self._codes[id(frame.f_code)] = frame.f_code
            if not is_ours(frame):
                frames.append(self.frame(code.co_filename, frame.f_lineno or 0, code.co_name, owner_of(frame)))
            frame = frame.f_back
        if not frames and scope.outer is None:  # A framework's own thread. TensorBoard needs a frame.
            frames.append(self.frame("<no Python code>", 0, "", Owner.FRAMEWORK))
        if len(scope.known) >= _MAX_KNOWN_STACKS:
            scope.known.clear()
        stack = scope.known[key] = self.make(frames[::-1], scope.outer, scope.module)
        return stack
