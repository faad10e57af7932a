"""What the engine raises. Each message is one line that names the place and the cause."""

import sys
from traceback import StackSummary, extract_stack
from types import FrameType

from eagerdbg.errors import EagerdbgError


class EngineError(EagerdbgError):
    """An ill-formed program, or arguments that do not fit it."""


class BuildError(EngineError):
    """The first op that a builder refused, with the user's file, line and stack at that op."""

    def __init__(self, cause: str, file: str, line: int, stack: StackSummary) -> None:
        super().__init__(cause, file, line, stack)
        self.cause, self.file, self.line, self.stack = cause, file, line, stack

    @classmethod
    def here(cls, cause: str) -> "BuildError":
        frame = user_frame()
        return cls(cause, frame.f_code.co_filename, frame.f_lineno, extract_stack(frame))

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.cause}"


class ComputationNotFound(EngineError):
    """A handle, or a version of one, that the tracker never gave out."""


class GradientError(EngineError):
    """Something that cannot be differentiated."""


class SnapshotError(EngineError):
    """A snapshot that is damaged or contradicts itself."""


class PlanError(EngineError):
    """Buffers or calls that the lifetime planner cannot accept."""


class RuleError(EngineError):
    """An ill-formed rewrite rule."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise EngineError(otherwise)


def user_frame(start: FrameType | None = None) -> FrameType:
    """The innermost frame outside the engine, from `start` or else from the caller's."""
    frame = start or sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("eagerdbg.engine"):
        frame = frame.f_back
    return frame


def user_place() -> str:
    frame = user_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
