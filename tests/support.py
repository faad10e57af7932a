"""Shared by the tests: running the command line, and recording small programs."""

import json
import runpy
import subprocess
import sys
import textwrap
from pathlib import Path

import eagerdbg

ROOT = Path(__file__).resolve().parent.parent


def python(*words, cwd=None, **options):
    return subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True, cwd=cwd, **options)


def cli(*words, cwd=None, **options):
    """Run the command line in a process of its own."""
    return python("-m", "eagerdbg", *words, cwd=cwd, **options)


def cli_json(*words):
    return json.loads(cli(*words, "--json").stdout)


def write_script(folder, source, name="train.py"):
    path = Path(folder) / name
    path.write_text(textwrap.dedent(source), encoding="utf-8")
    return path


def record_script(script, trace, **options):
    """Record a PyTorch script in this process, which spares the seconds of importing PyTorch again."""
    with eagerdbg.record(trace, **options):
        runpy.run_path(str(script), run_name="__main__")
    return eagerdbg.open(trace)


def record_source(folder, source, name="train", **options):
    return record_script(write_script(folder, source, f"{name}.py"), Path(folder) / f"{name}-trace", **options)


def line_marked(script, marker="# cause"):
    """The number of the line that carries this comment."""
    return next(number for number, line in enumerate(Path(script).read_text().splitlines(), 1) if marker in line)
