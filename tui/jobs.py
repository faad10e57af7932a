"""Runs everything slow away from the thread that draws."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from eagerdbg.errors import EagerdbgError, describe_error

T = TypeVar("T")


class _Job(NamedTuple):
    work: Callable[[], Any]
    done: Callable[[Any], object]
    failed: Callable[[str], object]
    patient: bool


class Jobs:
    """Jobs run one at a time in each lane, and only the newest of a lane gets an answer.

    So a held key never builds a queue. The threads are daemons, unlike Textual's workers, so quitting waits for none.
    """

    def __init__(self, post: Callable[..., object], complain: Callable[[str], object]) -> None:
        self.post = post  # Calls a function on the drawing thread.
        self.crashes: list[Exception] = []
        self._complain = complain
        self._newest: dict[str, _Job] = {}
        self._running: set[str] = set()

    @property
    def idle(self) -> bool:
        return not self._running

    def submit(
        self,
        lane: str,
        work: Callable[[], T],
        done: Callable[[T], object],
        failed: Callable[[str], object] | None = None,
        patient: bool = False,
    ) -> None:
        """A patient job lets the one before it answer too. Without that, a growing run would outdate every answer."""
        self._newest[lane] = _Job(work, done, failed or self._complain, patient)
        self._start(lane)

    def cancel(self, lane: str) -> None:
        self._newest.pop(lane, None)

    def _start(self, lane: str) -> None:
        if lane in self._newest and lane not in self._running:
            self._running.add(lane)
            threading.Thread(target=self._run, args=(lane, self._newest[lane]), name=lane, daemon=True).start()

    def _run(self, lane: str, job: _Job) -> None:
        try:
            self.post(self._finish, lane, job, job.done, job.work())
        except EagerdbgError as error:
            self.post(self._finish, lane, job, job.failed, str(error))
        except Exception as error:  # One view that fails must not take the others with it.
            self.crashes.append(error)
            self.post(self._finish, lane, job, job.failed, f"could not read this: {describe_error(error)}")

    def _finish(self, lane: str, job: _Job, answer: Callable[[Any], object], outcome: Any) -> None:
        self._running.discard(lane)
        newest = self._newest.get(lane)
        if newest is job:
            del self._newest[lane]
        if newest and (newest is job or newest.patient):
            answer(outcome)
        self._start(lane)
