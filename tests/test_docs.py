"""The docs' examples run, their commands are real, and their links lead somewhere."""

import importlib
import re
import shlex
import shutil

import pytest
from support import ROOT, cli, python

from eagerdbg.cli.main import COMMANDS, Parser

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("name", ["python.md", "engine.md"])
def test_python_examples_run(tmp_path, name):
    (tmp_path / "page.py").write_text("\n".join(blocks(ROOT / "docs" / name, "python")))
    done = python("page.py", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout


def test_the_readmes_example_says_what_the_readme_says(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    [example] = blocks(ROOT / "README.md", "console")
    command, *shown = example.splitlines()
    done = cli(*shlex.split(command)[2:], cwd=tmp_path)
    printed = " ".join(done.stderr.split())
    assert [line for line in shown if "..." not in line and " ".join(line.split()) not in printed] == []


def test_the_options_in_the_docs_exist():
    text = "\n".join(page.read_text() for page in PAGES)
    used = re.findall(rf"eagerdbg ({'|'.join(COMMANDS)})((?: +[^\s`#]+)*)", text)
    assert len(used) > 30
    for name, words in used:
        parser = Parser()
        importlib.import_module(f"eagerdbg.cli.{name}").add_arguments(parser)
        ours = words.partition(".py")[0]
        assert set(re.findall(r"--[a-z-]+", ours)) <= set(re.findall(r"--[a-z-]+", parser.format_help())), words


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
