"""The programs are model-labelled, after commonly reported faults. A comment marks the line to name, and its phase."""

import contextlib
import re
import runpy
from pathlib import Path

import pytest
import tensorflow as tf
from support import cli, line_marked, python, record_script, record_source, write_script

import eagerdbg

HERE = Path(__file__).parent
pytestmark = pytest.mark.filterwarnings("ignore:Even though the `tf.config")

TRAINING = """
    import keras
    import numpy as np
    import tensorflow as tf

    keras.utils.set_random_seed(0)
    x = np.random.normal(size=(24, 4)).astype("float32")
    model = keras.Sequential([keras.layers.Dense(3, name="hidden"), keras.layers.Dense(1, name="head")], name="net")
"""


@pytest.mark.parametrize("script", sorted(HERE.glob("faults/*.py")), ids=lambda path: path.stem)
def test_the_line_of_a_fault_is_named(script, tmp_path):
    with contextlib.suppress(tf.errors.InvalidArgumentError), eagerdbg.record(tmp_path / "trace", eager=True):
        runpy.run_path(str(script), run_name="__main__")
    answer, line = eagerdbg.open(tmp_path / "trace").explain(), line_marked(script)
    assert answer.verdict == "fault"
    assert (answer.cause.file, answer.cause.line) == (str(script), line)
    phase = script.read_text().splitlines()[line - 1].partition("# cause")[2].strip()
    assert answer.cause.phase == (phase or "forward")
    assert not tf.config.functions_run_eagerly()


@pytest.mark.parametrize("eager", [True, False])
@pytest.mark.parametrize("script", sorted(HERE.glob("healthy/*.py")), ids=lambda path: path.stem)
def test_decoys_are_healthy(script, eager, tmp_path):
    run = record_script(script, tmp_path / "trace", eager=eager)
    assert run.explain().verdict == "healthy"
    assert not eager or len(run.query(nonfinite=True))


@pytest.mark.parametrize("name", ["custom_loss_in_fit", "masked_row"])
def test_a_fault_inside_a_function_is_put_at_its_call(name, tmp_path):
    script = HERE / "faults" / f"{name}.py"
    cause = record_script(script, tmp_path / "trace").explain().cause
    assert (cause.op_type, cause.line) == ("tf.function", len(script.read_text().splitlines()))
    assert "--eager" in cause.fix


@pytest.mark.parametrize("jit", [False, True])
def test_each_batch_of_fit_is_a_step_and_one_execution(jit, tmp_path):
    source = (
        f"{TRAINING}\n    model.compile('adam', 'mse', jit_compile={jit})\n    model.fit(x, x[:, :1], 8, 2, verbose=0)"
    )
    run = record_source(tmp_path, source)
    assert run.info().steps == 6
    calls = list(run.query(op="tf.function"))[-6:]
    assert [(call.step, call.graph_id) for call in calls] == [(step, "one_step_on_data") for step in range(6)]


def test_eager_fit_has_modules_phases_and_windows(tmp_path):
    source = f"{TRAINING}\n    model.compile('adam', 'mse')\n    model.fit(x, x[:, :1], 8, 2, verbose=0)"
    run = record_source(tmp_path, source, eager=True, steps="2:4")
    assert {op.step for op in run.query()} == {2, 3}
    assert {op.phase for op in run.query()} == {"data", "forward", "backward", "optimizer"}
    products = [(op.phase, op.module) for op in run.query(op="MatMul", step="2")]
    assert products[:3] == [("forward", "net.hidden"), ("forward", "net.head"), ("backward", "net.head")]


def test_the_backward_pass_of_a_function_is_tied_to_its_call(tmp_path):
    source = """
        import tensorflow as tf
        w = tf.Variable([0.0, 1.0])
        root = tf.function(lambda: tf.sqrt(w))
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(root())  # cause
        w.assign_sub(tape.gradient(loss, w))
    """
    cause = record_source(tmp_path, source).explain().cause
    assert (cause.phase, cause.line) == ("backward", line_marked(tmp_path / "train.py"))


@pytest.mark.parametrize(
    ("op_type", "mistake"),
    [
        ("MatMul", lambda x: tf.matmul(x, x)),
        ("AddV2", lambda x: tf.raw_ops.AddV2(x=x, y=[1.0, 2.0])),  # A list takes TensorFlow's slow path.
        ("tf.function", tf.function(lambda x: tf.debugging.check_numerics(x / 0, "x"), autograph=False)),
    ],
)
def test_an_op_that_raises_is_kept_with_its_operand_and_its_error(op_type, mistake, tmp_path):
    with eagerdbg.record(tmp_path / "trace"):
        x = tf.ones((2, 3)) * 2
        with pytest.raises(tf.errors.InvalidArgumentError):
            mistake(x)
    trace = eagerdbg.open(tmp_path / "trace").trace
    (failure,) = trace.notes.failures
    failed = trace.execution(failure.index)
    assert (failed.site.op_type, trace.tensor(failed.inputs[0]).spec.shape) == (op_type, (2, 3))
    assert failure.error.startswith("InvalidArgumentError") and "{{" not in failure.error


def test_a_function_that_rejects_a_nan_leads_to_its_cause(tmp_path):
    source = """
        import tensorflow as tf
        check = tf.function(lambda x: tf.debugging.check_numerics(x, "x"), autograph=False)
        x = tf.math.log(tf.constant([1.0, -1.0]))  # cause
        check(x)
    """
    script = write_script(tmp_path, source)
    with pytest.raises(tf.errors.InvalidArgumentError):
        record_script(script, tmp_path / "trace")
    assert eagerdbg.open(tmp_path / "trace").explain().cause.line == line_marked(script)


def test_a_program_is_unchanged(tmp_path):
    script = write_script(
        tmp_path,
        TRAINING.replace("import keras", "import traceback\n    import keras")
        + """
    model.compile("adam", "mse", jit_compile=True)
    print(model.fit(x, x[:, :1], 8, 2, verbose=0).history, model.predict(x[:2], verbose=0), model(x[:1]))
    for dtype in (tf.dtypes.experimental.float8_e4m3fn, tf.dtypes.experimental.float8_e5m2, tf.bfloat16, tf.complex64):
        print(tf.cast(tf.cast(tf.random.normal([3]) * 1e6, dtype), tf.float32))
    table = tf.Variable(tf.ones((5, 2)))
    with tf.GradientTape() as outer:
        with tf.GradientTape(persistent=True) as inner:
            rows = tf.gather(table, [1, 3]) ** 3
        first = inner.gradient(rows, table)
    print(outer.gradient(first.values, table).values, inner.jacobian(rows, table).shape)
    keras.optimizers.Adam().apply([first], [table])
    print(table, tf.strings.split(["a b"]), tf.ragged.constant([[1.0], []]) * 2, tf.sparse.eye(2).values)
    print(tf.zeros(0) + 1)
    print(tf.quantization.quantize([1.0], 0, 2, tf.quint8).output, tf.Variable("text").read_value())
    print(list(tf.data.Dataset.range(3).map(lambda i: tf.py_function(lambda j: j * 2, [i], tf.int64))))
    for mistake in (lambda: tf.matmul(x, x), lambda: tf.add(table, [1.0] * 3), lambda: tf.gather(x, 99)):
        try:
            mistake()
        except tf.errors.InvalidArgumentError:
            print(traceback.format_exc())
    """,
    )
    plain, recorded = python(script), cli("run", "-o", tmp_path / "trace", script)
    assert (recorded.returncode, recorded.stdout) == (0, plain.stdout)
    assert not re.search("recording stopped|AutoGraph", recorded.stderr)
    run = eagerdbg.open(tmp_path / "trace")
    assert not any(name.startswith("numpy") for name in run.info().op_types)
    outputs = [run.trace.tensor(op.output_tensor_ids[0]) for op in run.query(op="Cast", nonfinite=True)]
    assert {"float8_e4m3fn", "float8_e5m2"} <= {tensor.spec.dtype for tensor in outputs}


def test_a_tensorflow_that_is_only_imported_is_not_started(tmp_path):
    source = """
        import sys, eagerdbg
        with eagerdbg.record(sys.argv[1]):
            from tensorflow.python.eager import context
        print(context.context()._physical_devices)
    """
    assert python(write_script(tmp_path, source), tmp_path / "trace").stdout == "None\n"


def test_arguments_that_are_equal_and_not_the_same_stay_apart(tmp_path):
    source = "import numpy as np, tensorflow as tf\nfor zero in (0.0, -0.0): tf.ones(1) * np.array(zero, 'float32')"
    run = record_source(tmp_path, source)
    assert [repr(run.show(op.index).arguments["y"]) for op in run.query(op="mul")] == ["0.0", "-0.0"]
