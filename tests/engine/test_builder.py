import inspect

import numpy as np
import pytest
from engine.programs import built
from numpy.testing import assert_array_equal

import eagerdbg.engine as E

SCALAR, VECTOR = E.shape(), E.shape(3)
ONE, ROW = np.float32(1), np.float32([1, 2, 3])


def line():
    return inspect.currentframe().f_back.f_lineno


def test_the_first_op_registers_the_computation_once_and_each_op_appends_one_instruction(tracker, b):
    assert str(tracker) == ""
    x = b.parameter(0, VECTOR, "x")
    assert isinstance(b.add(x, b.exp(x)), E.Value)
    assert str(tracker) == "1 v3 main"


def test_parameters_come_in_any_order(tracker, b):
    second, first = b.parameter(1, SCALAR), b.parameter(0, VECTOR)
    first - second
    assert_array_equal(E.run(tracker, b.build(), ROW, 1), [0, 1, 2])


@pytest.mark.parametrize(
    ("numbers", "cause"), [((0, 0), "declared twice"), ((0, 2), "no parameter 1"), ((-1,), "start at 0")]
)
def test_repeated_or_missing_parameter_numbers_are_errors(b, numbers, cause):
    for number in numbers:
        b.parameter(number, SCALAR)
    with pytest.raises(E.BuildError, match=cause):
        b.build()


def test_shapes_are_inferred_with_numpys_broadcasting(b):
    x, y = b.parameter(0, E.shape((2, 1), "float16")), b.parameter(1, VECTOR)
    assert b.shape_of(x * 2.5) == E.shape((2, 1), "float16")
    assert b.shape_of(x + y) == E.shape((2, 3), "float32")
    assert b.shape_of(x > y) == E.shape((2, 3), "bool")
    assert b.shape_of(b.tuple(y, y.sum())) == (VECTOR, SCALAR)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda b, x: x + np.ones(2), r"add\(float32\[3\], float64\[2\]\): the shapes do not broadcast"),
        (lambda b, x: x @ x[:2], "inner dimensions 3 and 2"),
        (lambda b, x: x.sum(axis=1), "axis 1"),
        (lambda b, x: x.sum(axis="rows"), "expected integers"),
        (lambda b, x: x.reshape(2, -1), "3 elements do not fill"),
        (lambda b, x: x[3], "3 does not index axis 0 of size 3"),
        (lambda b, x: x[0, 0], "too many indices"),
        (lambda b, x: x.swapaxes(0, 1), "swapaxes"),
        (lambda b, x: x.astype("complex64"), "not supported"),
        (lambda b, x: b.where(x, x, x), "must be boolean"),
        (lambda b, x: b.take(x, x), "must be integers"),
        (lambda b, x: b.conv2d(x, x), "the weight must be"),
        (lambda b, x: b.cross_entropy(x, [1, 2]), "expected labels"),
        (lambda b, x: b.op("expp", x), "did you mean 'exp'"),
        (lambda b, x: b.op("exp", x, x), "too many positional"),
        (lambda b, x: b.exp(b.tuple(x)), "is a tuple"),
        (lambda b, x: b.tuple(x)[1], "no element 1"),
        (lambda b, x: b.constant([[1], [2, 3]]), "cannot make an array"),
        (lambda b, x: b.parameter(1, (2, 3)), "expected engine.shape"),
        (lambda b, x: b.call(7, x), "handle 7"),
        (lambda b, x: x + E.Builder(b.tracker, "other").constant(1), "another builder, 'other'"),
    ],
)
def test_a_mistake_is_deferred_and_names_its_place_and_cause(b, mistake, cause):
    assert not mistake(b, b.parameter(0, VECTOR)).valid
    with pytest.raises(E.BuildError, match=cause) as raised:
        b.build()
    assert str(raised.value).startswith(f"{__file__}:{mistake.__code__.co_firstlineno}: ")


def test_a_failing_op_adds_nothing_nor_do_later_ones_and_the_first_error_is_kept(tracker, b):
    x = b.parameter(0, VECTOR)
    bad, at = b.clip(x, 0.0, np.ones(2)), line()
    later = [bad + 1, x + x, b.constant(1), bad[0, 1].T, x.reshape(7), E.layer_norm(bad), b.stack([bad, x], 5)]
    assert not any(value.valid for value in later)
    assert tracker.resolve(1).version == 1
    with pytest.raises(E.BuildError, match="clip") as raised:
        b.build()
    assert (raised.value.file, raised.value.line) == (__file__, at)
    assert (raised.value.stack[-1].lineno, raised.value.stack[-1].name) == (at, inspect.currentframe().f_code.co_name)
    with pytest.raises(E.BuildError, match="clip"):
        b.shape_of(bad)


def test_building_nothing_raises(b):
    with pytest.raises(E.BuildError, match="has no ops"):
        b.build()


def test_fail_fast_raises_at_the_op(tracker):
    x = E.Builder(tracker, "main", fail_fast=True).parameter(0, VECTOR)
    with pytest.raises(E.BuildError, match="reshape"):
        x.reshape(2)


def test_a_value_has_no_truth(b):
    with pytest.raises(E.BuildError, match="use where, cond"):
        bool(b.parameter(0, SCALAR) > 0)


def test_the_result_is_the_last_op_unless_another_is_set(tracker, b):
    x = b.parameter(0, SCALAR)
    doubled, _ = x + x, -x
    last = b.build()
    b.set_result(b.tuple(doubled, x))
    x * x
    assert last == E.VersionedHandle(1, 3)
    assert E.run(tracker, last, 3) == -3
    assert E.run(tracker, b.build(), 3) == (6, 3)


def test_metadata_and_sharding_stamp_the_ops_that_follow(tracker, b):
    x, at = b.parameter(0, VECTOR), line()
    tiled = E.Sharding(("gpu:0", "gpu:1", "gpu:2"), tiles=(3,))
    b.set_metadata("Dense", "first", "model.py", 7)
    b.set_sharding("cpu:1")
    x = x + x
    with b.metadata(name="inner"), b.sharding(tiled):
        x, inner_at = x + x, line()
    x = x + x
    b.clear_metadata()
    b.clear_sharding()
    x, last_at = x + x, line()
    outer = (E.Metadata("Dense", "first", "model.py", 7), E.Sharding(("cpu:1",)))
    assert [(each.metadata, each.sharding) for each in tracker.instructions(b.build())] == [
        (E.Metadata("", "", __file__, at), None),
        outer,
        (E.Metadata("", "inner", __file__, inner_at), tiled),
        outer,
        (E.Metadata("", "", __file__, last_at), None),
    ]
    assert_array_equal(E.run(tracker, b.build(), ROW), 16 * ROW)
    with pytest.raises(E.EngineError, match="tiles"):
        E.Sharding(("a", "b"), (3,))


@pytest.fixture
def callee(tracker):
    return lambda function, *arrays: built(function, *arrays, tracker=tracker, name="callee")[1]


@pytest.mark.parametrize("config", [E.Config(planned=False), E.Config(poison=True)])
def test_call_map_reduce_while_loop_and_cond_run_their_computations(tracker, b, callee, config):
    x = b.parameter(0, VECTOR) + 0
    below, double, negate = callee(lambda x: x.sum() < 40, ROW), callee(lambda x: 2 * x, ROW), callee(E.neg, ROW)
    b.tuple(
        b.call(callee(lambda x, y: (x * y, x), ROW, ONE), x, 5),
        b.map(callee(E.gt, ONE, ONE), x, x[::-1]),
        b.reduce(callee(lambda total, x: 10 * total + x, ONE, ONE), b.stack([x, x + 3]), 9, axis=0),
        b.while_loop(below, double, x),
        b.while_loop(below, double, 10 * x),
        b.cond(x[0] > 0, double, negate, x),
        b.cond(False, double, negate, x),
    )
    np.testing.assert_equal(
        E.run(tracker, b.build(), ROW, config=config),
        ((5 * ROW, ROW), [False, False, True], [914, 925, 936], 8 * ROW, 10 * ROW, 2 * ROW, -ROW),
    )


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (
            lambda b, f, x: b.call(f(E.exp, ONE), x),
            r"callee\(float32\[\]\) -> float32\[\] does not take \(float32\[3\]\)",
        ),
        (lambda b, f, x: b.call(f(E.exp, ROW), x, x), "does not take"),
        (lambda b, f, x: b.map(f(E.exp, ROW), x), "does not take"),
        (lambda b, f, x: b.map(f(lambda x: x + ROW, ONE), x), "must give a scalar"),
        (lambda b, f, x: b.map(f(E.add, ONE, ONE), x, x[1:]), "same dimensions"),
        (lambda b, f, x: b.reduce(f(E.exp, ONE), x, 0), "does not take"),
        (lambda b, f, x: b.reduce(f(E.gt, ONE, ONE), x, 0), "must give float32"),
        (lambda b, f, x: b.reduce(f(E.add, ONE, ONE), x, x), "initial value"),
        (lambda b, f, x: b.while_loop(f(lambda x: x > 0, ROW), f(E.exp, ROW), x), "boolean scalar"),
        (lambda b, f, x: b.while_loop(f(lambda x: x[0] > 0, ROW), f(E.sum, ROW), x), "keep the state's shape"),
        (lambda b, f, x: b.cond(True, f(E.exp, ROW), f(E.sum, ROW), x), "must give one shape"),
        (lambda b, f, x: b.cond(x > 0, f(E.exp, ROW), f(E.exp, ROW), x), "predicate"),
    ],
)
def test_control_flow_checks_signatures(b, callee, mistake, cause):
    mistake(b, callee, b.parameter(0, VECTOR))
    with pytest.raises(E.BuildError, match=cause):
        b.build()


def test_a_sub_builders_failure_becomes_the_parents_with_its_name(tracker, b):
    b.constant(1)
    child = b.sub_builder("body")
    _, at = child.parameter(0, VECTOR).reshape(2), line()
    assert child.tracker is tracker
    assert E.Builder(tracker, "main", fail_fast=True).sub_builder("body").fail_fast
    with pytest.raises(E.BuildError, match=f":{at}: in body: reshape"):
        b.build()


def test_calls_run_and_differentiate_up_to_the_nesting_limit_and_are_refused_beyond(tracker, callee):
    handle = callee(lambda x: 3 * x, ONE)
    for _ in range(100):
        handle = callee(lambda x, inner=handle: x.builder.call(inner, x), ONE)
    assert E.run(tracker, E.differentiate(tracker, handle, 0), 1) == 3
    with pytest.raises(E.BuildError, match="nest more than 100"):
        callee(lambda x: x.builder.call(handle, x), ONE)
