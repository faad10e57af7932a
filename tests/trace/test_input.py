"""Scripts, paths and options as people save and type them, and terminals as they have them."""

import os
import subprocess
import sys
import unicodedata

import pytest
from crafting import write_chain
from support import cli, record_script

import eagerdbg

# Python ends a line at neither a form feed nor U+2028, though `str.splitlines` does.
SCRIPT = """{heading}
import {library}
\f
x = {library}.zeros(2)  # {odd}
for step in range(1):
\tperte = {library}.log(x) * x  # {word}
\tprint(float(perte.sum()), ascii("{word}"))
"""
FORMS = {
    "bom": ("utf-8-sig", "\r\n", "", "coût", "a\u2028b\x85c"),
    "cr": ("utf-8", "\r", "", "coût", ""),
    "latin-1": ("latin-1", "\n", "# -*- coding: latin-1 -*-", "coût", "a\x85b"),
    "shift-jis": ("shift_jis", "\r\n", "# vim: set fileencoding=Shift_JIS :", "損失の表", ""),
}


def save(path, form, library):
    encoding, line_end, heading, word, odd = FORMS[form]
    source = SCRIPT.format(heading=heading, library=library, word=word, odd=odd)
    path.write_text(source, encoding=encoding, newline=line_end)
    return source.split("\n"), word


def assert_shows_the_source(run, lines, script):
    cause = run.explain().cause
    assert (cause.file, cause.line, cause.code) == (str(script), 6, lines[5].strip())
    assert [(each.line, each.text) for each in run.show(cause.index).source] == list(enumerate(lines[2:7], 3))


@pytest.mark.parametrize("form", FORMS)
def test_a_pytorch_script_is_shown_as_it_was_written(tmp_path, form):
    script = tmp_path / "mon modèle.py"
    lines, _ = save(script, form, "torch")
    assert_shows_the_source(record_script(script, tmp_path / "ma trace"), lines, script)


@pytest.mark.parametrize("imported", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_a_numpy_script_runs_and_is_shown_as_it_was_written(tmp_path, form, imported):
    script = tmp_path / "modèle.py"
    lines, word = save(script, form, "numpy")
    (tmp_path / "main.py").write_text("import numpy\nimport modèle\n", encoding="utf-8")
    done = cli("RUN", "--mode", "Full_Health", "-o", "é é", "main.py" if imported else script.name, cwd=tmp_path)
    assert done.stdout == f"nan {word!a}\n"
    assert lines[5].strip() in done.stderr
    assert_shows_the_source(eagerdbg.open(tmp_path / "é é"), lines, script)


@pytest.mark.parametrize(("saved", "typed"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_an_accent_in_a_file_name_matches_in_either_form(tmp_path, saved, typed):
    script = tmp_path / unicodedata.normalize(saved, "modèle.py")
    save(script, "bom", "torch")
    run = record_script(script, tmp_path / "trace")
    assert len(run.query(file=unicodedata.normalize(typed, "modèle.py"))) == len(run) > 0


def test_a_tilde_is_the_home_folder_or_else_part_of_a_name(command, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    write_chain(tmp_path / "~old trace", range(2))
    assert command("export", "~old trace", "--output=~/ops.PB", "--json").json["path"] == str(tmp_path / "ops.PB")
    assert len(eagerdbg.open("~/ops.PB")) == 2


def test_python_takes_formats_as_the_command_does(tmp_path):
    run = eagerdbg.open(write_chain(tmp_path / "t", range(2)))
    assert run.export(tmp_path / "ops.pb").format == "stream"
    assert run.export(tmp_path / "tables", " Parquet").format == "parquet"
    with pytest.raises(eagerdbg.EagerdbgError, match="limit takes"):
        run.query(limit=-1)


def test_an_ascii_terminal(tmp_path):
    folder = write_chain(tmp_path, range(2), op_type="coût")
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = cli("sql", folder, "SELECT op_type FROM executions WHERE op_type = 'coût'", env=ascii_only)
    assert (done.stdout.count("co\\xfbt"), done.stderr) == (2, "")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow no such name")
def test_parquet_in_a_folder_whose_name_is_not_utf8(command, tmp_path):
    output = tmp_path / os.fsdecode("modèle".encode("latin-1")) / "tables"
    assert "is not UTF-8" in command("export", write_chain(tmp_path / "t", range(2)), "-o", output).error


def writing_to(descriptor, *words):
    with open(descriptor, "wb") as output:
        return subprocess.run(
            [sys.executable, "-m", "eagerdbg", *words], stdout=output, stderr=subprocess.PIPE, text=True
        )


@pytest.mark.skipif(sys.platform != "linux", reason="it needs /dev/full")
@pytest.mark.parametrize("form", [[], ["--json"]])
def test_output_to_a_full_disk_is_one_line(tmp_path, form):
    done = writing_to(os.open("/dev/full", os.O_WRONLY), "query", write_chain(tmp_path, range(2)), *form)
    assert (done.returncode, done.stderr) == (2, "eagerdbg: cannot use a file or the output: No space left on device\n")


def test_a_closed_pipe_ends_quietly(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    done = writing_to(writer, "info", write_chain(tmp_path, range(2)))
    assert (done.returncode, done.stderr) == (141, "")
