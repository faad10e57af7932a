"""Every command, through the installed program, in a project whose modules are named as our source folders are.

Nothing here needs a framework, so `make test-wheel` runs it on the oldest and the newest Python and dependencies.
"""

import json
import os
import subprocess
import sysconfig
from pathlib import Path

import duckdb
import pytest
from support import line_marked, write_script

PROGRAM = """
    import debugger, protos, tui
    import numpy as np

    print(debugger.OWNER, protos.OWNER, tui.OWNER)
    for scale in (1, 1, 30):
        p = 1 / (1 + np.exp(-np.full(4, scale, np.float32)))
        loss = np.log(1 - p).mean()  # cause
        print(loss)
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    for name in ("debugger", "protos", "tui"):
        write_script(folder, "OWNER = 'theirs'", f"{name}.py")
    write_script(folder, PROGRAM)
    return folder


@pytest.fixture(scope="module")
def eagerdbg(project):
    def run(*words):
        command = [Path(sysconfig.get_path("scripts"), "eagerdbg"), *words]
        environment = os.environ | {"PYTHONPATH": str(project)}
        return subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True)

    return run


@pytest.fixture(scope="module")
def recorded(eagerdbg):
    return eagerdbg("run", "--mode", "full-health", "-o", "trace", "train.py")


@pytest.fixture
def rows(eagerdbg, recorded):
    def read(command, *words):
        done = eagerdbg(command, "trace", *words, "--json")
        assert done.stderr == ""
        return [json.loads(line) for line in done.stdout.splitlines()]

    return read


def test_the_program_gets_its_own_modules(recorded):
    assert (recorded.returncode, recorded.stdout.splitlines()[0]) == (0, "theirs theirs theirs")


def test_the_analyses_find_the_fault(rows, project):
    [explanation], [report], [replay] = rows("explain"), rows("lint"), rows("replay")
    line = line_marked(project / "train.py")
    assert explanation["cause"]["line"] == report["findings"][0]["line"] == line
    assert replay["reproduced"] and replay["finite_in_float64"]
    assert rows("diff", "trace")[0]["verdict"] == "same"


def test_queries_sql_and_parquet_agree(rows, project):
    logs = [row["index"] for row in rows("query", "--op", "log")]
    assert len(logs) == 3
    assert [row["index"] for row in rows("query", "--where", "op = 'log'")] == logs
    assert [row["index"] for row in rows("sql", "SELECT * FROM executions WHERE op = 'log' ORDER BY index")] == logs
    rows("export", "-o", "tables")
    exported = duckdb.read_parquet(f"{project}/tables/executions/**/*.parquet")
    assert sorted(exported.filter("op = 'log'").fetchnumpy()["index"]) == logs


@pytest.mark.parametrize(
    ("words", "status", "text"),
    [
        (["info", "trace"], 0, "train.py"),
        (["show", "trace", "0"], 0, "np.full"),
        (["explain", "trace"], 1, "np.log(1 - p)"),
        (["lint", "trace"], 1, "unstable formula"),
        (["replay", "trace"], 0, "float64"),
        (["memory", "trace"], 0, "peak"),
        (["demo", "-o", "demo"], 0, "NaN"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_a_report_is_printed(eagerdbg, recorded, words, status, text):
    done = eagerdbg(*words)
    assert (done.returncode, done.stderr) == (status, "")
    assert text in done.stdout
