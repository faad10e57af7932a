"""One result of a recorded op, with its arguments."""

import re
from dataclasses import dataclass
from typing import Any

from eagerdbg.analysis.lifting.graph import Expr, Graph, Unsupported
from eagerdbg.log.layout import Owner
from eagerdbg.trace.model import Execution, Site, Spec
from eagerdbg.vocabulary import PYTHON_LIBRARIES

_REQUIRED: Any = object()
_OPERATORS = {"wrapped", "__pow__", "__rdiv__", "__rsub__"}  # PyTorch's functions behind `x**y`, `1 / x` and `1 - x`.


def framework_of(op_type: str) -> str:
    """`torch`, `numpy`, `engine` or `tensorflow`, whose op types have no namespace."""
    namespace, dot, _ = op_type.partition(".")
    if namespace in PYTHON_LIBRARIES:
        return "numpy"
    return "engine" if namespace == "engine" else "torch" if dot and namespace != "tensorflow" else "tensorflow"


def is_written_by_hand(site: Site) -> bool:
    """False for the derivatives that a framework supplies, which no user can rewrite."""
    backward = next((frame for frame in reversed(site.own_stack.frames) if frame.function == "backward"), None)
    return not site.derivative or (backward is not None and backward.owner is not Owner.FRAMEWORK)


@dataclass(frozen=True)
class Call:
    graph: Graph
    execution: Execution
    slot: int  # Which of the results. Of an op over lists, the call is one lane, and this is 0.
    arguments: dict[str, Any]  # By parameter name, in order, with an Expr for each tensor.
    operands: list[Expr]
    result: Spec

    @property
    def name(self) -> str:
        return self.execution.site.name

    @property
    def framework(self) -> str:
        return framework_of(self.execution.site.op_type)

    @property
    def is_users(self) -> bool:
        """Whether the user's own code asked for this very op, and not for a library's function that is made of it."""
        stack = self.execution.site.own_stack
        callers = [frame for frame in stack.frames if frame.function not in _OPERATORS]
        # Each of TensorFlow's ops lies behind several functions of its own.
        caller = stack.telling_frame if self.framework == "tensorflow" or not callers else callers[-1]
        return caller.owner is Owner.USER

    def is_called(self, *words: str) -> bool:
        """Whether one of these is a word of the framework's own name, for ops that share a common name."""
        return not set(words).isdisjoint(re.split("[._]", self.execution.site.op_type.lower()))

    def __getitem__(self, position: int) -> Any:
        given = list(self.arguments.values())
        if position >= len(given):
            raise Unsupported(f"the trace lacks argument {position + 1}")
        return given[position]

    @property
    def x(self) -> Expr:
        return self.graph.operand(self[0])

    @property
    def y(self) -> Expr:
        return self.graph.operand(self[1])

    def get(self, names: str, default: Any = _REQUIRED) -> Any:
        """The argument that goes by any of these names, unless it is None."""
        for name in names.split():
            if self.arguments.get(name) is not None:
                return self.arguments[name]
        if default is _REQUIRED:
            raise Unsupported(f"the trace lacks the argument {names.split()[0]}")
        return default

    def refuse(self, names: str) -> None:
        """These arguments change the meaning, in ways that the translation does not follow."""
        for name in names.split():
            if name in self.arguments and self.arguments[name] is not None:
                raise Unsupported(f"the engine has nothing like the argument {name}")

    def apply(self, op: str, /, *operands: Any, **attrs: Any) -> Expr:
        return self.graph.apply(op, *operands, **attrs)
