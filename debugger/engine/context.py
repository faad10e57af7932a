"""What the current thread is in the middle of."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any


class _Context(threading.local):
    taping = True  # Whether eager ops remember how to differentiate themselves.
    phase = "forward"
    module = ""
    forward: object = None  # The observer's token for the op that is being differentiated.
    builder: Any = None  # When set, it takes every op in place of the eager executor.


context = _Context()


@contextmanager
def changed(target: object, **fields: object) -> Iterator[None]:
    before = {name: getattr(target, name) for name in fields}
    try:
        for name, value in fields.items():
            setattr(target, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(target, name, value)


def no_grad() -> AbstractContextManager[None]:
    """No gradient flows through the eager ops in this block, and their operands are not kept."""
    return changed(context, taping=False)


@contextmanager
def scope(name: str) -> Iterator[None]:
    """Gives the ops in this block a module path. Nested scopes join with dots."""
    with changed(context, module=f"{context.module}.{name}" if context.module else name):
        yield
