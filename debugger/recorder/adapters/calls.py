"""Makes the recorder's calls for an adapter."""

import threading
from collections.abc import Hashable
from typing import Any

from eagerdbg.log.entries import Site, Stack
from eagerdbg.recorder.events import CALL, Call, Execution
from eagerdbg.recorder.recorder import Recorder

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
    return None if execution is None else execution[CALL].site
