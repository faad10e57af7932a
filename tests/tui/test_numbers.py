"""What the pictures and the filter compute, against NumPy, PyTorch and `query`."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import eagerdbg
from eagerdbg.errors import EagerdbgError
from eagerdbg.trace.model import KeptValue
from eagerdbg.trace.query import Filters
from eagerdbg.tui import cells
from eagerdbg.tui.selection import apply_filter, parse_filter
from eagerdbg.tui.series import history_of
from eagerdbg.tui.widgets.chart import NOT_FINITE, dot_columns, plot
from eagerdbg.tui.window import draw_histogram, draw_map, window_on

seeded = settings(derandomize=True, deadline=None, max_examples=100, database=None)


def test_the_series_are_those_that_pytorch_computes(tmp_path):
    torch.manual_seed(0)
    inner = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Linear(8, 2))
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), inner)
    optimizer, batches = torch.optim.SGD(model.parameters(), lr=0.1), torch.randn(4, 5, 4)

    def train(model, optimizer, note):
        for batch in batches:
            loss = model(batch).square().mean()
            optimizer.zero_grad()
            loss.backward()
            note(batch, loss)
            optimizer.step()

    def note(batch, loss):
        hidden = model[0](batch)
        outputs = [output.square().mean().sqrt().item() for output in (hidden.tanh(), inner(hidden))]
        gradient = torch.cat([each.grad.flatten() for each in inner.parameters()]).norm()
        expected.append([loss.item(), gradient.item(), max(outputs)])

    expected, start = [], {name: value.clone() for name, value in model.state_dict().items()}
    train(model, optimizer, note)
    model.load_state_dict(start)
    with eagerdbg.record(tmp_path / "trace"):
        train(model, optimizer, lambda *_: None)
    history = history_of(eagerdbg.open(tmp_path / "trace").trace)
    assert history.modules == ["", "0", "1", "1.0", "1.1"]
    np.testing.assert_allclose(np.transpose([history.loss, history.gradient(2), history.activation(2)]), expected, 1e-5)
    np.testing.assert_allclose([column[2] for column in history.at_step(3)], expected[3][1:], 1e-5)


def test_one_spike_and_one_bad_step_in_a_million_are_drawn():
    values = np.ones(1_000_000)
    values[250_000], values[750_000] = 1e6, np.inf
    lines = [line.plain for line in plot(dot_columns(np.arange(len(values)), 40), values, 40, 5, "blue")]
    assert [line[:7].strip() for line in lines] == ["1e6", "", "1e3", "", "1"]
    top = lines[0][8:]
    assert [at for at, cell in enumerate(top) if cell != " "] == [9, 29] and top[29] == NOT_FINITE


@seeded
@given(arrays.arrays(float, st.integers(1, 50)), st.integers(1, 30), st.integers(1, 8))
def test_any_series_fills_its_chart_exactly(values, width, height):
    lines = plot(dot_columns(np.arange(len(values)), width), values, width, height, "blue")
    assert [line.cell_len for line in lines] == [width + 8] * height
    assert any(NOT_FINITE in line.plain for line in lines) == np.isinf(values).any()


@seeded
@given(st.data(), arrays.array_shapes(min_dims=1, max_dims=4, max_side=5))
def test_a_slice_of_a_partial_tensor_holds_what_numpy_gives(data, shape):
    whole = np.arange(np.prod(shape)).reshape(shape)
    start = [data.draw(st.integers(0, size - 1)) for size in shape]
    kept = KeptValue(whole[tuple(slice(at, None) for at in start)], tuple(start))
    bound = st.sampled_from(["", "0", "1", "3", "-1", "-2", "9"])
    part = st.builds("{}:{}:{}".format, bound, bound, st.sampled_from(["", "2", "3"])) | st.sampled_from(["0", "-1"])
    text = ", ".join(data.draw(st.lists(part, min_size=1, max_size=len(shape))))
    expected = [value for value in np.ravel(eval(f"whole[{text}]")) if value in kept.array]
    if not expected:
        with pytest.raises(EagerdbgError):
            window_on(kept, shape, text)
        return
    window = window_on(kept, shape, text)
    assert window.grid.ravel().tolist() == expected
    for cell in np.ndindex(window.grid.shape):
        assert whole[window.position(*cell)] == window.grid[cell] and window.cell(window.position(*cell)) == cell


@seeded
@given(
    arrays.arrays(
        st.sampled_from(["f2", "f4", "f8", "i8", "u1", "?", "c8"]), arrays.array_shapes(min_dims=0, max_side=9)
    ),
    st.integers(1, 12),
)
def test_the_pictures_of_any_tensor_lose_no_element(array, height):
    window = window_on(KeptValue(array, (0,) * array.ndim), array.shape)
    counts = [line.plain.rpartition(" ")[2] for line in draw_histogram(window, 60, height)]
    assert sum(int(count) for count in counts if count) == array.size
    drawn = "".join(line.plain for line in draw_map(window, 4, height))
    assert ("N" in drawn) == np.isnan(window.real).any()


@pytest.mark.parametrize(
    "text, filters, words",
    [
        ("op:log Step=10:20 --module h.3", Filters(op="log", step="10:20", module="h.3"), []),
        ("phase:bwd --nonfinite Attn", Filters(phase="backward", nonfinite=True), ["attn"]),
        ('file:"my model.py" op: --ph', Filters(file="my model.py"), []),
        ("model.py:12 where op = 'a b'", Filters(where="op = 'a b'"), ["model.py:12"]),
        ("op:where upstream:t9 depth:2", Filters(op="where", upstream="t9", depth=2), []),
        ("--op where step:3", Filters(op="where", step="3"), []),
        ("where", Filters(), ["where"]),
    ],
)
def test_the_filter_as_people_type_it(text, filters, words):
    assert parse_filter(text) == (filters, words)


def test_words_and_filters_select_together(samples):
    run = eagerdbg.open(samples / "healthy")
    rows = apply_filter(run.trace, "HEAD matm step:1:3").rows
    assert rows.tolist() == [row.index for row in run.query(module="head", op="matmul", step="1:3")] != []


@pytest.mark.parametrize("room", range(50, 220, 7))
def test_the_columns_fit_their_room(samples, room):
    trace = eagerdbg.open(samples / "computation").trace
    widths = cells.fit(cells.measure(trace), room)
    assert len(cells.line(cells.cells(trace, 6), widths).plain.rstrip()) <= room
    assert room < 120 or {"step", "phase", "op", "shapes", "health", "device", "graph", "line"} <= widths.keys()
