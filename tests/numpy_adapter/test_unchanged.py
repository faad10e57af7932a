"""A recorded program prints, warns and fails exactly as a plain one does."""

import marshal
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import cli, python, write_script

import eagerdbg

HERE = Path(__file__).parent


def assert_unchanged(folder, *program):
    plain, recorded = python(*program, cwd=folder), cli("run", "-o", folder / "trace", *program, cwd=folder)
    assert recorded.stdout == plain.stdout
    assert re.split(r"eagerdbg: [\d,]+ ops", recorded.stderr)[0] == plain.stderr
    assert recorded.returncode == plain.returncode
    return plain


@pytest.mark.parametrize(("name", "last_word"), [("language", "matmul"), ("libraries", "ChainedAssignment")])
def test_a_program_is_unchanged(name, last_word, tmp_path):
    assert last_word in assert_unchanged(tmp_path, HERE / "unchanged" / f"{name}.py").stderr
    assert len(eagerdbg.open(tmp_path / "trace")) > 100


def cached_code(path):
    """The header and the code. The code's bytes also depend on reference counts."""
    data = path.read_bytes()
    return data[:16], marshal.loads(data[16:])


def test_local_modules_keep_their_warnings_errors_and_cached_bytecode(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    write_script(tmp_path, "import numpy as np\nvalue = np.log(np.zeros(1))\nprint(type(__loader__))\n", "model.py")
    write_script(tmp_path, "def broken(:\n", "broken.py")
    script = write_script(tmp_path, "import model\nprint(1 is 1)\nimport broken\n")
    assert "SyntaxError" in assert_unchanged(tmp_path, script).stderr
    (cached,) = tmp_path.glob("__pycache__/model.*")
    plain = cached_code(cached)
    cached.unlink()
    cli("run", "-o", tmp_path / "again", script)
    assert cached_code(cached) == plain
    assert [Path(op.file).name for op in eagerdbg.open(tmp_path / "again").query()] == ["model.py"] * 2


def test_numpys_own_tests_give_the_same_results(tmp_path):
    for module in ("_core/tests/test_indexing.py", "lib/tests/test_shape_base.py"):
        shutil.copy(Path(np.__file__).parent / module, tmp_path)
    program = "-m", "pytest", "-q", "-rA", "--assert=plain", "-p", "no:cacheprovider", "-p", "no:hypothesispytest"
    program += "-k", "not small_regressions"  # It counts references to a dtype, which the recorder's caches hold.
    plain = python(*program, cwd=tmp_path)
    recorded = cli("run", "--framework", "numpy", "-o", tmp_path / "trace", *program, cwd=tmp_path)
    outcomes = [re.findall(r"^(?:PASSED|FAILED|ERROR) \S+", each.stdout, re.MULTILINE) for each in (plain, recorded)]
    assert outcomes[0] == outcomes[1]
    assert len(outcomes[0]) > 100
    assert "recording stopped" not in recorded.stderr
    assert len(eagerdbg.open(tmp_path / "trace")) > 1000
