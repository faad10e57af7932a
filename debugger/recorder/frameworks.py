"""Chooses which frameworks to record."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import CodeType, ModuleType
from typing import TYPE_CHECKING

from eagerdbg.errors import EagerdbgError
from eagerdbg.recorder.adapters.numpy.survey import is_numpy_module, is_numpy_script
from eagerdbg.recorder.imports import when_imported

if TYPE_CHECKING:
    from eagerdbg.recorder.adapters.numpy.loader import Instrumenter

FRAMEWORK_HELP = "the frameworks to record, such as torch,numpy (default: those that the program imports)"

# The module that a program imports: the adapter that then attaches.
ADAPTERS = {
    "torch": "eagerdbg.recorder.adapters.pytorch.adapter",
    "tensorflow": "eagerdbg.recorder.adapters.tensorflow.adapter",
    "eagerdbg.engine": "eagerdbg.recorder.adapters.engine.adapter",
}
_ALIASES = {"pytorch": "torch", "tf": "tensorflow", "np": "numpy", "engine": "eagerdbg.engine"}


class Frameworks:
    def __init__(self, names: str | None) -> None:
        self._chosen = _parse(names)
        self._instrumenter: Instrumenter | None = None
        self._undo = ExitStack()

    def watch(self, attach: Callable[[str], None], undo: ExitStack) -> None:
        def on_import(adapter: str, framework: ModuleType) -> None:
            attach(adapter)

        self._attach, self._undo, self._instrumenter = attach, undo, None
        # NumPy is asked for on top of the rest, so naming it alone leaves them on.
        wanted = (self._chosen - {"numpy"}) or set(ADAPTERS)
        for framework, adapter in ADAPTERS.items():
            if framework in wanted:
                when_imported(framework, partial(on_import, adapter), undo)
        if "numpy" in self._chosen:
            self._instrument()

    def compile_script(self, source: bytes, path: str) -> CodeType:
        code = compile(source, path, "exec", dont_inherit=True)
        if not self._chosen and is_numpy_script(source):
            self._instrument()
        return (self._instrumenter and self._instrumenter.compile(source, path)) or code

    def before_module(self, name: str) -> None:
        """Called just before `run -m` imports the module."""
        if not self._chosen and is_numpy_module(name):
            self._instrument()

    def _instrument(self) -> None:
        """NumPy has no hook for its ops, so the program's own code is made to report them."""
        from eagerdbg.recorder.adapters.numpy.loader import Instrumenter

        self._instrumenter = Instrumenter(self._attach, self._undo)


def _parse(names: str | None) -> set[str]:
    words = re.findall(r"[^\s,+]+", (names or "").lower())
    if names is None or words == ["auto"]:
        return set()
    chosen = {_ALIASES.get(word, word) for word in words}
    known = [*ADAPTERS, "numpy"]
    if not chosen or not chosen.issubset(known):
        choices = ", ".join(name.removeprefix("eagerdbg.") for name in known)
        raise EagerdbgError(f"--framework takes one or more of {choices}, not {names!r}")
    return chosen
