"""`eagerdbg run` against `python` itself."""

import signal
import stat
import zipfile

import pytest
from support import cli, cli_json, python, write_script

import eagerdbg

PROBE = """
    import atexit, os, pickle, sys
    class Mine: pass
    atexit.register(lambda: print(len(pickle.dumps(Mine()))))
    print(sys.argv, sys.path[0], __name__, __file__, __package__, __spec__ and __spec__.name)
    print(type(__builtins__), type(__loader__).__name__, sorted(vars(sys.modules["__main__"])))
    print([name for name in ("numpy", "torch", "rich", "duckdb", "textual") if name in sys.modules])
    os.chdir(os.sep)
"""


def assert_same_as_python(folder, *words):
    plain, recorded = python(*words, cwd=folder), cli("run", "-o", "trace", *words, cwd=folder)
    own = [line for line in recorded.stderr.splitlines() if not line.startswith("eagerdbg: ")]
    assert (recorded.returncode, recorded.stdout, own) == (plain.returncode, plain.stdout, plain.stderr.splitlines())
    assert cli_json("info", folder / "trace")["complete"]
    return recorded


@pytest.mark.parametrize("arguments", [[], ["-o", "x", "--mode", "y", "-m"], ["--", "--help"], ["é b", ""]])
def test_a_script_gets_its_own_arguments(tmp_path, arguments):
    (tmp_path / "my scripts").mkdir()
    write_script(tmp_path / "my scripts", PROBE)
    assert assert_same_as_python(tmp_path, "my scripts/train.py", *arguments).stdout


@pytest.mark.parametrize("target", ["package", "package.__main__"])
def test_a_module(tmp_path, target):
    (tmp_path / "package").mkdir()
    write_script(tmp_path / "package", "import sys; print('imported', sys.argv)", "__init__.py")
    write_script(tmp_path / "package", PROBE, "__main__.py")
    assert_same_as_python(tmp_path, "-m", target, "--lr", "1")


def test_a_zip_file(tmp_path):
    with zipfile.ZipFile(tmp_path / "app.zip", "w") as archive:
        archive.write(write_script(tmp_path, PROBE), "__main__.py")
    assert_same_as_python(tmp_path, "app.zip")


@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("import sys; sys.exit(7)", 7),
        ("import sys; sys.exit('a message')", 1),
        ("def f():\n    1 / 0\ntry:\n    f()\nexcept Exception as e:\n    raise KeyError(1) from e", 1),
        ("def broken(:\n", 1),
        ("import sys; sys.excepthook = lambda *error: print('hooked', error[1]); raise ValueError(3)", 1),
        ("raise KeyboardInterrupt", -signal.SIGINT),
        ("import os; print('gone', flush=True); os._exit(5)", 5),
        ("import threading, time; threading.Thread(target=lambda: (time.sleep(0.2), print('late'))).start()", 0),
        ("import signal, threading; print(signal.getsignal(signal.SIGTERM), threading.active_count())", 0),
    ],
)
def test_endings(tmp_path, source, status):
    (tmp_path / "train.py").write_text(source)
    assert assert_same_as_python(tmp_path, "train.py").returncode == status


@pytest.mark.parametrize(
    "source", ["# coding: latin-1\r\nprint(ascii('é'))\r\n".encode("latin-1"), "\ufeffprint(ascii('é'))".encode()]
)
def test_encodings_and_line_ends(tmp_path, source):
    (tmp_path / "train.py").write_bytes(source)
    assert assert_same_as_python(tmp_path, "train.py").stdout == "'\\xe9'\n"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["missing.py"], "No such file"),
        (["-m", "missing"], "no such module"),
        (["-m", "json.missing"], "no such module"),
        (["."], "no __main__.py"),
        ([], "name a script"),
        (["--fast", "train.py"], "--fast"),
        (["--mode", "best", "train.py"], "unknown mode"),
        (["--steps", "5:2", "train.py"], "holds no step"),
        (["--steps", "ten", "train.py"], "not a step"),
        (["--every", "0", "train.py"], "--every"),
        (["--budget", "lots", "train.py"], "--budget"),
        (["--break-on", "tuesday", "train.py"], "--break-on"),
        (["--watch", "--every", "2", "train.py"], "--watch"),
        (["--mode", "shape", "--stop-on-fault", "train.py"], "does not look at values"),
        (["-o", ".", "train.py"], "in use"),
        (["-o", "train.py", "train.py"], "in use"),
        (["-o", "train.py/trace", "train.py"], "cannot write"),
    ],
)
def test_misuse_gets_one_line_and_writes_nothing(tmp_path, words, cause):
    script = write_script(tmp_path, "print('ran')")
    done = cli("run", *words, cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert cause in done.stderr
    assert list(tmp_path.iterdir()) == [script]
    assert script.read_text() == "print('ran')"


def test_a_trace_is_never_written_over(tmp_path):
    write_script(tmp_path, "")
    assert cli("run", "-o", "trace", "train.py", cwd=tmp_path).returncode == 0
    before = {path: path.stat().st_mtime_ns for path in (tmp_path / "trace").iterdir()}
    assert cli("run", "-o", "trace", "train.py", cwd=tmp_path).returncode == 2
    assert {path: path.stat().st_mtime_ns for path in (tmp_path / "trace").iterdir()} == before


def test_default_folders_are_private_and_the_newest_is_the_default(tmp_path):
    for name in ("first.py", "first.py", "second.py"):
        write_script(tmp_path, "", name)
        cli("run", "--mode", "FULL_HEALTH", name, cwd=tmp_path)
    folders = list((tmp_path / "eagerdbg-traces").iterdir())
    assert [stat.S_IMODE(folder.stat().st_mode) for folder in folders] == [0o700] * 3
    assert "second.py" in cli("info", cwd=tmp_path).stdout


def test_a_raising_op_shows_the_scripts_own_traceback(tmp_path):
    write_script(tmp_path, "import torch\nx = torch.ones(2, 3)\nx @ x\n")
    plain, recorded = python("train.py", cwd=tmp_path), cli("run", "-o", "trace", "train.py", cwd=tmp_path)
    assert recorded.returncode == 1
    assert recorded.stderr.startswith(plain.stderr)
    assert cli_json("show", tmp_path / "trace", 1)["error"].startswith("RuntimeError: mat1 and mat2")


def test_a_faulty_run_ends_with_its_explanation(tmp_path):
    write_script(tmp_path, "import torch\nx = torch.zeros(3)\nprint(x.log().sum().item())\n")
    done = cli("run", "-o", "trace", "train.py", "--token", "hunter2", cwd=tmp_path, env={"SECRET": "hunter2"})
    assert (done.returncode, done.stdout) == (0, "-inf\n")
    assert "train.py:3" in done.stderr
    assert "log of 0" in done.stderr
    assert not any(b"hunter2" in path.read_bytes() for path in (tmp_path / "trace").glob("tfdbg*"))


@pytest.mark.parametrize(
    ("options", "ending", "healthy"),
    [
        ([], "", True),
        ([], "print(np.isnan(np.sqrt(-w)).any())", True),  # Only reading the trace shows that this is harmless.
        ([], "print(np.sqrt(-w))", False),
        ([], "raise SystemExit('the loss is nan')", False),
        ([], "1 / 0", False),
        ([], "Recording.current.recorder.fail(OSError('disk full'))", False),
        (["--mode", "shape"], "", False),
        (["--steps", "0:2"], "", False),
        (["--steps", "2:"], "", False),
        (["--keep-steps", "1"], "", False),
    ],
)
def test_the_report_calls_a_run_healthy_only_if_explain_does(tmp_path, options, ending, healthy):
    source = f"""
        import numpy as np
        from eagerdbg.recorder.recording import Recording
        w = np.ones(2)
        for step in range(4):
            grad = np.exp(w + np.array([0, -np.inf]))
            w -= 0.01 * grad
        {ending}
    """
    done = cli("run", "-o", tmp_path / "trace", *options, write_script(tmp_path, source))
    assert ("no NaN or infinity did any harm" in done.stderr) == healthy, done.stderr
    assert (eagerdbg.open(tmp_path / "trace").explain().verdict == "healthy") == healthy
