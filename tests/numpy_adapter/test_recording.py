"""What a NumPy trace holds, and which programs get one."""

import json
import os
import pty
import subprocess
from pathlib import Path

import pytest
from support import cli, cli_json, line_marked, write_script

import eagerdbg
from eagerdbg.errors import EagerdbgError
from eagerdbg.log.layout import VIEW, WRITTEN
from eagerdbg.recorder.adapters.numpy.survey import is_numpy_script
from eagerdbg.recorder.frameworks import Frameworks
from eagerdbg.vocabulary import common_name

TRAINING = """
    import sys
    import numpy as np

    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(24, 3)), np.ones(24)
    y[16:] = 0
    layers = {"w": np.zeros(3), "b": np.zeros(1)}
    for epoch in range(2):
        for start in range(0, 24, 8):
            x, t = X[start : start + 8], y[start : start + 8]
            p = 1 / (1 + np.exp(-x @ layers["w"] - layers["b"] * len(sys.argv)))  # differs
            scale = t.sum() if epoch else 8
            loss = -np.sum(t * np.log(p)) / scale  # cause
            grads = {"w": x.T @ (p - t) / 8, "b": np.mean(p - t)}
            for name in layers:
                layers[name] -= 0.1 * grads[name]
            print(loss)
"""


def record(folder, source, *options, arguments=(), trace="trace"):
    done = cli("run", "-o", folder / trace, *options, write_script(folder, source), *arguments)
    assert "recording stopped" not in done.stderr
    return eagerdbg.open(folder / trace)


def test_ops_have_their_data_flow_arguments_views_and_writes(tmp_path):
    source = """
        import numpy as np
        a = np.array([[1.0, 2.0], [3.0, 4.0]])
        row = a[1]
        row *= 2
        np.linalg.solve(a, row).clip(0, max=1)
        np.add.reduce(a, axis=0, out=row)
        try:
            a @ np.ones(3)
        except ValueError:
            pass
    """
    trace = record(tmp_path, source).trace
    ops = [trace.execution(index) for index in range(len(trace))]
    assert [op.site.name for op in ops] == ["enter", "slice", "mul", "solve", "clip", "sum", "ones", "matmul"]
    array, view, doubled, solved, clipped, reduced, _, failed = ops
    assert view.inputs == array.outputs
    assert trace.tensor(view.outputs[0]).flags & VIEW
    assert trace.tensor(doubled.outputs[0]).flags & WRITTEN
    assert doubled.outputs[0] in trace.tensor(solved.inputs[0]).sighting.parents
    assert list(trace.arguments(clipped).values()) == [{"operand": 0}, 0, 1]
    assert trace.arguments(reduced)["out"] == {"destination": True}
    assert [(each.index, each.error[:10]) for each in trace.notes.failures] == [(failed.index, "ValueError")]


def test_steps_are_the_updates_and_phases_follow_the_source(tmp_path):
    run = record(tmp_path, TRAINING)
    assert [op.step for op in run.query(op="log")] == list(range(6))
    assert {op.line: op.phase for op in run.query(step="1") if op.line > 13} == {
        14: "forward",
        15: "backward",
        17: "optimizer",
    }
    assert run.explain().cause.step == 5


def test_a_window_of_steps_and_the_watch(tmp_path):
    window = record(tmp_path, TRAINING, "--steps", "4:6")
    assert {op.step for op in window.query()} == {4, 5}
    assert window.explain().cause.line == line_marked(tmp_path / "train.py")
    watched = record(tmp_path, TRAINING, "--watch", trace="watched")
    assert {op.step for op in watched.query()} == {5}
    assert watched.explain().verdict != "healthy"


def test_a_parameter_that_went_bad_before_the_window_is_still_one(tmp_path):
    source = """
        import numpy as np
        w, with_holes = np.ones(2), np.array([np.nan, 1.0])
        for step in range(6):
            grad = w * np.sqrt(1.0 - step)
            with_holes -= 0.1 * grad
            w -= 0.1 * grad
    """
    damage = record(tmp_path, source, "--steps", "4:5").explain().damage
    assert (damage.what, damage.step) == ("the parameter w", 4)


def test_a_run_stops_at_its_fault(tmp_path):
    script = write_script(tmp_path, TRAINING + "    print('end')")
    done = cli("run", "-o", tmp_path / "trace", "--stop-on-fault", script)
    assert (done.returncode, len(done.stdout.splitlines())) == (1, 5)  # The losses of the good steps.
    assert f"train.py:{line_marked(script)}" in done.stderr


@pytest.mark.parametrize("option", ["--stop-on-fault", "--break-on=fault"])
def test_a_program_that_stops_itself_at_a_bad_loss_ends_as_usual(option, tmp_path):
    script = Path(__file__).parent / "faults" / "stops_when_diverged.py"
    done = cli("run", "-o", tmp_path / "trace", option, script, stdin=subprocess.DEVNULL)
    assert (done.returncode, done.stdout) == (0, "stopped at 3\n")
    assert "Traceback" not in done.stderr and "debugger" not in done.stderr
    run = eagerdbg.open(tmp_path / "trace")
    assert run.info().complete
    assert run.explain().cause.line == line_marked(script)


@pytest.mark.parametrize(
    ("condition", "expected"),
    [("op=log,step=1", "(1, 'numpy.log', 0, 8)"), ("fault", "(5, 'numpy.divide', 1, 16)")],
)
def test_pdb_opens_in_the_programs_frame(condition, expected, tmp_path):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"p hit.step, hit.op_type, epoch, start\ncontinue\n")
    script = write_script(tmp_path, TRAINING)
    done = cli("run", "-o", tmp_path / "trace", "--break-on", condition, script, stdin=terminal, timeout=120)
    assert expected in done.stdout
    assert (done.returncode, eagerdbg.open(tmp_path / "trace").info().steps) == (0, 6)


def test_a_module_breakpoint_is_said_to_be_of_no_use(tmp_path):
    done = cli("run", "-o", tmp_path / "trace", "--break-on", "module=head", write_script(tmp_path, TRAINING))
    assert done.stderr.count("--break-on finds no module in NumPy code") == 1


def test_the_other_analyses_read_it(tmp_path):
    for trace, arguments in [("a", ()), ("again", ()), ("b", ("twice",))]:
        record(tmp_path, TRAINING, "--mode", "full-health", arguments=arguments, trace=trace)
    assert cli_json("diff", tmp_path / "a", tmp_path / "again")["verdict"] == "same"
    assert cli_json("diff", tmp_path / "a", tmp_path / "b")["a"]["line"] == line_marked(
        tmp_path / "train.py", "# differs"
    )
    assert cli_json("replay", tmp_path / "a")["reproduced"]
    assert cli_json("memory", tmp_path / "a")["peak_bytes"] >= 24 * 4 * 8
    assert cli_json("lint", tmp_path / "a")["findings"]


def test_code_that_has_long_run_on_plain_numbers_wakes_for_an_array(tmp_path):
    source = """
        import numpy as np

        class Ratio:
            def value(self):
                return self.top / self.bottom  # cause

        ratio, zeros = Ratio(), np.zeros(2)
        for i in range(1, 5000):
            ratio.top = ratio.bottom = float(i)
            ratio.value()
        ratio.top = ratio.bottom = zeros
        print(ratio.value().sum())
    """
    assert record(tmp_path, source).explain().cause.line == line_marked(tmp_path / "train.py")


def test_a_write_by_compiled_code_is_an_op(tmp_path):
    source = """
        import numpy as np
        from scipy.linalg import blas
        x = np.ones(3)
        blas.dscal(np.inf, x)  # cause
        print((x - x.mean()).sum())
    """
    (write,) = record(tmp_path, source).query(nonfinite=True, limit=1)
    assert write.line == line_marked(tmp_path / "train.py")


@pytest.mark.parametrize(
    ("source", "helper", "expected"),
    [
        ("import numpy", "", True),
        ("from package import helper", "from sklearn import svm", True),
        ("import json, package.helper", "", False),
        ("import numpy\nfrom package.helper import f", "from . import deep", False),
        ("import numpy\ndef main():\n    import tensorflow", "", False),
        ("import numpy\nfrom eagerdbg import engine", "", False),
        ("import numpy, package.helper", "try:\n    import torch\nexcept ImportError:\n    pass", True),
        ("import numpy\ntry:\n    import torch\nexcept ImportError:\n    raise SystemExit", "", False),
    ],
)
def test_the_framework_is_chosen_from_the_imports(source, helper, expected, tmp_path, monkeypatch):
    (tmp_path / "package").mkdir()
    write_script(tmp_path / "package", helper, "helper.py")
    write_script(tmp_path / "package", "import torch.nn", "deep.py")
    monkeypatch.syspath_prepend(tmp_path)
    assert is_numpy_script(source.encode()) is expected


def test_a_package_is_run_as_a_module(tmp_path):
    (tmp_path / "my package é").mkdir()
    folder = tmp_path / "my package é"
    (folder / "job").mkdir()
    write_script(folder / "job", "import sys\nassert 'numpy' not in sys.modules\nfrom . import model", "__main__.py")
    write_script(folder / "job", "import numpy as np\nprint(np.log(-np.ones(1)))", "model.py")
    assert cli("run", "-o", tmp_path / "trace", "-m", "job", cwd=folder).returncode == 0
    assert eagerdbg.open(tmp_path / "trace").explain().cause.file == str(folder / "job" / "model.py")


def test_framework_names():
    Frameworks(" PyTorch, NumPy")
    for names in ("jax", ","):
        with pytest.raises(EagerdbgError, match="torch, tensorflow, engine, numpy"):
            Frameworks(names)


def test_a_nan_is_followed_from_pytorch_into_numpy_only_on_request(tmp_path):
    source = """
        import sys
        import numpy as np
        import torch

        X = np.random.default_rng(0).normal(size=(16, 3))
        X[:, 1] = 2
        X = (X - X.mean(0)) / X.std(0)  # cause
        model = torch.compile(lambda x, w: (x @ w).square().mean(), backend="eager", fullgraph=True)
        w = torch.ones(3, requires_grad=True)
        optimizer = torch.optim.SGD([w], 0.1)
        for batch in torch.utils.data.DataLoader(X.astype("float32"), batch_size=4):
            model(batch, w).backward()
            optimizer.step()
        print(json.dumps("eagerdbg.recorder.adapters.numpy.loader" in sys.modules))
    """.replace("import sys", "import json, sys")
    both = record(tmp_path, source, "--framework", "numpy")
    assert both.explain().cause.line == line_marked(tmp_path / "train.py")
    assert both.info().steps == 4
    assert json.loads(cli("run", "-o", tmp_path / "alone", tmp_path / "train.py").stdout) is False


@pytest.mark.parametrize(
    "names",
    [
        ("div", "aten.div.Tensor", "numpy.divide", "RealDiv"),
        ("sum", "numpy.ndarray.sum", "numpy.add.reduce", "Sum"),
        ("where", "aten.where.self", "numpy.where", "Select", "SelectV2"),
        ("enter", "numpy.loadtxt.enter", "pandas.values.enter", "h5py.read.enter", "IteratorGetNext"),
        ("norm", "aten.linalg_vector_norm.default", "numpy.linalg.norm"),
    ],
)
def test_frameworks_share_names(names):
    assert {common_name(name) for name in names} == {names[0]}


def test_weight_decay_does_not_make_the_parameter_a_gradient(tmp_path):
    source = """
        import numpy as np
        w = np.ones(3)
        for step in range(4):
            loss = np.log(w * (2 - step)).mean()
            w -= 0.01 * w
    """
    cli("run", "-o", tmp_path / "trace", write_script(tmp_path, source))
    cause = cli_json("explain", tmp_path / "trace")["cause"]
    assert (cause["op_type"], cause["phase"], cause["step"]) == ("numpy.log", "forward", 2)


def test_arguments_that_are_equal_and_not_the_same_stay_apart(tmp_path):
    run = record(tmp_path, "import numpy as np\nx = np.ones(2)\nfor zero in (0, 0.0, -0.0, False): x * zero")
    zeros = [repr(run.show(op.index).arguments["x2"]) for op in run.query(op="mul")]
    assert zeros == ["0", "0.0", "-0.0", "False"]
