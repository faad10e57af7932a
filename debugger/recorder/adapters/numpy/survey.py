"""Tells a NumPy program from others by what it and its local modules import. Nothing is imported to find out."""

import dis
import os
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from types import CodeType

_ON_NUMPY = {"numpy", "scipy", "sklearn", "pandas"}
# Their ops are recorded where they are dispatched, and any NumPy beside them only prepares data.
_ON_OTHER_FRAMEWORKS = {
    "torch", "torchvision", "torchaudio", "torch_geometric", "transformers", "diffusers", "accelerate", "timm",
    "lightning", "pytorch_lightning", "fastai", "stable_baselines3", "sentence_transformers",
    "tensorflow", "keras", "tf_keras", "tensorflow_probability",
}  # fmt: skip
_ENGINE = "eagerdbg.engine"
_INSTALLED = tuple(f"{os.sep}{folder}{os.sep}" for folder in ("site-packages", "dist-packages"))


@cache
def is_users_file(path: str) -> bool:
    standard = path.startswith((sysconfig.get_path("stdlib") + os.sep, "<frozen "))
    return not standard and not any(folder in path for folder in _INSTALLED)


@contextmanager
def compiling_quietly() -> Iterator[None]:
    """`catch_warnings` would make Python forget which warnings it has shown already."""
    filters, silence = warnings.filters, ("ignore", None, Warning, None, 0)
    filters.insert(0, silence)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        filters.remove(silence)  # type: ignore[attr-defined]


def is_numpy_script(code: CodeType) -> bool:
    return _is_numpy_program(_imports(code, ""))


def is_numpy_module(name: str) -> bool:
    return _is_numpy_program(iter([name, f"{name}.__main__"]))


def _is_numpy_program(imports: Iterator[str]) -> bool:
    pending, seen, uses_numpy = [imports], set(), False
    for names in pending:
        for name in names:
            top = name.partition(".")[0]
            if top in _ON_OTHER_FRAMEWORKS or name.startswith(_ENGINE):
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
        try:
            with open(spec.origin, "rb") as file, compiling_quietly():
                code = compile(file.read(), spec.origin, "exec", dont_inherit=True)
        except (OSError, SyntaxError, ValueError):
            return  # The program will report it, if it does import the file.
        yield from _imports(code, name if spec.submodule_search_locations else name.rpartition(".")[0])


def _find(name: str) -> ModuleSpec | None:
    spec, folders = None, sys.path
    for part in name.split("."):
        spec = PathFinder.find_spec(part, folders)
        if spec is None:
            return None
        folders = list(spec.submodule_search_locations or ())
    return spec


def _imports(code: CodeType, package: str) -> Iterator[str]:
    """`from a import b` gives `a` and `a.b`. Code that can do without a framework does not count as using it."""
    optional = not {"ImportError", "ModuleNotFoundError"}.isdisjoint(code.co_names) and code.co_name != "<module>"
    constants: list[object] = []
    module = ""
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            constants.append(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            level = constants[-2] if isinstance(constants[-2], int) else 0
            parents = package.split(".")[: package.count(".") + 2 - level] if level else []
            module = ".".join(filter(None, [*parents, instruction.argval]))
            if not optional:
                yield module
        elif instruction.opname == "IMPORT_FROM" and not optional:
            yield f"{module}.{instruction.argval}"
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _imports(constant, package)
