"""The line and the reason, for each kind of difference."""

import numpy as np
import pytest
from diff.pairs import DIFFERENT, SAME, record_pair

from eagerdbg.analysis.diff import diff, side_by_side

HIDDEN_FROM_NORMS = {
    "inference with an extra last op",
    "nondeterministic kernel",
    "channels last",
    "outputs that differ, with an equal checksum",
}


def check(found, pair):
    assert found.verdict == "different", found.reason
    lines = [place.site.stack.user_frame.code for place in (found.a, found.b)]
    assert any(part in line for part in pair.line.split("|") for line in lines), (lines, found.reason)
    assert found.kind == pair.kind, (lines, found.reason)
    assert found.fix


@pytest.mark.parametrize("name", DIFFERENT)
def test_names_the_line_and_the_reason(name, tmp_path):
    pair = DIFFERENT[name]
    a, b = record_pair(tmp_path, pair.source)
    found = diff(a, b)
    check(found, pair)
    assert all(word in found.reason for word in pair.words.split("|")), found.reason
    check(diff(b, a), pair)


@pytest.mark.parametrize("name", [name for name in DIFFERENT if name not in HIDDEN_FROM_NORMS])
def test_default_traces_show_it_too(name, tmp_path):
    found = diff(*record_pair(tmp_path, DIFFERENT[name].source, "concise-health"))
    check(found, DIFFERENT[name])


@pytest.mark.parametrize("name", SAME)
def test_harmless_changes_are_the_same(name, tmp_path):
    a, b = record_pair(tmp_path, SAME[name])
    for found in diff(a, b), diff(b, a):
        assert found.verdict == "same", found.reason


@pytest.mark.parametrize("name", list(SAME)[::3])
def test_default_traces_cannot_show_that_runs_are_the_same(name, tmp_path):
    found = diff(*record_pair(tmp_path, SAME[name], "concise-health"))
    assert (found.verdict, found.kind) == ("unknown", "weak-evidence"), found.reason


@pytest.mark.parametrize("name", list(DIFFERENT)[::9])
def test_the_size_of_blocks_changes_nothing(name, tmp_path, monkeypatch):
    a, b = record_pair(tmp_path, DIFFERENT[name].source)
    whole = diff(a, b)
    monkeypatch.setattr("eagerdbg.analysis.bulk.BLOCK_ROWS", 23)
    in_blocks = diff(a, b)
    np.testing.assert_equal(in_blocks.as_json(), whole.as_json())
    np.testing.assert_equal(vars(side_by_side(in_blocks)), vars(side_by_side(whole)))
