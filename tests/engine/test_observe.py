import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from engine.programs import built
from numpy.testing import assert_array_equal

import eagerdbg.engine as E
from eagerdbg.engine import observe

ROW = np.float32([1, 4, 9])


class Log(observe.Observer):
    """Numbers the values as a recorder would."""

    def __init__(self):
        self.ops, self.notes, self.runs, self._ids = [], [], [], itertools.count(1)

    def id(self, cell):
        cell.tag = cell.tag or next(self._ids)
        return cell.tag

    def on_op(self, op, operands, attrs, results, origin):
        event = SimpleNamespace(op=op, attrs=dict(attrs), origin=origin, values=[cell.array.copy() for cell in results])
        event.inputs, event.outputs = [self.id(cell) for cell in operands], [self.id(cell) for cell in results]
        event.numbers = [cell.array.item() for cell in operands if cell.number is not None]
        self.ops.append(event)
        return event

    def on_failure(self, op, operands, attrs, error, origin):
        self.notes.append(("failure", op, [cell.array.shape for cell in operands]))

    def on_read(self, value):
        self.notes.append(("read", self.id(value)))

    def on_loss(self, loss):
        self.notes.append(("loss", self.id(loss)))

    def on_update(self, optimizer, parameters):
        self.notes.append(
            (
                type(optimizer).__name__,
                [(name, self.id(value), self.id(gradient)) for name, value, gradient, _ in parameters],
            )
        )

    def on_update_end(self, optimizer, parameters):
        self.notes.append(("updated", [self.id(each.value) for each in parameters]))

    def on_run_end(self, run, results):
        self.runs.append((run, results and [self.id(cell) for cell in results]))
        return run

    def only(self, op):
        (event,) = (each for each in self.ops if each.op == op)
        return event


@pytest.fixture
def log():
    log = Log()
    previous = observe.subscribe(log)
    yield log
    assert observe.subscribe(previous) is log


def test_a_training_step_tells_its_phases_loss_parameters_and_forward_ops(log):
    with E.scope("net"), E.scope("head"):
        w = E.parameter(ROW, "w")
        root = E.sqrt(w)
    loss = root.sum(-1)
    loss.backward()
    E.SGD([w], lr=0.5).step()
    sqrt, total, division, update = map(log.only, ("sqrt", "sum", "div", "add_scaled"))
    assert (total.inputs, total.attrs) == (sqrt.outputs, {"axis": (0,), "keepdims": False})
    assert (sqrt.origin[:3], total.origin.module) == (("forward", "net.head", None), "")
    assert division.origin[:3] == ("backward", "net.head", sqrt)
    assert (update.origin.phase, update.numbers) == ("optimizer", [-0.5])
    assert log.notes == [
        ("loss", *total.outputs),
        ("SGD", [("net.head.w", *sqrt.inputs, *division.outputs)]),
        ("updated", update.outputs),
    ]


@pytest.mark.parametrize(
    "read", [float, int, bool, str, repr, np.asarray, E.Tensor.numpy, E.Tensor.tolist, "{:.1f}".format]
)
def test_every_way_of_reading_a_value_is_reported(log, read):
    read(E.exp(1.0))
    assert log.notes == [("read", *log.only("exp").outputs)]


def test_a_failing_op_is_reported_with_its_operands(log):
    for mistake in (lambda x: x + np.ones(2), lambda x: x[[7]]):
        with pytest.raises(E.EngineError):
            mistake(E.tensor(ROW))
    assert log.notes == [("failure", "add", [(3,), (2,)]), ("failure", "take", [(3,), (1,)])]


def test_each_op_is_reported_once_with_its_location_and_device_however_many_results_it_has(log, tracker, b):
    pair = built(lambda x: (-x, x * x), ROW, tracker=tracker, name="pair")[1]
    x = b.parameter(0, E.shape(3))
    with b.metadata(source_file="model.py", source_line=7), b.sharding("gpu:1"):
        b.call(pair, E.sqrt(x))
    E.run(tracker, b.build(), ROW)
    sqrt, neg, mul, call = log.ops
    assert (sqrt.origin.metadata.place, str(sqrt.origin.sharding)) == ("model.py:7", "gpu:1")
    assert neg.origin.metadata.source_file == __file__
    assert call.inputs == neg.inputs == sqrt.outputs
    assert call.outputs == neg.outputs + mul.outputs


def test_each_run_is_reported_with_its_name_graph_id_snapshot_and_lifetimes(log, tracker, b):
    result = -E.sqrt(b.parameter(0, E.shape(3)))
    early = b.build()
    result.sum()
    for handle in (early, early, b.build()):
        E.run(tracker, handle, ROW)
    (first, results), (second, _), (third, _) = log.runs
    assert (first.program.name, results) == ("main", log.ops[1].outputs)
    assert first.program.graph_id == second.program.graph_id != third.program.graph_id
    assert ({at: life[:3] for at, life in first.lifetimes.items()}, first.arena_bytes) == (
        {1: (1, 3, 12), 2: (2, 3, 12)},
        76,
    )
    assert_array_equal(E.run(tracker, tracker.load(first.program.snapshot()), ROW), [-1, -2, -3])


def test_values_are_reported_before_their_buffers_are_reused(log):
    tracker, handle = built(lambda x: x + x + x + x + x, ROW)
    E.run(tracker, handle, ROW, config=E.Config(poison=True))
    assert len({life.offset for life in log.runs[0][0].lifetimes.values()}) == 2
    assert_array_equal([event.values[0] for event in log.ops], [k * ROW for k in (2, 3, 4, 5)])


def test_a_differentiated_computation_tells_its_loss_and_forward_ops(log):
    tracker, handle = built(lambda x: E.sqrt(x).sum(), ROW)
    E.run(tracker, E.differentiate(tracker, handle, 0), ROW)
    assert log.only("div").origin[:3] == ("backward", "", log.only("sqrt"))
    assert log.notes == [("loss", *log.only("sum").outputs), ("read", *log.only("div").outputs)]


def test_data_flows_unbroken_into_and_out_of_a_tracked_function(log):
    E.sin(E.computation(E.sqrt)(-E.parameter(ROW))).sum().backward()
    assert log.only("sin").inputs == log.ops[1].outputs
    assert log.ops[1].inputs == log.ops[0].outputs
    assert log.only("div").origin.phase == "backward"
    assert log.only("div").origin.forward.op == "sqrt"
