"""The program's source as it was imported. People edit their files while a run goes on."""

import linecache
import sys
from contextlib import suppress
from functools import lru_cache
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from eagerdbg.recorder.imports import STANDARD_LIBRARY, is_installed


class _Snapshot(NamedTuple):
    variables: dict[str, Any]  # The module's.
    spec: object  # A reload replaces it.
    content: bytes


class Sources:
    def __init__(self) -> None:
        self.lines = lru_cache(maxsize=256)(self._read_lines)
        self._snapshots: dict[str, _Snapshot] = {}
        self._paths_met: set[str] = set()
        self._module_count = 0

    def keep_new_modules(self) -> None:
        """Call it often. It costs nothing unless something has been imported."""
        if len(sys.modules) == self._module_count:
            return
        self._module_count = len(sys.modules)
        for module in list(sys.modules.values()):
            # Any other way of asking would wake a lazy module.
            variables = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
            path = variables.get("__file__")
            if isinstance(path, str) and path not in self._paths_met:
                self._paths_met.add(path)
                self._keep(path, variables)

    def _keep(self, path: str, variables: dict[str, Any]) -> None:
        if _may_be_edited(path):
            with suppress(OSError):
                self._snapshots[path] = _Snapshot(variables, variables.get("__spec__"), Path(path).read_bytes())

    def _read_lines(self, path: str) -> list[str]:
        self.keep_new_modules()
        snapshot = self._snapshots.get(path)
        if snapshot is not None and snapshot.variables.get("__spec__") is snapshot.spec:
            with suppress(SyntaxError, ValueError):  # It was saved half-written.
                return decode_source(snapshot.content).removesuffix("\n").split("\n")
        return linecache.getlines(path)


def _may_be_edited(path: str) -> bool:
    return path.endswith(".py") and not is_installed(path) and not path.startswith(STANDARD_LIBRARY)
