import numpy as np
import pytest
from engine.programs import built, central_differences
from numpy.testing import assert_allclose, assert_array_equal

import eagerdbg.engine as E

ROW = np.array([0.5, -1.0, 2.0])


def test_backward_ops_point_at_their_forward_op_and_its_source_line():
    def loss(x):
        root = E.sqrt(x)
        return root.sum()

    tracker, forward = built(loss, ROW)
    instructions = tracker.instructions(E.differentiate(tracker, forward, 0))
    (division,) = (each for each in instructions if each.op == "div")
    assert instructions[division.forward].op == "sqrt"
    assert (division.metadata.source_line, division.metadata.phase) == (loss.__code__.co_firstlineno + 1, "backward")


@pytest.mark.parametrize("sign", [1, -1])
def test_gradients_flow_through_calls_conds_maps_and_tuples(tracker, sign):
    pair = built(lambda x, n: (x * x * n, x.sum() > 0, E.sin(x)), ROW, 2, tracker=tracker)[1]
    branches = [built(each, ROW, ROW, tracker=tracker)[1] for each in (E.mul, lambda x, y: E.cos(x))]
    scalar = built(lambda x, y: E.tanh(x * y), 1.0, 1.0, tracker=tracker)[1]

    def loss(x, y):
        b = x.builder
        squares, test, sines = b.call(pair, x, 2)
        nested = b.tuple(b.tuple(squares, y), sines)
        return (b.cond(test, *branches, nested[1], y) + b.map(scalar, nested[0][0], nested[0][1])).sum()

    arrays = [sign * ROW, ROW + 0.3]
    forward = built(loss, *arrays, tracker=tracker)[1]
    expected = central_differences(E.Executable(tracker.lower(forward)), arrays)
    assert_allclose(E.run(tracker, E.differentiate(tracker, forward), *arrays), expected, rtol=1e-6, atol=1e-8)


def test_an_unused_result_of_a_call_adds_no_nan(tracker):
    both = built(lambda x: (x * 2, E.sqrt(x)), 0.0, tracker=tracker)[1]
    forward = built(lambda x: x.builder.call(both, x)[0], 0.0, tracker=tracker)[1]
    assert E.run(tracker, E.differentiate(tracker, forward, 0), 0.0) == 2


def test_unused_and_detached_parameters_get_zeros():
    tracker, forward = built(lambda x, y, n, z: (x * y.detach() * n).sum(), ROW, ROW, 2, ROW)
    assert_array_equal(E.run(tracker, E.differentiate(tracker, forward), ROW, ROW, 2, ROW), [2 * ROW, 0 * ROW, 0 * ROW])


def test_an_op_without_a_gradient_rule_is_named_with_its_line(tracker):
    add = built(E.add, 1.0, 1.0, tracker=tracker)[1]
    forward = built(lambda x: x.builder.reduce(add, x, 0), ROW, tracker=tracker)[1]
    with pytest.raises(E.GradientError, match=r"test_gradients.py:\d+: reduce has no gradient rule"):
        E.differentiate(tracker, forward)


def test_only_a_float_scalar_is_differentiated_and_only_by_floats():
    with pytest.raises(E.GradientError, match=r"not float64\[3\]"):
        E.differentiate(*built(E.exp, ROW))
    with pytest.raises(E.GradientError, match="no parameter 1 that holds floats"):
        E.differentiate(*built(E.mul, 1.0, 2), wrt=1)
