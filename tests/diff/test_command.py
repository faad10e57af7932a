"""`eagerdbg diff`, its table of rows, and runs in processes of their own."""

import json
import os

import numpy as np
import pytest
from diff.pairs import DIFFERENT, SAME, record_pair
from support import cli, write_script

from eagerdbg.analysis.diff import Match, diff, side_by_side
from eagerdbg.cli.main import main

LOOPBACK = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
SITE_KEYS = {"index", "op_type", "file", "line", "step", "phase", "module"}


@pytest.fixture
def command(capsys):
    def run(*words):
        capsys.readouterr()
        status = main(["diff", *map(str, words)])
        return status, *capsys.readouterr()

    return run


def test_json_and_exit_status(tmp_path, command):
    a, b = (trace.folder for trace in record_pair(tmp_path, DIFFERENT["adam eps"].source))
    status, out, _ = command(a, b, "--json")
    answer = json.loads(out)
    assert (status, answer["verdict"]) == (1, "different")
    assert set(answer["a"]) >= SITE_KEYS and answer["b"]["phase"] == "optimizer"
    assert {"name": "Adam eps", "a": "1e-08", "b": "1e-07"} in answer["settings"]
    status, out, _ = command(a, a, "--json")
    assert (status, json.loads(out)["verdict"], json.loads(out)["a"]) == (0, "same", None)
    assert command(a, b, "--rtol", "0.01")[0] == 0


def test_the_report_has_settings_first_and_keeps_brackets(tmp_path, command):
    source = "torch.manual_seed(7 + B)\nx = [torch.randn(64, 8) for bold in [0]][0]\nfit(Net())"
    a, b = (trace.folder for trace in record_pair(tmp_path, source))
    lines = command(a, b)[1].splitlines()
    assert lines[0].startswith("different from step 0") and "seed: 7 in A, 8 in B" in lines[1]
    assert sum("for bold in [0]][0]" in line for line in lines) == 2


def test_unknown_exits_3(tmp_path, command):
    a, b = (trace.folder for trace in record_pair(tmp_path, SAME["identical"], "concise-health"))
    status, out, _ = command(a, b)
    assert status == 3 and "sign flip" in out and "--mode full-health" in out


@pytest.mark.parametrize("words", [[], ["missing"], ["{}", "--rtol", "-1"], ["{}", "--rank", "3"], ["--ranks", "0"]])
def test_errors_of_use_get_one_line(tmp_path, command, words):
    a = record_pair(tmp_path, "")[0].folder
    status, out, err = command(a, *(word.format(a) for word in words))
    assert (status, out, len(err.splitlines())) == (2, "", 1)


@pytest.mark.parametrize("name", ["decomposed softmax", "late change, past evaluation in other batches", "drop last"])
def test_rows_hold_every_execution_once(tmp_path, name):
    a, b = record_pair(tmp_path, DIFFERENT[name].source)
    found = diff(a, b)
    rows = side_by_side(found)
    assert rows.a[rows.a >= 0].tolist() == list(range(len(a)))
    assert sorted(rows.b[rows.b >= 0]) == list(range(len(b)))
    assert np.array_equal(rows.match == Match.ONLY_A, rows.b < 0)
    assert np.array_equal(rows.match == Match.ONLY_B, rows.a < 0)
    assert rows.a[rows.divergence] == found.a.index or rows.b[rows.divergence] == found.b.index


def record_variants(folder, source):
    script = write_script(folder, source)
    for variant in "ab":
        done = cli("run", "-o", folder / variant, "--mode", "full-health", script, variant, env=LOOPBACK)
        assert done.returncode == 0, done.stderr
    return folder / "a", folder / "b"


NUMPY = """
    import sys
    import numpy as np
    B = sys.argv[1] == "b"
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(32, 4)), np.zeros(4)
    y = x @ np.arange(4.0)
    for step in range(6):
        rows = rng.permutation(32)[:8]
        error = x[rows] @ w - y[rows]
        if B:
            print(np.abs(error).max(), {extra})
        gradient = x[rows].T @ error / {divisor}
        w -= 0.1 * gradient
    print(w)
"""


@pytest.mark.parametrize(
    ("extra", "divisor", "kind", "code"),
    [
        ("0", "8", "same", ""),
        ("0", "(7 if B and step > 2 else 8)", "argument", "gradient ="),
        ("rng.normal(size=2)", "8", "random-stream", "rng.permutation"),
    ],
)
def test_numpy_programs(tmp_path, command, extra, divisor, kind, code):
    answer = json.loads(command(*record_variants(tmp_path, NUMPY.format(extra=extra, divisor=divisor)), "--json")[1])
    assert answer["kind"] == kind and (not code or code in answer["a"]["code"]), answer["reason"]


SINGLE_DRAWS = """
    import random, sys
    import numpy as np
    B = sys.argv[1] == "b"
    np.random.seed(0), random.seed(B)
    x, w, names = np.random.randn(64, 4), np.zeros(4), list("abcd")
    for step in range(6):
        if B and step == 3:
            {extra}
        start = np.random.randint(60)
        batch = x[{rows}]
        w -= 0.1 * (batch @ w - 1) @ batch
"""


@pytest.mark.parametrize(
    ("extra", "rows", "kind", "words"),
    [
        ("np.random.rand()", "start : start + 4", "random-stream", "(rand in step 3"),
        ("np.random.shuffle(names)", "start : start + 4", "random-stream", "(shuffle in step 3"),
        ("np.random.default_rng().random()", "start : start + 4", "same", ""),
        ("pass", "B + 1 : 9, :", "data", "[1:9, :] in A and [2:9, :] in B"),
        ("pass", "random.sample(range(64), 32)", "data", "long Python list"),
    ],
)
def test_numpy_rows_that_python_numbers_choose(tmp_path, command, extra, rows, kind, words):
    answer = json.loads(command(*record_variants(tmp_path, SINGLE_DRAWS.format(extra=extra, rows=rows)), "--json")[1])
    assert answer["kind"] == kind and words in answer["reason"], answer["reason"]
    assert "torch" not in (answer["fix"] or "")


def test_tensorflow_programs(tmp_path, command):
    pytest.importorskip("tensorflow")
    source = """
        import sys
        import tensorflow as tf
        B = sys.argv[1] == "b"
        tf.random.set_seed(0)
        x, w = tf.random.normal((16, 4)), tf.Variable(tf.random.normal((4, 2)))
        for step in range(4):
            with tf.GradientTape() as tape:
                hidden = x @ w
                if B:
                    print(float(tf.reduce_max(hidden)))
                loss = tf.reduce_mean(tf.nn.leaky_relu(hidden, 0.1 if B and step > 1 else 0.2) ** 2)
            w.assign_sub(0.1 * tape.gradient(loss, w))
    """
    answer = json.loads(command(*record_variants(tmp_path, source), "--json")[1])
    assert answer["kind"] == "argument" and "alpha" in answer["reason"], answer["reason"]
    assert answer["a"]["op_type"] == "LeakyRelu"


RANKS = """
    import sys
    import torch
    import torch.distributed as dist

    def work(rank, store, B):
        dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        data = torch.randn(2, 8, 4)
        for step in range(4):
            forward = model.module if B and step == 3 else model
            loss = forward(data[rank]).pow(3 if B and rank and step else 2).mean()
            opt.zero_grad()
            loss.backward()
            opt.step()
        dist.destroy_process_group()

    if __name__ == "__main__":
        torch.multiprocessing.spawn(work, (__file__ + sys.argv[1], sys.argv[1] == "b"), 2)
"""


def test_ranks(tmp_path, command):
    a, b = record_variants(tmp_path, RANKS)
    within = json.loads(command(a, "--ranks", 0, 1, "--json")[1])
    assert (within["verdict"], within["ranks"]) == ("same", [0, 1]), within["reason"]
    drifting = json.loads(command(b, "--json")[1])
    assert drifting["kind"] == "unsynchronised" and "differs in step 3" in drifting["reason"], drifting["reason"]

    across = json.loads(command(a, b, "--json")[1])
    assert (across["kind"], across["ranks"], across["a"]["step"]) == ("argument", [1, 1], 1), across["reason"]
    bystander = json.loads(command(a, b, "--rank", 0, "--json")[1])
    assert bystander["kind"] == "other-rank", bystander["reason"]
