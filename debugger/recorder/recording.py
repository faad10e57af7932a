"""One recording, from claiming its folder to its end marker."""

import atexit
import importlib
import os
import platform
import sys
from contextlib import ExitStack
from pathlib import Path
from types import FrameType, TracebackType
from typing import TYPE_CHECKING

from eagerdbg import __version__
from eagerdbg.errors import EagerdbgError, describe_error
from eagerdbg.log.fileset import claim_default_folder, claim_folder
from eagerdbg.modes import DEFAULT_MODE, Mode
from eagerdbg.recorder.frameworks import Frameworks

if TYPE_CHECKING:
    from eagerdbg.recorder.recorder import Recorder


class Recording:
    """Use it as a context manager, or call `start` and `stop`."""

    current: "Recording | None" = None

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        mode: Mode | str = DEFAULT_MODE,
        program: str = "python",
        frameworks: str | None = None,
    ) -> None:
        self.mode = mode if isinstance(mode, Mode) else Mode.parse(mode)
        self.program = program
        self.frameworks = Frameworks(frameworks)
        self.path = Path(path).expanduser() if path is not None else Path()
        self._floor: FrameType | None = None  # The launcher's frame.
        self.undo = ExitStack()
        self._named = path is not None
        self._recorder: Recorder | None = None
        self._pid = os.getpid()

    def start(self) -> "Recording":
        if Recording.current is not None:
            raise EagerdbgError(f"already recording to {Recording.current.path}")
        self.path = claim_folder(self.path) if self._named else claim_default_folder(Path(self.program).stem)
        Recording.current, self._recorder = self, None
        atexit.register(self.stop)
        self.undo.callback(atexit.unregister, self.stop)
        self.frameworks.watch(self.attach, self.undo)
        return self

    def stop(self, error: str = "") -> None:
        """`error` is the exception or signal that ended the program."""
        if Recording.current is self:
            Recording.current = None
            self.undo.close()
            if self._pid == os.getpid():
                try:
                    self.recorder.close(error)
                except OSError as failure:
                    print(f"eagerdbg: cannot write the trace: {failure}", file=sys.stderr)

    def set_floor(self, frame: FrameType) -> None:
        """Leave this frame and its callers out of all stacks."""
        self._floor = frame
        if self._recorder is not None:
            self._recorder.stacks.floor = frame

    def __enter__(self) -> "Recording":
        return self.start()

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.stop(describe_error(error) if error else "")

    @property
    def recorder(self) -> "Recorder":
        """Made on first use, since it imports NumPy, whose thread settings the program may want to choose."""
        if self._recorder is None:
            self._recorder = self._open()
        return self._recorder

    def _open(self) -> "Recorder":
        from eagerdbg.log.layout import FORMAT_VERSION
        from eagerdbg.protos.debug_event_pb2 import Header
        from eagerdbg.recorder.journal import Journal
        from eagerdbg.recorder.recorder import Recorder
        from eagerdbg.recorder.stacks import Stacks

        program = self.program.encode(errors="replace").decode()
        header = Header(
            format_version=FORMAT_VERSION, mode=self.mode.value, program=program, writer_version=__version__
        )
        recorder = Recorder(Journal(self.path, header), self.mode, Stacks(self._floor))
        versions = {"python": platform.python_version(), "numpy": sys.modules["numpy"].__version__}
        recorder.settings({**versions, "machine": platform.machine()})
        return recorder

    def attach(self, adapter: str) -> None:
        """Attach the adapter in the module of this name."""
        try:
            importlib.import_module(adapter).attach(self.recorder, self.undo)
        except Exception as error:
            if self._recorder is None:
                print(f"eagerdbg: cannot record, and the program goes on: {error}", file=sys.stderr)
            else:
                self._recorder.fail(error)

    @classmethod
    def _after_fork(cls) -> None:
        recording, cls.current = cls.current, None
        if recording is not None:
            if recording._recorder is not None:
                recording._recorder.abandon()
            recording.undo.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=Recording._after_fork)
