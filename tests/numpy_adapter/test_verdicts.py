"""Model-labelled programs after commonly reported faults. A comment marks the line to name, and its phase."""

from pathlib import Path

import pytest
from support import cli, line_marked

import eagerdbg

HERE = Path(__file__).parent


def explained(script, folder):
    done = cli("run", "-o", folder / "trace", script)
    assert "recording stopped" not in done.stderr
    return eagerdbg.open(folder / "trace").explain()


@pytest.mark.parametrize("script", sorted(HERE.glob("faults/*.py")), ids=lambda path: path.stem)
def test_the_line_of_a_fault_is_named(script, tmp_path):
    answer, line = explained(script, tmp_path), line_marked(script)
    assert answer.verdict == "fault"
    assert (answer.cause.file, answer.cause.line) == (str(script), line)
    phase = script.read_text().splitlines()[line - 1].partition("# cause")[2].strip()
    assert answer.cause.phase == (phase or "forward")


@pytest.mark.parametrize("script", sorted(HERE.glob("healthy/*.py")), ids=lambda path: path.stem)
def test_decoys_are_healthy(script, tmp_path):
    assert explained(script, tmp_path).verdict == "healthy"
    assert len(eagerdbg.open(tmp_path / "trace").query(nonfinite=True))
