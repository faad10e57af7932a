"""Captures the Python stack of an op.

Stacks repeat, so they are kept as a tree with one frame in each node. While a function runs, its callers stand still.
Its frame is therefore marked with its place in the tree, and no frame is walked through twice.
"""

import inspect
import itertools
import os
import sys
import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType, FrameType, TracebackType
from typing import Any

from eagerdbg.log.entries import Frame, Stack
from eagerdbg.log.layout import Owner
from eagerdbg.recorder.imports import STANDARD_LIBRARY, is_installed

_FRAMEWORKS = {"torch", "numpy", "tensorflow", "keras", "optree"}
_MODULE_CALL = "__eagerdbg_module_call__"
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_MAX_CALLEES = 1 << 17  # Only code that is generated without end, or a recursion that branches, gets there.

NameModule = Callable[[dict[str, Any], Stack], str]  # From the locals of a module's call, and the caller's stack.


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
class Callee:
    """A function as called from one stack.

    It marks a frame by standing in its `f_trace`, the one place that lives exactly as long as the call and is quick to
    read. Python looks there only while a debugger is on, and then no frame is marked.
    """

    tree: "Stacks"
    code: CodeType  # Held so that its id stays its own.
    caller: Stack
    module: str
    owner: Owner | None  # None for code that is left out, such as our own.
    is_resumable: bool  # A generator's callers change, so its frame is never marked.
    name_module: NameModule | None
    stacks: dict[int, Stack] = field(default_factory=dict)  # By the offset of the instruction that is running.

    def __call__(self, *event: object) -> None:
        """A debugger that starts later finds a trace function that does nothing."""


class Stacks:
    def __init__(self, floor: FrameType | None = None) -> None:
        self.module_calls: dict[int, NameModule] = {}  # By the id of a code object through which modules are called.
        self.relays: set[int] = set()  # The ids of code objects that only pass a call on, and are left out.
        # The stack of the call that this thread works for, if it is one of a framework's own. An adapter sets it.
        self.waiting_caller: Callable[[], Stack | None] = lambda: None
        self._callees: dict[tuple[Stack, Hashable], Callee] = {}
        self._frames: dict[tuple[str, int, str], Frame] = {}
        self._ids = itertools.count(1)
        # All that a framework's own thread has. TensorBoard needs a frame.
        self._root = self.make([self.frame("<no Python code>", 0, "", Owner.FRAMEWORK)])
        self._floor = floor, self._root  # The frame at which a walk ends, and the stack that stands for it.

    def capture(self, frame: FrameType | None) -> Stack:
        if frame is not None:
            callee = frame.f_trace
            if type(callee) is Callee and callee.tree is self:
                return callee.stacks.get(frame.f_lasti) or self._describe(callee, frame)
        return self._walk(frame)

    def _walk(self, frame: FrameType | None) -> Stack:
        """Out to the first frame that is marked, and back in."""
        unmarked = []
        floor, stack = self._floor
        while frame is not floor and frame is not None:
            callee = frame.f_trace
            if callee is not None and type(callee) is Callee and callee.tree is self:
                stack = callee.stacks.get(frame.f_lasti) or self._describe(callee, frame)
                break
            unmarked.append(frame)
            frame = frame.f_back
        if frame is None:  # Another thread's stack does not reach the floor.
            stack = self.waiting_caller() or self._root
        may_mark = sys.gettrace() is None
        while unmarked:
            frame = unmarked.pop()
            callee = self._callees.get((stack, id(frame.f_code))) or self._new_callee(frame, stack)
            if callee.name_module is not None:
                callee = self._enter_module(frame, stack, callee.name_module)
            if may_mark and not callee.is_resumable and frame.f_trace is None:
                frame.f_trace = callee
            stack = callee.stacks.get(frame.f_lasti) or self._describe(callee, frame)
        return stack

    def of_traceback(self, entry: TracebackType) -> Stack:
        theirs = [(frame, line) for frame, line in traceback.walk_tb(entry) if not is_ours(frame)]
        frames = [self.frame(f.f_code.co_filename, line or 0, f.f_code.co_name, owner_of(f)) for f, line in theirs]
        return self.make(frames) if frames else self._root

    def unmark(self) -> None:
        for frame in sys._current_frames().values():
            for each, _ in traceback.walk_stack(frame):
                if type(each.f_trace) is Callee:
                    each.f_trace = None

    def set_floor(self, frame: FrameType | None) -> None:
        """Leave this frame and its callers out of all stacks."""
        self._floor = frame, self._root

    @contextmanager
    def called_from(self, frame: FrameType, caller: Stack) -> Iterator[None]:
        """Take `caller` for the stack out from `frame`."""
        floor, self._floor = self._floor, (frame, caller)
        try:
            yield
        finally:
            self._floor = floor

    def make(self, frames: Sequence[Frame], outer: Stack | None = None, module: str = "") -> Stack:
        return Stack(next(self._ids), outer, tuple(frames), module)

    def frame(self, file: str, line: int, function: str, owner: Owner) -> Frame:
        key = file, line, function
        if key not in self._frames:
            self._frames[key] = Frame(len(self._frames) + 1, file, line, function, owner)
        return self._frames[key]

    def _enter_module(self, frame: FrameType, caller: Stack, name_module: NameModule) -> Callee:
        """The module is named once in each call, even if the frame cannot be marked."""
        variables = frame.f_locals
        callee: Callee | None = variables.get(_MODULE_CALL)
        if callee is None:
            module = name_module(variables, caller)
            callee = self._callees.get((caller, module)) or self._new_callee(frame, caller, module)
            variables[_MODULE_CALL] = callee
        return callee

    def _new_callee(self, frame: FrameType, caller: Stack, module: str | None = None) -> Callee:
        if len(self._callees) >= _MAX_CALLEES:
            self._callees.clear()
        is_left_out = is_ours(frame) or id(frame.f_code) in self.relays
        code, owner = frame.f_code, None if is_left_out else owner_of(frame)
        name_module = self.module_calls.get(id(code)) if module is None else None
        path = caller.module if module is None else module
        callee = Callee(self, code, caller, path, owner, bool(code.co_flags & _RESUMABLE), name_module)
        return self._callees.setdefault((caller, id(code) if module is None else module), callee)

    def _describe(self, callee: Callee, frame: FrameType) -> Stack:
        stack = callee.caller
        if callee.owner is not None:
            own = self.frame(callee.code.co_filename, frame.f_lineno or 0, callee.code.co_name, callee.owner)
            stack = self.make([own], None if stack is self._root else stack, callee.module)
        return callee.stacks.setdefault(frame.f_lasti, stack)
