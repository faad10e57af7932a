"""`--stop-on-fault`, `--break-on` and `--watch`, op by op and around a `tf.function`."""

import builtins
import math
import sys
from pathlib import Path

import pytest
import tensorflow as tf
from support import line_marked, record_script

import eagerdbg

HERE = Path(__file__).parent
FIT = HERE / "faults" / "custom_loss_in_fit.py"  # Its step 2 is bad.


@pytest.fixture
def hits(monkeypatch):
    """The function that the debugger opens in, with the step and the op, for each break."""
    found = []

    def debugger(frame):
        found.append((frame.f_code.co_name, builtins.hit.step, builtins.hit.op_type))

    monkeypatch.setattr(sys, "breakpointhook", debugger)
    return found


@pytest.mark.parametrize(("eager", "op_type"), [(True, "RealDiv"), (False, "tf.function")])
def test_fit_stops_in_the_bad_step(eager, op_type, tmp_path):
    with pytest.raises(eagerdbg.StoppedAtFault):
        record_script(FIT, tmp_path / "trace", stop_on_fault=True, eager=eager)
    run = eagerdbg.open(tmp_path / "trace")
    assert run.explain().cause.op_type == op_type
    assert max(op.step for op in run.query()) == 2


@pytest.mark.filterwarnings("error:Even though the `tf.config")
def test_eager_gives_the_program_no_new_warning(tmp_path):
    with eagerdbg.record(tmp_path / "trace", eager=True):
        assert [int(each) for each in tf.data.Dataset.range(2).map(lambda x: x + 1)] == [1, 2]


def test_a_bad_gradient_is_not_applied(tmp_path):
    w, optimizer = tf.Variable([0.0, 1.0]), tf.keras.optimizers.SGD()
    with pytest.raises(eagerdbg.StoppedAtFault), eagerdbg.record(tmp_path / "trace", stop_on_fault=True):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sqrt(w))
        optimizer.apply_gradients([(tape.gradient(loss, w), w)])
    assert w.numpy().tolist() == [0, 1]


def test_a_step_that_the_scaler_skips_does_not_stop_the_run(tmp_path):
    run = record_script(HERE / "healthy" / "loss_scaling.py", tmp_path / "trace", stop_on_fault=True, eager=True)
    assert run.info().steps == 8


def test_a_breakpoint_opens_in_the_programs_frame(hits, tmp_path, capsys):
    run = record_script(FIT, tmp_path / "trace", break_on="op=sum,step=2", eager=True)
    assert hits[:2] == [("missed_positives", 2, "Sum")] * 2
    assert "add --eager" not in capsys.readouterr().err
    assert run.explain().cause.line == line_marked(FIT)


@pytest.mark.parametrize(("condition", "steps"), [("op=MatMul", []), ("module=dense", []), ("op=tf.function", [2, 3])])
def test_a_breakpoint_that_cannot_reach_into_a_function_says_so(condition, steps, hits, tmp_path, capsys):
    record_script(FIT, tmp_path / "trace", break_on=f"{condition},step=2:4")
    assert [step for _, step, _ in hits] == steps
    assert capsys.readouterr().err.count("inside a tf.function: add --eager") == (0 if steps else 1)


@pytest.mark.parametrize("eager", [True, False])
def test_the_watch_finds_the_bad_step(eager, tmp_path):
    answer = record_script(FIT, tmp_path / "trace", watch=True, eager=eager).explain()
    assert answer.verdict == "unknown"
    assert "--steps 1:3" in str(answer)


def test_the_watch_sees_the_loss_of_a_function_whose_weights_stay_finite(tmp_path):
    w = tf.Variable(3.0)

    @tf.function
    def train():
        w.assign_sub(1.0)
        return 1 / w

    with eagerdbg.record(tmp_path / "trace", watch=True):
        for _ in range(4):
            train()
    run = eagerdbg.open(tmp_path / "trace")
    assert [row["loss"] for row in run.sql("SELECT loss FROM steps ORDER BY step")] == [0.5, 1, math.inf, -1]
    assert "the loss in step 2" in str(run.explain())
