"""Saves the trace when the process ends without running its exit handlers."""

import _thread
import faulthandler
import functools
import os
import signal
from collections.abc import Callable
from contextlib import ExitStack

from eagerdbg.recorder.patches import replace_attribute


def on_sigterm(save: Callable[[], None], undo: ExitStack) -> None:
    """Call `save`, then die of the signal, unless the program handles it itself.

    A Python handler would not run while the main thread hangs in a collective, and libraries that chain to the
    previous handler would call it. faulthandler's is in C and unknown to the `signal` module. It wakes a thread.
    """
    if signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL or not hasattr(faulthandler, "register"):
        return
    wake_from, wake = os.pipe()
    os.set_blocking(wake, False)
    faulthandler.register(signal.SIGTERM, wake, all_threads=False)

    def release() -> None:
        if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            faulthandler.unregister(signal.SIGTERM)
        os.close(wake)

    def wait() -> None:
        if not os.read(wake_from, 1):
            os.close(wake_from)
            return
        try:
            save()
        finally:
            faulthandler.unregister(signal.SIGTERM)
            os.kill(os.getpid(), signal.SIGTERM)

    _thread.start_new_thread(wait, ())
    undo.callback(release)


def on_immediate_exit(save: Callable[[], None], undo: ExitStack) -> None:
    """For `os._exit`, which is also how a forked child of multiprocessing ends."""
    original = os._exit

    @functools.wraps(original)
    def exit_now(status: int) -> None:
        try:
            save()
        finally:
            original(status)

    replace_attribute(os, "_exit", exit_now, undo)
