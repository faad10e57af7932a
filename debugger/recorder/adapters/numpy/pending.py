"""What the instrumented code holds between the start of an op and its end."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from eagerdbg.recorder.adapters.numpy.callees import Callee
from eagerdbg.recorder.adapters.numpy.gates import Gate
from eagerdbg.recorder.events import Call
from eagerdbg.recorder.values import Value

if TYPE_CHECKING:
    from eagerdbg.recorder.adapters.numpy.ops import Ops


class Op:
    """An op in progress. It lies on the evaluation stack, so it is dropped unfinished if the op raises."""

    __slots__ = (
        "after", "call", "callee", "copies", "gate", "is_simple", "operands", "ops", "scatters_into", "start", "values",
        "written",
    )  # fmt: skip
    ops: "Ops | None"
    gate: Gate
    callee: Callee
    call: Call
    operands: list[Any]
    values: list[Value]
    written: Sequence[Any]
    copies: Any
    is_simple: bool  # NumPy computes it, from operands that we hold.
    start: int  # The number of executions before it.
    after: Callable[[Any], None] | None
    scatters_into: tuple[Any, Any] | None  # An array that is partly uninitialised, and the index written.

    def done(self, result: Any) -> Any:
        ops, self.ops = self.ops, None
        if ops is not None and ops.recorder.recording:
            try:
                ops.finish(self, result)
            except Exception as error:
                ops.fail(error)
        return result

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.done(None)

    def __del__(self) -> None:
        if self.ops is not None and self.values:
            self.ops.failed.append((self.call, self.values))
