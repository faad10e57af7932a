"""Chooses which frameworks to record."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import CodeType, ModuleType

from eagerdbg.recorder.imports import when_imported

FRAMEWORK_HELP = "the frameworks to record (default: those that the program imports)"

# The module that a program imports: the adapter that then attaches.
ADAPTERS = {"torch": "eagerdbg.recorder.adapters.pytorch.adapter"}


class Frameworks:
    def __init__(self, names: str | None) -> None:
        self.names = names

    def watch(self, attach: Callable[[str], None], undo: ExitStack) -> None:
        def on_import(adapter: str, framework: ModuleType) -> None:
            attach(adapter)

        for framework, adapter in ADAPTERS.items():
            when_imported(framework, partial(on_import, adapter), undo)

    def compile_script(self, source: bytes, path: str) -> CodeType:
        return compile(source, path, "exec", dont_inherit=True)

    def before_module(self, name: str) -> None:
        """Called just before `run -m` imports the module."""
