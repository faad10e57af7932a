"""Imports point down the layers of docs/architecture.md."""

import ast

import pytest
from support import ROOT

BASE = {"errors", "text", "modes", "vocabulary", "families", "protos"}
READING = BASE | {"log", "blame", "engine", "trace"}
MAY_IMPORT = {
    **dict.fromkeys(BASE, BASE),
    "log": BASE,
    "blame": BASE | {"log"},
    "engine": BASE,
    "recorder": BASE | {"log", "blame", "engine"},
    "trace": BASE | {"log", "blame"},
    "analysis": READING,
    "render": READING | {"analysis"},
    "demo": {"engine"},
    "api": READING | {"analysis", "render"},
    "tui": READING | {"analysis", "render"},
    "cli": READING | {"analysis", "render", "recorder", "tui", "demo"},
}


def files_of(layer):
    folder = ROOT / layer if layer in ("protos", "tui") else ROOT / "debugger" / layer
    return list(folder.rglob("*.py")) if folder.is_dir() else [folder.with_suffix(".py")]


def layers_imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for package, *inner in (f"{prefix}{alias.name}".split(".") for alias in node.names):
                yield from inner[:1] if package == "eagerdbg" else ()


@pytest.mark.parametrize("layer", sorted(MAY_IMPORT))
def test_imports_point_down(layer):
    forbidden = MAY_IMPORT.keys() - MAY_IMPORT[layer] - {layer}
    upward = {(path.name, each) for path in files_of(layer) for each in layers_imported_by(path) if each in forbidden}
    assert not upward


def test_every_module_has_a_layer():
    names = {path.stem for path in (ROOT / "debugger").iterdir() if path.suffix == ".py" or path.is_dir()}
    assert {name for name in names if not name.startswith("__")} <= MAY_IMPORT.keys()
