"""The benchmarks' runner, on made-up benchmarks. `make bench ARGS=--quick` tries the real ones."""

import pytest
from support import ROOT, python, write_script

BENCHMARKS = {
    "fast": "yield Row('sort', 'CLI', '9 ops', figures([0.5, 5], 's'), 'peer', '7 s', [growth([0.5, 5])])",
    "slow": "yield Row('sort', 'TUI', '9 ops', '9 s', targets=[at_least(3, 2), at_most(1234.5, 2, 'time', 's')])",
    "broken": "yield command('info', 'no such trace')",
}
FAST = "| sort | CLI | 9 ops | 0.500 / 5.00 s | peer | 7 s | growth 10.0 ≤ 12 | met |"
SLOW = "| sort | TUI | 9 ops | 9 s |  |  | 3.00 ≥ 2; time 1,234 > 2 s | **missed** |"


@pytest.mark.parametrize(
    ("words", "status", "rows"),
    [
        (["fast"], 0, [FAST]),
        (["slow", "fast"], 1, [SLOW, FAST]),
        (["slow", "--quick"], 0, [SLOW.replace("**missed**", "")]),
        (["broken", "fast"], 2, [FAST]),
    ],
)
def test_the_table_and_the_status(tmp_path, monkeypatch, words, status, rows):
    for name, body in BENCHMARKS.items():
        write_script(tmp_path, f"from measuring import *\nfrom rows import *\ndef measure(_): {body}", f"{name}.py")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "benchmarks"))
    done = python("-c", f"import run; run.BENCHMARKS = {[*BENCHMARKS]}; exit(run.main())", *words, cwd=tmp_path)
    assert (done.returncode, done.stdout.splitlines()[2:]) == (status, rows)
    assert all(row in done.stderr for row in rows)


def test_every_benchmark_still_imports():
    source = "import run; assert all(__import__(name).measure for name in run.BENCHMARKS)"
    done = python("-c", source, cwd=ROOT / "benchmarks")
    assert (done.returncode, done.stderr) == (0, "")
