"""Runs code right after the program imports a module, so that we never import a framework ahead of it."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Not from `sysconfig`, which imports modules as it answers and so cannot be asked from inside an import hook.
STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_INSTALLED = tuple(f"{os.sep}{folder}{os.sep}" for folder in ("site-packages", "dist-packages"))


def is_installed(path: str) -> bool:
    """Whether the file belongs to an installed package."""
    return any(folder in path for folder in _INSTALLED)


def when_imported(name: str, action: Callable[[ModuleType], None], undo: ExitStack) -> None:
    if (module := sys.modules.get(name)) is not None:
        action(module)
    else:
        watcher = _Watcher(name, action)
        sys.meta_path.insert(0, watcher)
        undo.callback(watcher.leave)


class _Watcher:
    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self.name = name
        self.action = action

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self.name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                spec.loader = spec.loader and _Loader(spec.loader, self)  # type: ignore[assignment]
                return spec
        return None

    def leave(self) -> None:
        with suppress(ValueError):
            sys.meta_path.remove(self)


class _Loader:
    def __init__(self, loader: Any, watcher: _Watcher) -> None:
        self._loader = loader
        self._watcher = watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._watcher.leave()
        self._watcher.action(module)
