"""What instrumented code calls. It needs no NumPy, which the program may not have imported yet.

Every op still runs in the program's own frame, so warnings, tracebacks and callers' frames stay as they are:

    a + b    becomes    gate.operate("add", a, b).done(pop() + pop()) if gate.awake else a + b

A gate whose code keeps running on plain Python values falls asleep, and then costs one test. All gates wake
when any of them meets an array, or runs for the first time. A gate that has met an array never sleeps.
"""

import math
import operator
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

from eagerdbg.recorder.adapters.numpy.outline import Loop, Outline

if TYPE_CHECKING:
    from eagerdbg.recorder.adapters.numpy.observer import Observer

FIRST_PATIENCE = 200  # Events without an array before a gate first sleeps,
LATER_PATIENCE = 4  # and after it has been woken.


class Unrecorded:
    """Stands for an op that is of no interest, and shows what the code does with one that is."""

    __slots__ = ()

    def done(self, result: Any) -> Any:
        return result

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        pass


UNRECORDED = Unrecorded()  # The observer's answer for arrays that take part in no op.
_NO_ARRAYS = Unrecorded()  # What the code gets when the observer answers None.


class _Operands(threading.local):
    """Hands evaluated operands back to the code, which pops them at once."""

    def __init__(self) -> None:
        stack: list[Any] = []
        self.push, self.pop = stack.extend, stack.pop


class Switchboard:
    """Connects the gates of one recording to its observer."""

    current: ClassVar["Switchboard | None"] = None

    def __init__(self, attach: Callable[[], None]) -> None:
        self.observer: Observer | None = None
        self.outlines: dict[str, Outline] = {}  # By file.
        self.sleepers: list[Gate] = []
        self._attach: Callable[[], None] | None = attach

    def attach_if_ready(self) -> None:
        numpy = sys.modules.get("numpy")
        if self._attach and numpy and not getattr(numpy.__spec__, "_initializing", False):
            attach, self._attach = self._attach, None
            attach()

    def wake(self) -> None:
        sleepers, self.sleepers = self.sleepers, []
        for gate in sleepers:
            gate.awake, gate.patience = True, LATER_PATIENCE

    def close(self) -> None:
        self.observer = self._attach = None


class Gate:
    """Guards one expression or statement."""

    __slots__ = ("awake", "board", "is_new", "loop", "operands", "operators", "patience")
    _OPERANDS = _Operands()

    def __init__(self, board: Switchboard, loop: Loop | None) -> None:
        self.board = board
        self.loop = loop
        self.operands, self.operators = self._OPERANDS, operator
        self.awake = self.is_new = True
        self.patience: float = FIRST_PATIENCE

    def __reduce__(self) -> tuple[Any, ...]:
        """A function that is pickled by value runs plainly wherever it arrives."""
        return type, ("Gate", (), {"awake": False})

    def operate(self, name: str, *operands: Any) -> Any:
        op = self._tell("operator", name, operands)
        self.operands.push(operands[::-1])
        return op

    def update(self, name: str, parameter: str, old: Any, change: Any) -> Any:
        op = self._tell("update", name, parameter, (old, change))
        self.operands.push((change, old))
        return op

    def call(self, forms: tuple[str, ...], /, *parts: Any) -> Any:
        """`parts` are the callee and its arguments. Each argument's form is its keyword, "", "*" or "**"."""
        op = self._tell("call", forms, parts)
        self.operands.push(parts[::-1])
        return op

    def store(self, value: Any, container: Any, key: Any) -> Any:
        op = self._tell("store", container, key, value)
        self.operands.push((key, container, value))
        return op

    def augment(self, *place: Any) -> "Augmentation":
        """`place` is an object whose attribute is assigned, or a container and a key."""
        op = self._tell("operator", "getitem", place) if len(place) == 2 else UNRECORDED
        self.operands.push(place[::-1])
        return Augmentation(self, place, op)

    def target(self, container: Any) -> Any:
        """For an item that is one of several targets: the container, or a stand-in that reports the store."""
        return container if self._tell("notice", container) is _NO_ARRAYS else Target(self, container)

    def note(self, event: str, value: Any = None) -> Any:
        self._tell(event, value)
        return value

    def iterate(self) -> None:
        self._tell("iteration", self.loop)

    def stay_awake(self) -> None:
        self.patience, self.awake = math.inf, True
        if self.board.sleepers:
            self.board.wake()

    def _tell(self, event: str, *details: Any) -> Any:
        board = self.board
        if self.is_new:
            self.is_new = False
            board.attach_if_ready()
            board.wake()
        observer, op = board.observer, None
        if observer is not None:
            try:
                op = getattr(observer, event)(self, *details)
            except Exception as error:
                observer.fail(error)
        self.patience -= 1
        if self.patience < 0 and self.awake:
            self.awake = False
            board.sleepers.append(self)
        return _NO_ARRAYS if op is None else op


class Augmentation:
    """`a[i] += b` or `a.x += b`: a load, an operator and a store, with `a` and `i` evaluated once."""

    __slots__ = ("gate", "old", "op", "place")

    def __init__(self, gate: Gate, place: tuple[Any, ...], op: Any) -> None:
        self.gate, self.place, self.op = gate, place, op

    def loaded(self, old: Any) -> "Augmentation":
        self.old = self.op.done(old)
        return self

    def combine(self, name: str, parameter: str | None, change: Any) -> "Augmentation":
        old, self.old = self.old, None
        container, key = self.place[0], self.place[-1]
        if parameter and (type(container), type(key)) in ((dict, str), (list, int)):
            parameter = f"{parameter.rpartition('[')[0]}[{key!r}]"  # `layers[name]` becomes `layers['w']`.
        self.op = self.gate.update(name, parameter, old, change) if parameter else self.gate.operate(name, old, change)
        return self

    def combined(self, new: Any) -> Any:
        self.op.done(new)
        if len(self.place) == 2:
            return self.gate.store(new, *self.place)
        self.gate.operands.push((*self.place, new))
        return UNRECORDED


class Target:
    def __init__(self, gate: Gate, array: Any) -> None:
        self._gate, self._array = gate, array

    def __setitem__(self, key: Any, value: Any) -> None:
        with self._gate._tell("store", self._array, key, value):
            self._array[key] = value
