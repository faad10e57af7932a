"""One recording, from claiming its folder to its end marker."""

import atexit
import importlib
import os
import pickle
import platform
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, Any

from eagerdbg import __version__
from eagerdbg.errors import EagerdbgError, describe_error
from eagerdbg.log.fileset import claim_default_folder, claim_folder
from eagerdbg.recorder import endings, processes
from eagerdbg.recorder.frameworks import Frameworks
from eagerdbg.recorder.options import Options
from eagerdbg.text import warn

if TYPE_CHECKING:
    from eagerdbg.recorder.recorder import Recorder


class Recording:
    """Use it as a context manager, or call `start` and `stop`. `path` is the trace; `folder`, this process's part."""

    current: "Recording | None" = None

    def __init__(self, path: str | os.PathLike[str] | None, options: Options, program: str = "python") -> None:
        self.options = options
        self.program = program
        self.frameworks = Frameworks(options.frameworks)
        self.path = self.folder = Path(path).expanduser() if path is not None else Path()
        self.rank = processes.launched_rank()
        self.undo = ExitStack()
        # It explains the trace so far at a breakpoint. That takes the layers above this one, which therefore set it.
        self.examine_fault: Callable[[Path], Any] = lambda folder: None
        self._floor: FrameType | None = None
        self._named = path is not None
        self._recorder: Recorder | None = None
        self._pid = os.getpid()

    def start(self) -> "Recording":
        if Recording.current is not None:
            raise EagerdbgError(f"already recording to {Recording.current.path}")
        name = Path(self.program).stem
        if self.rank is None:
            self.path = self.folder = claim_folder(self.path) if self._named else claim_default_folder(name)
        else:
            self.folder = processes.claim_rank_folder(
                self.path if self._named else processes.default_job_folder(name), self.rank
            )
            self.path = self.folder.parent
        self._begin()
        return self

    def join(self, rank: int | None) -> "Recording":
        """Start, in a child process, as a part of the trace that its parent has begun."""
        self.rank, self.folder = rank, processes.claim_child_folder(self.path, rank)
        self._begin()
        return self

    def _begin(self) -> None:
        Recording.current, self._recorder = self, None
        atexit.register(self.stop)
        self.undo.callback(atexit.unregister, self.stop)
        endings.on_sigterm(partial(self._close, "SIGTERM"), self.undo)
        endings.on_immediate_exit(self.stop, self.undo)
        processes.follow_spawns(self.for_children, self.undo)
        self.frameworks.watch(self.attach, self.undo)

    @property
    def for_children(self) -> Callable[[], None]:
        """What a child process calls in order to take part. It can be pickled."""
        return partial(_await_training, self.path, self.options, self.program)

    def stop(self, error: str = "", traceback: TracebackType | None = None) -> None:
        """`error` is the exception or signal that ended the program."""
        if Recording.current is self:
            Recording.current = None
            self._close(error, traceback)
            self.undo.close()

    def _close(self, error: str, traceback: TracebackType | None = None) -> None:
        if self._pid == os.getpid():
            try:
                self.recorder.close(error, traceback)
            except OSError as failure:
                warn(f"cannot write the trace: {failure}")

    def set_floor(self, frame: FrameType) -> None:
        """Leave this frame and its callers out of all stacks."""
        self._floor = frame
        if self._recorder is not None:
            self._recorder.stacks.set_floor(frame)

    def __repr__(self) -> str:
        return f"<recording to {self.path}>"

    def __enter__(self) -> "Recording":
        return self.start()

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.stop(describe_error(error) if error else "", traceback)

    @property
    def recorder(self) -> "Recorder":
        """Made on first use, since it imports NumPy, whose thread settings the program may want to choose."""
        if self._recorder is None:
            self._recorder = self._open()
        return self._recorder

    def _open(self) -> "Recorder":
        from eagerdbg.log.code import valid_text
        from eagerdbg.log.layout import FORMAT_VERSION
        from eagerdbg.protos.debug_event_pb2 import Header
        from eagerdbg.recorder.journal import Journal
        from eagerdbg.recorder.recorder import Recorder
        from eagerdbg.recorder.retention import Retention, default_budget
        from eagerdbg.recorder.stacks import Stacks

        if self._recorder is not None:  # An adapter attached when these imports loaded its framework.
            return self._recorder
        options = self.options
        header = Header(format_version=FORMAT_VERSION, mode=options.mode.value, rank=self.rank)
        header.program, header.writer_version = valid_text(self.program), __version__
        budget = options.budget or default_budget(self.folder, processes.local_writers())
        journal = Journal(header, Retention(self.folder, options.keep_steps, budget))
        recorder = Recorder(journal, options, Stacks(self._floor))
        self.undo.callback(recorder.stacks.unmark)
        versions = {"python": platform.python_version(), "numpy": sys.modules["numpy"].__version__}
        recorder.settings({**versions, "machine": platform.machine()})
        recorder.child_launcher = ["-m", "eagerdbg.recorder.child", pickle.dumps(self.for_children).hex()]
        if recorder.breakpoints:
            recorder.breakpoints.examine_fault = lambda: self.examine_fault(self.folder)
        return recorder

    def attach(self, adapter: str) -> None:
        """Attach the adapter in the module of this name."""
        try:
            importlib.import_module(adapter).attach(self.recorder, self.undo)
        except Exception as error:
            if self._recorder is None:
                warn(f"cannot record, and the program goes on: {error}")
            else:
                self._recorder.fail(error)

    @classmethod
    def _after_fork(cls) -> None:
        recording, cls.current = cls.current, None
        if recording is not None:
            if recording._recorder is not None:
                recording._recorder.abandon()
            recording.undo.close()
            recording.for_children()


def _await_training(trace: Path, options: Options, program: str) -> None:
    """Most children only load data. One is recorded from the moment that it shows that it trains."""
    from eagerdbg.recorder.adapters.pytorch.children import when_training_begins

    def join(rank: int | None) -> None:
        try:
            if Recording.current is None:
                Recording(trace, options, program).join(rank)
        except EagerdbgError as error:
            warn(f"{error}; the program goes on")

    when_training_begins(join)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=Recording._after_fork)
