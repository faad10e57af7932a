"""Captures the Python stack of an op. Stacks repeat, so each is described once and then found by a cheap key."""

import itertools
import os
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType, FrameType

from eagerdbg.log.entries import Frame, Stack
from eagerdbg.log.layout import Owner

_FRAMEWORKS = {"torch", "numpy", "tensorflow", "keras"}
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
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
    if any(f"{os.sep}{folder}{os.sep}" in path for folder in ("site-packages", "dist-packages")):
        return Owner.LIBRARY
    return Owner.FRAMEWORK if path.startswith(_STANDARD_LIBRARY) else Owner.USER


@dataclass(slots=True, eq=False)
class Scope:
    """A call of a module from a given place, and the stacks seen inside it."""

    outer: Stack | None
    module: str
    known: dict[tuple[int, ...], Stack] = field(default_factory=dict)


class Stacks:
    def __init__(self, floor: FrameType | None = None) -> None:
        # An adapter sets these two: the code through which every module is called, and how to name the module.
        self.module_call: CodeType | None = None
        self.enter_module: Callable[[FrameType, Stack], str] = lambda frame, caller: ""
        self._top = Scope(None, "")
        self._floor = floor
        self._anchor = floor, self._top  # The frame at which a walk ends, and what lies beyond it.
        self._scopes: dict[tuple[Stack, str], Scope] = {}
        self._frames: dict[tuple[str, int, str], Frame] = {}
        self._codes: dict[int, CodeType] = {}  # Keeps the ids in the keys from being reused.
        self._ids = itertools.count(1)

    def capture(self, start: FrameType | None) -> Stack:
        """Walk out only as far as the anchor, or the innermost module call, which remembers the rest."""
        key: list[int] = []
        frame, module_call, (floor, scope) = start, self.module_call, self._anchor
        while frame is not floor and frame is not None:
            code = frame.f_code
            key += (id(code), frame.f_lasti)
            if code is module_call:
                # The frame's own locals are the one place that lives exactly as long as the call.
                scope = frame.f_locals.get(_SCOPE) or self._enter(frame)
                break
            frame = frame.f_back
        else:
            if frame is None:  # Another thread's stack does not pass through the anchor.
                scope = self._top
        return scope.known.get(tuple(key)) or self._describe(start, scope, tuple(key))

    def set_floor(self, frame: FrameType | None) -> None:
        """Leave this frame and its callers out of all stacks."""
        self._floor = frame
        self.release()

    def anchor(self, frame: FrameType | None, caller: Stack) -> bool:
        """Take `caller` for the stack out from `frame`, which spares walking it for each op.

        Only the outermost anchor counts. If this is it, the result is true, and `release` has to follow.
        """
        if self._anchor[1] is not self._top:
            return False
        key = caller, caller.module
        self._anchor = frame, self._scopes.get(key) or self._scopes.setdefault(key, Scope(*key))
        return True

    def release(self) -> None:
        self._anchor = self._floor, self._top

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

    def _enter(self, frame: FrameType) -> Scope:
        caller = self.capture(frame.f_back)
        key = caller, self.enter_module(frame, caller)
        scope = self._scopes.get(key) or self._scopes.setdefault(key, Scope(*key))
        frame.f_locals[_SCOPE] = scope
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
