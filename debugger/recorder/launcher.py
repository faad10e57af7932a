"""Runs a script or a module as `python` would, under a recording."""

import atexit
import builtins
import importlib.machinery
import io
import os
import pkgutil
import runpy
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType, TracebackType
from typing import Any

from eagerdbg.errors import EagerdbgError, StoppedAtFault, describe_error
from eagerdbg.recorder.frameworks import Frameworks
from eagerdbg.recorder.recording import Recording
from eagerdbg.text import warn


@dataclass(frozen=True)
class Program:
    target: str  # A path, or the name of a module.
    is_module: bool
    arguments: list[str]

    def prepare(self) -> None:
        """Set `sys.path` up as Python would, and refuse a program that is not there. Nothing is imported."""
        entry = os.getcwd() if self.is_module else os.path.dirname(os.path.realpath(self.target))
        safe_path = sys.flags.isolated or getattr(sys.flags, "safe_path", False)
        if self.is_archive:
            sys.path[: 0 if safe_path else 1] = [os.path.abspath(self.target)]
        elif not safe_path:
            sys.path[0] = entry
        if self.is_module:
            _check_module(self.target)
        elif not self.is_archive:
            self._source()
        elif importlib.machinery.PathFinder.find_spec("__main__", [self.target]) is None:
            raise EagerdbgError(f"cannot run {self.target}: it holds no __main__.py")

    @property
    def is_archive(self) -> bool:
        """A folder or a zip file, whose `__main__.py` is the program."""
        return not self.is_module and pkgutil.get_importer(self.target) is not None

    def _source(self, read: bool = False) -> bytes:
        try:
            with io.open_code(os.path.abspath(self.target)) as file:
                return file.read() if read else b""
        except OSError as error:
            raise EagerdbgError(f"cannot run {self.target}: {error.strerror}") from None

    def run(self, frameworks: Frameworks) -> None:
        # For good, and not only for the run: the script's classes may be pickled at exit.
        main: Any = ModuleType("__main__")
        main.__builtins__, main.__annotations__ = builtins, {}
        sys.modules["__main__"] = main
        sys.argv[:] = ["-m" if self.is_module else self.target, *self.arguments]
        if self.is_module or self.is_archive:
            frameworks.before_module(self.target if self.is_module else "__main__")
            # The very function that the interpreter calls.
            runpy._run_module_as_main(self.target if self.is_module else "__main__", self.is_module)  # type: ignore[attr-defined]
        else:
            main.__file__, main.__cached__ = os.path.join(os.getcwd(), self.target), None
            main.__loader__ = importlib.machinery.SourceFileLoader("__main__", main.__file__)
            exec(frameworks.compile_script(self._source(read=True), main.__file__), vars(main))


def _check_module(name: str) -> None:
    """Follow the name through packages on disk, as far as that can be done without importing them."""
    top, *rest = name.split(".")
    spec = next(filter(None, (finder.find_spec(top, None) for finder in sys.meta_path if top)), None)
    for part in rest:
        if spec is None or not spec.submodule_search_locations:
            break
        folders = list(spec.submodule_search_locations)
        spec = next(filter(None, (_find_in(folder, part) for folder in folders)), None)
    if spec is None:
        raise EagerdbgError(f"cannot run -m {name}: no such module")


def _find_in(folder: str, name: str) -> importlib.machinery.ModuleSpec | None:
    finder = pkgutil.get_importer(folder)
    return finder.find_spec(name) if finder else None


def launch(program: Program, recording: Recording, report: Callable[[Recording, bool], None]) -> int:
    """Return the exit status. The recording ends, and is reported, after the program's threads and exit handlers.

    `report` is also told whether the program and its recording both came to their end without an error.
    """
    program.prepare()
    ending = _Ending(recording.start(), report)
    atexit.register(ending.finish)
    try:
        recording.set_floor(sys._getframe())
        program.run(recording.frameworks)
    except SystemExit as request:
        ending.error = f"SystemExit: {request.code}" if request.code else ""
        raise
    except StoppedAtFault as stop:
        warn(str(stop))
        return 1
    except BaseException as error:
        ending.error, ending.interrupted = describe_error(error), isinstance(error, KeyboardInterrupt)
        _hide_our_frames(error)
        failure, ending.traceback = error, error.__traceback__
    else:
        return 0
    sys.last_type, sys.last_value, sys.last_traceback = type(failure), failure, failure.__traceback__
    sys.excepthook(type(failure), failure, failure.__traceback__)
    return 1


class _Ending:
    def __init__(self, recording: Recording, report: Callable[[Recording, bool], None]) -> None:
        self.recording = recording
        self.report = report
        self.error = ""
        self.traceback: TracebackType | None = None
        self.interrupted = False
        self.pid = os.getpid()

    def finish(self) -> None:
        if self.pid == os.getpid():
            ended_well = not self.error and self._is_still_recording()
            self.recording.stop(self.error, self.traceback)
            self.report(self.recording, ended_well)
        if self.interrupted:
            _flush_output()
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)

    def _is_still_recording(self) -> bool:
        try:
            return self.recording.recorder.active
        except OSError:  # The recorder is made on first use. `stop` will say why it cannot be.
            return False


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        if stream is not None and not stream.closed:
            stream.flush()


def _hide_our_frames(error: BaseException) -> None:
    errors, done = [error], set()
    while errors:
        each = errors.pop()
        if id(each) not in done:
            done.add(id(each))
            each.__traceback__ = _without_our_frames(each.__traceback__)
            errors += filter(None, [each.__cause__, each.__context__])


def _without_our_frames(traceback: TracebackType | None) -> TracebackType | None:
    kept = []
    while traceback is not None:
        if not str(traceback.tb_frame.f_globals.get("__name__")).startswith("eagerdbg.recorder"):
            kept.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(kept):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback
