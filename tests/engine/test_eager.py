import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import eagerdbg.engine as E

CUBE = np.arange(24.0).reshape(2, 3, 4)
S = np.s_


@pytest.mark.parametrize(
    "key",
    [
        *(1, -1, S[:], S[..., 1], S[1, 2, 3], S[None, ..., None], S[:, ::-2], S[5:], S[:, 1:1], S[:, -9::-1], ()),
        *(
            S[[1, 1, 0]],
            S[:, [0, 2], [1, 1]],
            S[1, [0, 2]],
            S[..., np.array([[0], [-1]])],
            CUBE > 20,
            S[:, [True, False, True]],
        ),
    ],
    ids=lambda key: str(key)[:30],
)
def test_indexing_and_its_gradient_follow_numpy(key):
    x = E.parameter(CUBE)
    assert_array_equal(x[key].numpy(), CUBE[key], strict=True)
    x[key].sum().backward()
    expected = np.zeros_like(CUBE)
    np.add.at(expected, key, 1)
    assert_array_equal(x.grad, expected)


def test_numbers_and_arrays_mix_with_tensors_as_in_numpy():
    half, whole = E.tensor([1, 2], "float16"), E.tensor([1, 2], "int32")
    dtypes = [
        half * 2.5,
        2**half,
        np.float32([1, 2]) + half,
        whole + 1,
        whole / 2,
        whole * 0.5,
        E.where(half > 1, half, 0),
    ]
    assert [str(each.dtype) for each in dtypes] == [
        "float16",
        "float16",
        "float32",
        "int32",
        "float64",
        "float64",
        "float16",
    ]
    assert (half * 1e9).tolist() == [np.inf, np.inf]
    assert (1 / (half * 0.0)).tolist() == (-1 / (half * -0.0)).tolist() == [np.inf, np.inf]
    assert (half > 1).sum().item() == 1
    assert f"{half[0]:.2f} {half} {half!r}" == "1.00 [1. 2.] tensor([1., 2.], dtype=float16)"


def test_numpys_ufuncs_are_differentiable_ops():
    assert E.grad(lambda x: np.log(np.float64(3) * np.sqrt(x)))(2.0).item() == pytest.approx(0.25)


def test_no_grad_stops_gradients_inside_a_computation_too():
    def function(x):
        with E.no_grad():
            frozen = x * x
        return x * frozen

    assert E.grad(function)(3.0).item() == E.grad(E.computation(function))(3.0).item() == 9


def test_a_tensor_shares_no_memory_with_the_callers_arrays():
    data = np.ones(2)
    x = E.tensor(data)
    data[0] = x.numpy()[1] = np.asarray(x)[1] = 5
    assert x.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda x: x @ x, r"matmul\(float64\[2,3\], float64\[2,3\]\): the inner dimensions 3 and 2 differ"),
        (lambda x: x[[5]], "take: index 5 is out of bounds"),
        (lambda x: x[7], "7 does not index axis 0"),
        (lambda x: x + "one", "not supported"),
        (lambda x: x.item(), "not a single number"),
        (lambda x: x.backward(), "only a float scalar"),
        (lambda x: x.detach().sum().backward(), "depends on no parameter"),
        (lambda x: x.assign([1.0]), "cannot assign"),
        (lambda x: x.__isub__(1), "no_grad"),
        (lambda x: E.SGD([x * 2]), "not made by engine.parameter"),
        (lambda x: E.grad(E.sum)(np.arange(3)), "only floats"),
    ],
)
def test_a_mistake_names_the_users_line_and_the_cause(mistake, cause):
    with pytest.raises(E.EngineError, match=f"test_eager.py:{mistake.__code__.co_firstlineno}: .*{cause}"):
        mistake(E.parameter(np.ones((2, 3))))


def test_gradients_accumulate_and_use_the_values_that_the_forward_pass_saw():
    x = E.parameter(3.0)
    square = x * x
    with E.no_grad():
        x -= 1
        assert not (x * x).requires_grad
    square.backward()
    (x * x).backward()
    assert (x.item(), x.grad.item()) == (2, 6 + 4)


def test_clipping_one_gradient_in_place_leaves_the_others():
    x, y = E.parameter(1.0), E.parameter(1.0)
    (x + y).backward()
    x.grad *= 0.5
    assert (x.grad.item(), y.grad.item()) == (0.5, 1)


def test_tied_weights_are_updated_once_and_copies_are_parameters_of_their_own():
    w = E.parameter(1.0, "w")
    copies = [copy.deepcopy(w), pickle.loads(pickle.dumps(w))]
    (w + copies[0] + copies[1]).backward()
    E.SGD([w, w], lr=0.25).step()
    assert [(each.name, each.item(), each.grad.item()) for each in (w, *copies)] == [("w", 0.75, 1), *[("w", 1, 1)] * 2]


def test_grad_takes_containers_nests_and_keeps_no_tape_in_a_plain_loop():
    gradients = E.grad(lambda p, k: (p["w"][0] * p["b"]).sum() * k)({"w": [np.ones(2), 1.0], "b": 3.0}, 2)
    assert (gradients["w"][0].tolist(), gradients["w"][1].item(), gradients["b"].item()) == ([6, 6], 0, 4)
    assert not gradients["b"].requires_grad
    assert E.grad(E.grad(lambda x: x**3))(2.0).item() == 12
    assert E.grad(lambda x: x * E.grad(lambda y: x + y)(x))(5.0).item() == 1


def test_a_function_is_traced_once_per_signature_and_runs_as_one_computation(tracker):
    traces = []

    @E.computation(tracker=tracker)
    def scale(x, by, *, extra):
        traces.append(by)
        return {"scaled": x * by, "both": (x.sum(), extra["bias"])}

    for x, by in [(CUBE, 2), (CUBE + 1, 2), (CUBE[0], 2), (CUBE, 3)]:
        result = scale(x, by, extra={"bias": E.tensor(7)})
        assert_array_equal(result["scaled"], x * by)
        assert [each.item() for each in result["both"]] == [x.sum(), 7]
    assert traces == [2, 2, 3]
    assert tracker.signature(scale.build(CUBE, 2, extra={"bias": np.int64(1)})).name == "scale"


def test_a_computation_sees_updates_of_the_parameters_that_it_captures_and_trains_them():
    def train(wrap):
        w = E.parameter(np.ones((4, 2)))
        layer = wrap(lambda x: (E.tanh(x @ (w * 0.1)), x.argmax()))
        loss = wrap(lambda x: (layer(x)[0] ** 2).mean())
        optimizer = E.Adam([w], lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            loss(E.tensor(CUBE / 24)).backward()
            optimizer.step()
        return w.numpy()

    assert_allclose(train(E.computation), train(lambda function: function))


def test_grad_and_computation_compose_in_either_order():
    def cube(x):
        return (x**3).sum()

    x = np.array([1.0, 2.0])
    assert E.computation(E.grad(cube))(x).tolist() == E.grad(E.computation(cube))(x).tolist() == [3, 12]
    assert E.grad(E.grad(E.computation(cube)))(2.0).item() == 12


def test_a_computation_that_fails_names_the_line_that_built_the_op():
    def lookup(x, index):
        return x[index]

    with pytest.raises(E.EngineError, match=f":{lookup.__code__.co_firstlineno + 1} in lookup: take: index 9"):
        E.computation(lookup)(CUBE, np.array([9]))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [((), "takes 1 arguments, not 0"), ((1, 2), "not 2"), ((np.ones(2),), r"argument 0 .* but found float64\[2\]")],
)
def test_arguments_that_do_not_fit_are_named(tracker, b, arguments, cause):
    b.parameter(0, E.shape(2))
    with pytest.raises(E.EngineError, match=cause):
        E.run(tracker, b.build(), *arguments)


def test_the_engine_imports_no_recorder_and_no_framework():
    code = "import sys, eagerdbg.engine; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "eagerdbg.engine" in modules
    assert not [name for name in modules if name.startswith(("eagerdbg.recorder", "eagerdbg.log", "torch", "duckdb"))]
