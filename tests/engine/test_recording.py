"""Engine programs under the recorder."""

import textwrap
import threading
import weakref

import numpy as np
import pytest
from support import cli, cli_json, line_marked, python, record_source, write_script

import eagerdbg
import eagerdbg.engine as E
from eagerdbg.analysis.computations import computation_names, instruction_text, read_computation
from eagerdbg.engine import observe
from eagerdbg.log.layout import VIEW, Role
from eagerdbg.recorder.tensors import Tensors

START = """
import numpy as np
from eagerdbg import engine
x = np.linspace(0.5, 2, 12, dtype="float32").reshape(4, 3)
w = engine.parameter(np.ones(3), "w", "float32")
"""


def record(folder, source, **options):
    return record_source(folder, START + textwrap.dedent(source), **options)


def executions(run, name=None):
    found = map(run.trace.execution_at, range(len(run)))
    return [each for each in found if name in (None, each.site.op_type)]


def test_an_op_has_its_line_module_and_arguments_by_name(tmp_path):
    run = record(tmp_path, """
        with engine.scope("outer"), engine.scope("inner"):
            y = (0.1 - w).sum(axis=0)  # here
    """)  # fmt: skip
    entered, sub, total = executions(run)
    assert (entered.site.op_type, entered.site.phase) == ("engine.enter", "data")
    assert (sub.site.stack.module, sub.site.stack.user_frame.line) == (
        "outer.inner",
        line_marked(tmp_path / "train.py", "# here"),
    )
    assert run.trace.arguments(sub) == {"x": 0.1, "y": {"operand": 0}}
    assert run.trace.arguments(total) == {"x": {"operand": 0}, "axis": [0], "keepdims": False}
    assert (sub.inputs, total.inputs) == (entered.outputs, sub.outputs)
    assert run.trace.name_of(run.trace.tensor(sub.inputs[0])) == "w"
    assert run.trace.tensor(total.outputs[0]).norm == pytest.approx(-2.7)


def test_a_view_shares_its_storage_unless_it_had_to_copy(tmp_path):
    run = record(tmp_path, "engine.tensor(x).transpose().reshape(12)")
    base, view, copy = (run.trace.tensor(each.outputs[0]) for each in executions(run)[1:])
    assert view.storage == base.storage != copy.storage
    assert view.flags & VIEW and not copy.flags & VIEW
    assert view.spec.strides == (1, 3)


def test_a_backward_op_points_at_its_forward_op(tmp_path):
    run = record(tmp_path, "y = engine.log_softmax(w, axis=0)\ny.sum().backward()")
    (forward,) = executions(run, "engine.log_softmax")
    linked = [each for each in executions(run) if each.forward == forward.index]
    assert linked
    for each in linked:
        assert (each.site.phase, each.site.derivative) == ("backward", "LogSoftmaxBackward")
        assert each.site.stack.user_frame == forward.site.stack.user_frame != each.site.own_stack.user_frame


LOOPS = {
    "optimizer": """
        optimizer = engine.Adam([w])
        for step in range(4):
            optimizer.zero_grad()
            for half in (x[:2], x[2:]):
                loss = engine.tanh(half @ w).sum()
                loss.backward()
            optimizer.step()
            engine.cos(step)
    """,
    "two optimizers": """
        v = engine.parameter(np.ones(3), dtype="float32")
        optimizers = engine.SGD([w]), engine.SGD([v])
        for step in range(4):
            engine.tanh(x @ (w + v)).sum().backward()
            for optimizer in optimizers:
                optimizer.step()
            engine.cos(step)
    """,
    "by hand": """
        velocity = 0
        for step in range(4):
            w.grad = None
            engine.tanh(x @ w).sum().backward()
            with engine.no_grad():
                velocity = 0.9 * velocity + w.grad
                w -= 0.1 * velocity
            engine.cos(step)
    """,
    "functional": """
        def loss(v, unused):
            return engine.tanh(x @ v).sum()
        v = engine.tensor(x[0])
        for step in range(4):
            v = v - 0.1 * engine.grad(loss, (0, 1))(v, v)[0]
            engine.cos(step)
    """,
    "one computation": """
        @engine.computation
        def train(v, x):
            return v - 0.1 * engine.grad(lambda v: engine.tanh(x @ v).sum())(v)
        v = engine.tensor(x[0])
        for step in range(4):
            v = train(v, x)
            engine.cos(step)
    """,
}


def test_ops_that_a_backward_pass_runs_again_are_no_update(tmp_path):
    source = """
        v = engine.parameter(x[0], "v")
        @engine.computation
        def model(x):
            return engine.tanh(x @ v).sum()
        model(x).backward()
    """
    assert [each.site.phase for each in executions(record(tmp_path, source), "engine.matmul")][:2] == ["forward"] * 2


@pytest.mark.parametrize("loop", LOOPS)
def test_steps_are_the_scripts_own(tmp_path, loop):
    run = record(tmp_path, LOOPS[loop])
    counted = [(each.step, run.trace.arguments(each)["x"]) for each in executions(run, "engine.cos")]
    assert counted == [(step, step) for step in range(4)]
    assert {each.step for each in executions(run, "engine.tanh")} == {0, 1, 2, 3}
    assert {each.site.phase for each in executions(run, "engine.tanh")} == {"forward"}
    assert {each.step for each in executions(run) if each.site.phase == "optimizer"} == {0, 1, 2, 3}
    assert run.info().steps == 4
    assert np.isfinite(run.trace.tables["steps"]["loss"][:4]).all()


FAULTS = {
    "read": ("forward", "y = engine.log(w - 1)  # cause\nprint(y.sum() * 0)"),
    "mask that fills a row": (
        "forward",
        """
        scores = engine.where(x > 1.1, x * w, -np.inf)
        p = engine.softmax(scores, axis=-1)  # cause
        p.sum().backward()
        """,
    ),
    "number too large for float16": ("forward", 'y = engine.tensor(x, "float16") * 1e5  # cause\nprint(y.sum())'),
    "bad data": ("data", "y = engine.tensor(x * np.nan)  # cause\n(y @ w).sum().backward()"),
    "update by hand": (
        "backward",
        """
        d = engine.sqrt(w - 1)  # cause
        d.sum().backward()
        with engine.no_grad():
            w -= w.grad
        """,
    ),
    "inside nested computations": (
        "forward",
        """
        @engine.computation
        def inner(y):
            return engine.log(y - 1)  # cause
        @engine.computation
        def outer(y):
            return inner(y * 1).sum()
        outer(w).backward()
        """,
    ),
    "in the gradient of a computation": (
        "backward",
        """
        @engine.computation
        def distance(y):
            y = y - 1
            y = engine.sqrt(y)  # cause
            return y.sum()
        optimizer = engine.SGD([w])
        distance(w).backward()
        optimizer.step()
        """,
    ),
    "in a builder's loop": (
        "forward",
        """
        tracker, number = engine.Tracker(), engine.shape((), "float32")
        test, body, main = (engine.Builder(tracker, name) for name in ("test", "body", "main"))
        engine.isfinite(test.parameter(0, number, "x"))
        engine.exp(body.parameter(0, number, "x"))  # cause
        main.while_loop(test.build(), body.build(), main.parameter(0, number, "x"))
        engine.run(tracker, main.build(), 1.0)
        """,
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_explain_names_the_line(tmp_path, fault):
    phase, source = FAULTS[fault]
    cause = record(tmp_path, source).explain().cause
    assert (cause.line, cause.phase) == (line_marked(tmp_path / "train.py"), phase)
    assert "on purpose" not in cause.reason


def test_masks_are_no_fault_in_a_computation_either(tmp_path):
    run = record(tmp_path, """
        @engine.computation
        def masked(y):
            return engine.where(x[0] > 0.6, y, -np.inf) + np.array([0, 0, -np.inf], "float32")
        scores = masked(w)
        print(scores)
        engine.softmax(scores, axis=0)[1].backward()
    """)  # fmt: skip
    assert run.explain().verdict == "healthy"


def test_a_capsule_holds_values_that_the_arena_has_reused_since(tmp_path):
    run = record(tmp_path, """
        @engine.computation(config=engine.Config(poison=True))
        def f(y):
            return engine.exp(engine.exp(engine.log(y * [1, 2, 3] - 2))).sum()
        print(f(w))
    """)  # fmt: skip
    (log,) = executions(run, "engine.log")
    assert run.value(log.inputs[0]).tolist() == [-1, 0, 1]


def test_a_run_carries_its_graph(tmp_path):
    run = record(tmp_path, """
        @engine.computation
        def inner(y):
            return engine.exp(y) * 2
        @engine.computation
        def outer(y):
            return inner(y + 1).sum()
        outer(w), outer(w)
    """, mode="full-tensor")  # fmt: skip
    first, second = executions(run, "outer")
    graph_id = first.site.graph_id
    assert graph_id == second.site.graph_id and len(run.query(graph=graph_id)) == 2
    assert list(computation_names(run.trace).values()) == ["inner", "outer"]
    found = read_computation(run.trace, graph_id)
    assert [each.name for each in found.embedded.values()] == ["inner"]
    assert instruction_text(2, found.entry.instructions[2]) == "%2 = add(%0, %1) float32[3]"
    assert found.lifetimes[2][:3] == (2, 4, 12) and found.arena_bytes >= 12
    tracker = E.Tracker()
    again = E.run(tracker, tracker.load(found.snapshot), run.value(first.inputs[0]))
    assert again == run.value(first.outputs[0]) == pytest.approx(6 * np.e**2)
    assert read_computation(run.trace, "another") is None


def test_sharding_names_the_device(tmp_path, tracker, b):
    with b.sharding(E.Sharding(("gpu:1",))):
        b.exp(b.parameter(0, E.shape(2, "float32"), "x"))
    with eagerdbg.record(tmp_path / "trace"):
        E.run(tracker, b.build(), [0, 1])
    assert [each.op_type for each in eagerdbg.open(tmp_path / "trace").query(device="gpu:1")] == ["engine.exp", "main"]


def test_only_the_chosen_steps_are_recorded(tmp_path):
    run = record(tmp_path, LOOPS["optimizer"], steps="2:3")
    assert {each.step for each in executions(run)} == {2}
    marks = [run.trace.mark_at(row) for row in range(len(run.trace.tables["marks"]["id"]))]
    assert [mark.name for mark in marks if mark.role is Role.GRADIENT] == ["w"]


def test_a_watched_run_finds_the_step_to_record(tmp_path):
    source = """
        optimizer = engine.SGD([w])
        for step in range(6):
            optimizer.zero_grad()
            engine.sqrt(abs(w * (step - 3))).sum().backward()
            optimizer.step()
    """
    run = record(tmp_path, source, watch=True)
    assert {each.step for each in executions(run)} == {3}
    assert run.trace.tables["steps"]["step"].tolist() == list(range(6))
    assert run.trace.tables["steps"]["loss"][0] == pytest.approx(3 * 3**0.5)
    explanation = run.explain()
    assert explanation.verdict == "unknown" and "--steps" in explanation.advice


def test_it_stops_before_the_weights_are_damaged(tmp_path):
    w = E.parameter([0.0, 1.0], "w")
    optimizer = E.SGD([w])
    with pytest.raises(eagerdbg.StoppedAtFault), eagerdbg.record(tmp_path / "trace", stop_on_fault=True):
        w.sqrt().sum().backward()
        optimizer.step()
    assert w.tolist() == [0, 1]


def test_a_tape_may_span_two_recordings(tmp_path):
    w = E.parameter([1.0, 2.0], "w")
    with eagerdbg.record(tmp_path / "first"):
        loss = E.exp(w * 2).sum()
    with eagerdbg.record(tmp_path / "second"):
        loss.backward()
    run = eagerdbg.open(tmp_path / "second")
    assert run.info().complete and observe.observer is None
    assert {(each.site.phase, each.forward) for each in executions(run)} == {("backward", None)}


def test_recording_keeps_no_array_alive(tmp_path):
    with eagerdbg.record(tmp_path / "trace"):
        w = E.parameter([1.0, 2.0], "w")
        optimizer, y = E.Adam([w]), E.log(w - 1).transpose()
        y.sum().backward()
        optimizer.step()
        arrays = [weakref.ref(each.cell.array) for each in (w, y, w.grad)]
        del w, y, optimizer
        assert [array() for array in arrays] == [None] * 3


def test_threads_are_told_apart(tmp_path):
    threads = [threading.Thread(target=lambda: [E.exp(1.0) for _ in range(200)], name=name) for name in "ab"]
    with eagerdbg.record(tmp_path / "trace"):
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    assert sorted(each.site.thread for each in executions(eagerdbg.open(tmp_path / "trace"))) == [
        *"a" * 200,
        *"b" * 200,
    ]


def test_a_failure_of_the_recorder_leaves_the_program_running(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Tensors, "record", lambda *arguments: 1 / 0)
    with eagerdbg.record(tmp_path / "trace"):
        assert E.grad(lambda x: x * x)(3.0).item() == 6
    assert capsys.readouterr().err.count("recording stopped") == 1


def test_the_command_leaves_the_output_alone_and_keeps_the_op_that_raised(tmp_path):
    script = write_script(tmp_path, START + "print((x @ w).tolist())\nw.reshape([2, 2])  # cause\n")
    plain, recorded = python(script), cli("run", "-o", tmp_path / "trace", script)
    assert (recorded.returncode, recorded.stdout) == (1, plain.stdout)
    last = executions(run := eagerdbg.open(tmp_path / "trace"))[-1]
    assert (last.site.op_type, last.site.stack.user_frame.line) == ("engine.reshape", line_marked(script))
    assert "float32[3]" in run.trace.failure(last.index)


def test_the_demo_explains_its_fault_from_any_folder(tmp_path):
    done = cli("demo", cwd=tmp_path)
    (trace,) = tmp_path.glob("eagerdbg-traces/*")
    assert (done.returncode, done.stderr) == (0, "")
    assert "backward pass of sqrt" in done.stdout and "did no harm" in done.stdout
    assert f"eagerdbg tui eagerdbg-traces/{trace.name}" in done.stdout
    cause = cli_json("explain", trace)["cause"]
    assert (cause["step"], cause["module"]) == (17, "loss") and ".sqrt()" in cause["code"]
    refused = cli("demo", "-o", trace)
    assert (refused.returncode, refused.stdout, len(refused.stderr.splitlines())) == (2, "", 1)


def test_arguments_that_are_equal_and_not_the_same_stay_apart(tmp_path):
    run = record(tmp_path, "for zero in (0.0, -0.0): w * zero")
    assert ["-0.0" in repr(run.show(op.index).arguments) for op in run.query(op="mul")] == [False, True]
