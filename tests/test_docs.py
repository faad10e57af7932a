"""The docs' examples run, their commands are real, and their links lead somewhere."""

import importlib
import re
import shlex
import shutil

import pytest
from support import ROOT, cli, python, record_source

from eagerdbg.cli.main import COMMANDS, Parser

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("name", ["python.md", "engine.md"])
def test_python_examples_run(tmp_path, name):
    (tmp_path / "page.py").write_text("\n".join(blocks(ROOT / "docs" / name, "python")))
    done = python("page.py", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "console")], ids=lambda page: page.name)
def test_commands_print_what_the_page_shows(tmp_path, page):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    session = "".join(blocks(page, "console"))
    for example in re.split(r"^\$ eagerdbg ", session, flags=re.MULTILINE)[1:]:
        command, _, shown = example.partition("\n")
        done = cli(*shlex.split(command), cwd=tmp_path)
        assert shown or done.returncode == 0, done.stderr
        rest = " ".join((done.stdout + done.stderr).split())
        for part in shown.split("..."):  # An ellipsis stands for any text.
            part = " ".join(part.split())
            assert part in rest, command
            rest = rest[rest.index(part) + len(part) :]


def test_the_fix_that_the_readme_shows_cures_its_example(tmp_path):
    source = (ROOT / "examples" / "siamese.py").read_text()
    fixed = source.replace("(a - b).pow(2).sum(-1).sqrt()", "torch.linalg.vector_norm(a - b, dim=-1)")
    assert record_source(tmp_path, fixed).explain().verdict == "healthy"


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
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
