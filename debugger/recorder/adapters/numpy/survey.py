"""Tells a NumPy program from others by what it and its local modules import. Nothing is imported to find out."""

import ast
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder

from eagerdbg.recorder.imports import STANDARD_LIBRARY, is_installed

_ON_NUMPY = {"numpy", "scipy", "sklearn", "pandas"}
# Their ops are recorded where they are dispatched, and any NumPy beside them only prepares data.
_ON_OTHER_FRAMEWORKS = {
    "torch", "torchvision", "torchaudio", "torch_geometric", "transformers", "diffusers", "accelerate", "timm",
    "lightning", "pytorch_lightning", "fastai", "stable_baselines3", "sentence_transformers",
    "tensorflow", "keras", "tf_keras", "tensorflow_probability",
}  # fmt: skip
_ENGINE = "eagerdbg.engine"


@cache
def is_users_file(path: str) -> bool:
    standard = path.startswith((STANDARD_LIBRARY, "<frozen "))
    return not standard and not is_installed(path)


@contextmanager
def compiling_quietly() -> Iterator[None]:
    """`catch_warnings` would make Python forget which warnings it has shown already."""
    filters, silence = warnings.filters, ("ignore", None, Warning, None, 0)
    filters.insert(0, silence)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        filters.remove(silence)  # type: ignore[attr-defined]


def is_numpy_script(source: bytes) -> bool:
    return _is_numpy_program(_imports(source, ""))


def is_numpy_module(name: str) -> bool:
    return _is_numpy_program(iter([name, f"{name}.__main__"]))


def _is_numpy_program(imports: Iterator[str]) -> bool:
    pending, seen, uses_numpy = [imports], set(), False
    for names in pending:
        for name in names:
            top = name.partition(".")[0]
            if _is_other_framework(name):
                return False
            uses_numpy |= top in _ON_NUMPY
            if name not in seen and top != "eagerdbg" and top not in _ON_NUMPY:
                seen.add(name)
                pending.append(_imports_of_local(name))
    return uses_numpy


def _imports_of_local(name: str) -> Iterator[str]:
    if "." in name:
        yield name.rpartition(".")[0]
    spec = _find(name)
    if spec and spec.origin and spec.origin.endswith(".py") and is_users_file(spec.origin):
        with suppress(OSError), open(spec.origin, "rb") as file:
            yield from _imports(file.read(), name if spec.submodule_search_locations else name.rpartition(".")[0])


def _find(name: str) -> ModuleSpec | None:
    spec, folders = None, sys.path
    for part in name.split("."):
        spec = PathFinder.find_spec(part, folders)
        if spec is None:
            return None
        folders = list(spec.submodule_search_locations or ())
    return spec


def _imports(source: bytes, package: str) -> Iterator[str]:
    """`from a import b` gives `a` and `a.b`."""
    try:
        with compiling_quietly():
            pending: list[tuple[ast.AST, bool]] = [(ast.parse(source), False)]
    except (SyntaxError, ValueError, RecursionError):
        return  # The program will report it, if it does import the file.
    for node, optional in pending:
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            parents = package.split(".")[: package.count(".") + 2 - node.level] if node.level else []
            module = ".".join(filter(None, [*parents, node.module]))
            names = [module, *(f"{module}.{alias.name}" for alias in node.names)]
        else:
            optional = optional or _is_optional(node)
            pending += [(child, optional) for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr)]
            continue
        yield from (name for name in names if not (optional and _is_other_framework(name)))


def _is_optional(node: ast.AST) -> bool:
    """Whether the program goes on without what this statement imports."""
    if isinstance(node, ast.If):
        return "TYPE_CHECKING" in ast.unparse(node.test)
    handlers = " ".join(map(ast.unparse, node.handlers)) if isinstance(node, ast.Try) else ""
    catches = "ImportError" in handlers or "ModuleNotFoundError" in handlers
    return catches and "raise" not in handlers and "exit(" not in handlers


def _is_other_framework(name: str) -> bool:
    return name.partition(".")[0] in _ON_OTHER_FRAMEWORKS or name.startswith(_ENGINE)
