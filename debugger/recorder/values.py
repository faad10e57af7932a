"""What the recorder knows of a framework's tensors. Nothing here keeps a tensor alive."""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from eagerdbg.blame import Blames
from eagerdbg.log.entries import Spec, Stack, Tensor, Text
from eagerdbg.log.layout import NONFINITE, Role

# Flags of a value beyond those of the format. They are gone by the time it is written.
PENDING = 1 << 8  # Its summary is still on a device.
INHERITS = 1 << 9  # Its summary will be that of the op's first operand.
SUSPECT = NONFINITE | PENDING

_MAX_WINDOWS = 512  # Remembered for one storage. A data set that is read row by row has no end of them.

Window = tuple[int, Hashable]  # A tensor's offset in its storage, and its shape, strides and dtype.
Measure = Callable[[Any], float]


class Storage(weakref.ref[Any]):
    """A weak reference to a framework's buffer, with what is known of its contents."""

    __slots__ = ("blank", "contents", "exposed", "id", "key", "main", "name", "named_from", "others", "place", "role")
    id: int
    key: int  # The id() of the buffer.
    place: tuple[int, Any]  # Its size in bytes, and its device.
    main: "Value | None"  # The first of its current values. Most storages have no other.
    others: dict[Window, "Value"] | None
    contents: tuple["Value", ...]  # The last value that filled it, then the partial writes since.
    blank: int | None  # While part of it is unwritten: a fingerprint of its bytes, or 0 if none could be taken.
    exposed: Stack | None  # Where it was handed to code that can write it unseen.
    role: Role | None
    name: Text | None
    named_from: int  # The id of the first value that bore the name.

    def find(self, window: Window) -> "Value | None":
        """The current value that shows through this window, if it is known."""
        if self.main is not None and self.main.window == window:
            return self.main
        return self.others.get(window) if self.others else None

    def remember(self, value: "Value") -> None:
        if self.main is None or self.main.window == value.window:
            self.main = value
        elif self.others is None or len(self.others) >= _MAX_WINDOWS:
            self.others = {value.window: value}
        else:
            self.others[value.window] = value

    def forget(self) -> None:
        """No value is known to be current any more."""
        self.main = self.others = None


@dataclass(slots=True, eq=False)
class MeasuredSpec(Spec):
    measure: Measure | None  # The quick way to a tensor's norm, if there is one.
    window: Window  # That of the first tensor like this. Most have the same, and share this one.
    covers_storage: bool
    deferred: bool  # Its tensors are summarised on their device.


@dataclass(slots=True, eq=False)
class Value(Tensor):
    """One value of a tensor."""

    spec: MeasuredSpec
    home: Storage
    window: Window
    blames: Blames | None = None

    def disown(self) -> None:
        """Undo all that its storage knows of it."""
        self.home.forget()
        self.home.contents = tuple(other for other in self.home.contents if other is not self)
