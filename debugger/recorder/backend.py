"""What the recorder needs from a framework in order to look at its tensors."""

from collections.abc import Hashable
from typing import Any, Protocol

from numpy.typing import NDArray

from eagerdbg.recorder.values import Measure, Value, Window


class Backend(Protocol):
    """How to look at one framework's tensors. No method may change a tensor or keep one."""

    is_numpy: bool = False

    def locate(self, tensor: Any) -> tuple[Any, Window]:
        """The buffer that it lives in, which must allow weak references, and its window on that buffer."""

    def place(self, buffer: Any) -> tuple[int, Hashable]:
        """The buffer's size in bytes, and its device."""

    def describe(self, tensor: Any) -> tuple[str, tuple[int, ...], tuple[int, ...], int]:
        """Its dtype, shape, strides and element size."""

    def measure_for(self, tensor: Any) -> Measure | None:
        """The fastest way to the norm of a floating tensor laid out like this one, or to a lone element's value."""

    def to_numpy(self, tensor: Any) -> NDArray[Any] | None:
        """Its elements, valid until the program's next op."""

    def flatten(self, tensor: Any) -> NDArray[Any] | None:
        """Its elements in any order and shape. It has just been measured, so nothing needs checking."""
        return self.to_numpy(tensor)

    def may_overlap(self, window: Window, other: Window) -> bool:
        """Whether two windows on one buffer may share an element."""
        return True

    def rebuild(self, buffer: Any, window: Window) -> Any:
        """A tensor for a window that `locate` gave, or None."""

    def fingerprint(self, buffer: Any) -> int:
        """A cheap hash of the buffer's bytes, or 0."""


class Deferral(Protocol):
    """Summarises tensors on a device that would have to be waited for, and fetches the answers in batches."""

    def takes(self, tensor: Any) -> bool:
        """Whether tensors laid out like this one are summarised here."""

    def submit(self, tensor: Any, value: Value) -> None:
        """Begin the summary. The value is PENDING until `settle` fills it in."""

    def settle(self, wait: bool) -> None:
        """Send for the summaries begun so far, and fill in those that have arrived; with `wait`, all of them."""

    def copy(self, tensor: Any) -> Any:
        """A copy on the same device."""
