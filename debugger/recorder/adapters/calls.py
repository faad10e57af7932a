"""Makes the recorder's calls for an adapter, and reads back the executions that it gets for them."""

import threading
from collections.abc import Hashable, Sequence
from typing import Any

from eagerdbg.log.entries import Site, Stack
from eagerdbg.recorder.events import Call, Execution
from eagerdbg.recorder.recorder import Recorder
from eagerdbg.recorder.values import Value

_MAX_CALLS = 1 << 12  # Remembered for one op. An index or a learning rate may be new every time.


class KnownCalls(dict[Hashable, Call]):
    """The calls of one op, by whatever tells them apart, the thread included."""

    def add(self, key: Hashable, call: Call) -> Call:
        if len(self) >= _MAX_CALLS:
            self.clear()
        return self.setdefault(key, call)


def new_call(
    recorder: Recorder,
    op_type: str,
    phase: str,
    stack: Stack,
    arguments: dict[str, Any],
    *,
    forward: Site | None = None,
    derivative: str = "",
    graph_id: str = "",
) -> Call:
    """A call on this thread. A backward op has the site of its `forward` op, and a name for that op's `derivative`."""
    # A second derivative belongs to the same line as the first.
    forward_stack = None if forward is None else forward.forward_stack or forward.stack
    thread = threading.current_thread().name
    return recorder.definitions.call(
        recorder.definitions.site(op_type, phase, stack, forward_stack, derivative, graph_id, thread), arguments
    )


def site_of(execution: Execution | None) -> Site | None:
    if execution is None:
        return None
    _, _, _, call, _, _, _, _ = execution
    return call.site


def results_of(execution: Execution) -> Sequence[Value]:
    _, _, _, _, _, _, results, _ = execution
    return results
