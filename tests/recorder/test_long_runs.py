"""Windows, the flight recorder, the disk budget and `--watch`."""

import contextlib
import random

import numpy as np
import pytest
import torch
from support import line_marked, record_source
from torch import nn

import eagerdbg

PROGRAM = """
    import torch
    from torch import nn

    class Net(nn.Linear):
        def forward(self, x):
            scores = super().forward(x) + self.mask
            return scores.softmax(-1) + (x * self.weight[0]).abs().sqrt()  # cause

    torch.manual_seed(0)
    model = Net(3, 3)
    model.register_buffer("mask", torch.tensor([0.5, 0, 0]) + torch.tensor([0, 0, -torch.inf]))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range({steps}):
        loss = model(torch.full((2, 3), float(step != {fault}))).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""


def record(folder, steps_taken, fault=None, name="train", **options):
    return record_source(folder, PROGRAM.format(steps=steps_taken, fault=fault), name, **options)


def steps_in(run):
    return np.unique(run.trace.ops["step"]).tolist()


def disk_use(run):
    return sum(path.stat().st_size for path in run.path.rglob("*") if path.is_file())


def assert_names_the_fault(run, step):
    cause = run.explain().cause
    assert (cause.line, cause.step, cause.phase) == (line_marked(cause.file), step, "backward")


def test_a_fault_inside_the_window_is_explained(tmp_path):
    run = record(tmp_path, 30, fault=12, steps="10:15")
    assert steps_in(run) == [10, 11, 12, 13, 14]
    assert [(gap.first_step, gap.end_step) for gap in run.trace.notes.gaps] == [(0, 10), (15, 30)]
    assert_names_the_fault(run, 12)


@pytest.mark.parametrize("fault", [None, 7])
def test_what_lies_outside_the_windows_is_unknown(tmp_path, fault):
    answer = record(tmp_path, 30, fault, every=10).explain()
    assert (answer.verdict, answer.cause) == ("unknown", None)
    assert "--steps" in answer.advice


def test_outside_the_window_no_mode_is_in_the_way(tmp_path):
    weight, modes = torch.ones(1, requires_grad=True), []
    optimizer = torch.optim.SGD([weight])
    with eagerdbg.record(tmp_path / "trace", steps="3:4"):
        for _ in range(7):
            weight.sum().backward()
            modes.append(torch._C._len_torch_dispatch_stack())
            optimizer.step()
    assert modes == [0, 0, 0, 1, 1, 0, 0]


def test_the_flight_recorder_keeps_the_first_fault_and_the_latest_steps(tmp_path):
    run = record(tmp_path, 100, fault=41, keep_steps=5)
    assert steps_in(run) == [*range(35, 45), *range(90, 100)]
    assert run.info().complete
    assert run.trace.tables["steps"]["step"].tolist() == list(range(100))
    assert_names_the_fault(run, 41)


def test_the_flight_recorder_never_says_healthy_of_steps_that_it_dropped(tmp_path):
    answer = record(tmp_path, 30, keep_steps=5).explain()
    assert (answer.verdict, answer.damage) == ("unknown", None)


def test_ten_times_the_steps_take_the_same_disk(tmp_path):
    short, long = record(tmp_path, 40, name="short", keep_steps=20), record(tmp_path, 400, name="long", keep_steps=20)
    assert disk_use(long) < 1.1 * disk_use(short)


def test_past_its_budget_a_run_becomes_a_flight_recorder(tmp_path, capsys):
    run = record(tmp_path, 1000, fault=700, budget="3M")
    assert capsys.readouterr().err.count("disk budget") == 1
    assert disk_use(run) < 3 * 2**20
    assert {0, 1, 699, 700, 999} <= set(steps_in(run))
    assert_names_the_fault(run, 700)


def test_watch_records_only_the_first_bad_step(tmp_path):
    run = record(tmp_path, 30, fault=12, watch=True)
    assert steps_in(run) == [12]
    assert run.trace.tables["steps"]["step"].tolist()[:13] == list(range(13))
    assert_names_the_fault(run, 12)
    weight = run.show(run.query(op="transpose")[0].index).operands[0]
    assert (weight["name"], run.value(weight["id"]).shape) == ("weight", (3, 3))


def test_watch_finds_a_fault_between_two_optimizers(tmp_path):
    source = """
        import torch
        critic, actor = torch.nn.Linear(2, 1), torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Softmax(1))
        first, second = (torch.optim.SGD(each.parameters(), lr=0.1) for each in (critic, actor))
        for step in range(6):
            critic(torch.ones(3, 2)).sum().backward()
            first.step()
            critic(actor(torch.ones(3, 2) * (3e38 if step == 4 else 1) * 10)).sum().backward()
            second.step()
    """
    run = record_source(tmp_path, source, watch=True)
    assert (steps_in(run), run.explain().damage.step, len(run.query(op="softmax"))) == ([4], 4, 1)


def test_watch_of_a_healthy_run_records_no_op(tmp_path):
    run = record(tmp_path, 5, watch=True)
    assert (len(run), run.explain().verdict) == (0, "unknown")


def test_watch_says_when_the_fault_is_outside_the_model(tmp_path):
    source = PROGRAM.format(steps=9, fault=None).replace(".square().mean()", ".mul(step != 6).sqrt().mean()")
    answer = record_source(tmp_path, source, watch=True).explain()
    assert (answer.verdict, answer.damage.step) == ("unknown", 6)
    assert "--steps" in answer.advice


def test_watch_repeats_the_same_random_draws_and_leaves_the_program_as_it_was(tmp_path):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers, self.calls = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), 0

        def forward(self, x):
            self.calls += 1
            random.random()
            return self.layers(x) / nn.functional.dropout(torch.ones(4), 0.02)

    def train(context):
        torch.manual_seed(0)
        random.seed(0)
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        with context:
            for _ in range(60):
                optimizer.zero_grad()
                model(torch.randn(8, 4)).sum().backward()
                optimizer.step()
        return repr([model.state_dict(), model.calls, torch.rand(1), random.random()])

    assert train(eagerdbg.record(tmp_path / "trace", watch=True)) == train(contextlib.nullcontext())
    assert eagerdbg.open(tmp_path / "trace").explain().cause.op_type == "aten.div.Tensor"
