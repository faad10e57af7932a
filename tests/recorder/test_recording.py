"""What a trace of a PyTorch program says."""

import gc
import itertools
import sys
import weakref

import numpy as np
import pytest
import torch
from support import line_marked, record_source
from torch import nn
from torch.utils.checkpoint import checkpoint

import eagerdbg
from eagerdbg.log.framing import varint
from eagerdbg.log.layout import Arrival
from eagerdbg.modes import Mode
from eagerdbg.recorder import capsules, evidence
from eagerdbg.recorder.options import Options
from eagerdbg.recorder.recording import Recording

TRAINING = """
    import torch
    from torch import nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Linear(4, 8), nn.Tanh())
            self.head = nn.Linear(8, 1)

        def forward(self, x):
            hidden = self.body(x).abs()
            return self.head(hidden.sqrt())  # root

    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), eps=1e-6)
    for step in range(STEPS):
        loss = model(torch.randn(5, 4)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()  # update
"""


@pytest.fixture
def trace(tmp_path):
    return tmp_path / "trace"


@pytest.fixture
def run(tmp_path):
    return record_source(tmp_path, TRAINING.replace("STEPS", "3"))


def test_a_backward_op_has_its_forward_op_line_and_module(run, tmp_path):
    [forward] = run.query(op="sqrt", phase="forward", step=1)
    [backward] = [row for row in run.query(op="div", phase="backward", step=1) if row.derivative == "SqrtBackward0"]
    assert backward.forward_index == forward.index
    assert backward.line == forward.line == line_marked(tmp_path / "train.py", "# root")
    assert run.query(op="tanh_backward")[0].module == run.query(op="tanh")[0].module == "body.1"


def test_optimizer_ops_name_their_parameters_and_arguments(run, tmp_path):
    updates = [run.show(row.index) for row in run.query(op="addcdiv", step=2)]
    names = ["body.0.weight", "body.0.bias", "head.weight", "head.bias"]
    assert [update.results[0]["name"] for update in updates] == names
    line = line_marked(tmp_path / "train.py", "# update")
    assert {(update.phase, update.line) for update in updates} == {("optimizer", line)}
    assert run.show(updates[0].index - 1).arguments["other"] == 1e-6


def test_per_step_statistics_are_the_programs_own(trace):
    weight = torch.ones(3, requires_grad=True)
    optimizer, expected = torch.optim.SGD([weight], lr=0.1), []
    with eagerdbg.record(trace):
        for _ in range(3):
            optimizer.zero_grad()
            loss = -weight.square().sum()
            loss.backward()
            expected.append([loss.item(), weight.grad.norm().item(), weight.norm().item()])
            optimizer.step()
    steps = eagerdbg.open(trace).trace.tables["steps"]
    assert np.allclose(np.transpose([steps["loss"], steps["gradient_norm"], steps["parameter_norm"]]), expected)


def test_an_optimizer_that_raises_leaves_later_ops_their_own_phase_and_line(trace):
    table = nn.Embedding(2, 2, sparse=True)
    optimizer = torch.optim.Adam(table.parameters())
    with eagerdbg.record(trace):
        table(torch.tensor([0])).sum().backward()
        with pytest.raises(RuntimeError, match="sparse"):
            optimizer.step()
        torch.eye(2)
    [later] = eagerdbg.open(trace).query(op="eye")
    assert (later.phase, later.code) == ("forward", "torch.eye(2)")


def test_the_source_is_in_the_trace(run, tmp_path):
    (tmp_path / "train.py").unlink()
    assert any("hidden.sqrt()" in line["text"] for line in run.show(run.query(op="sqrt")[0].index).source)


def test_a_default_trace_takes_at_most_250_bytes_for_an_op(tmp_path):
    run = record_source(tmp_path, TRAINING.replace("STEPS", "40"))
    assert sum(path.stat().st_size for path in run.path.glob("tfdbg*")) / len(run) <= 250


@pytest.mark.parametrize("mode", Mode)
def test_each_mode_says_what_it_should(trace, mode):
    x = torch.tensor([[0.0, -1.0, 1.0, 0.5, float("inf")]])
    with eagerdbg.record(trace, mode=mode.name):
        x.log()
    run = eagerdbg.open(trace)
    [result] = run.show(0).results
    assert (result["dtype"], result["shape"]) == ("float32", [1, 5])
    assert [result["nan"], result["pos_inf"], result["neg_inf"]] == [1 if mode.checks_health else None] * 3
    if mode.profiles:
        assert (result["negative"], result["zero"], result["max"]) == (1, 1, 0)
    assert (result["digest"] is not None) == mode.profiles


def test_full_tensor_keeps_every_value(trace):
    with eagerdbg.record(trace, mode="full-tensor"):
        results = [torch.arange(6.0), torch.ones(2, dtype=torch.bfloat16), torch.eye(2, dtype=torch.int32)]
    run = eagerdbg.open(trace)
    assert [run.value(row.output_tensor_ids[0]).tolist() for row in run.query()] == [x.tolist() for x in results]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64])
@pytest.mark.parametrize("size", [1, 7, 300_000])
def test_norms_are_right(trace, dtype, size):
    x = torch.rand(size, 2).to(dtype)
    with eagerdbg.record(trace):
        results = [x[:, 0].mul_(2), x.t() * 2]
    run = eagerdbg.open(trace)
    norms = [run.show(row.index).results[0]["norm"] for row in run.query(op="mul")]
    assert norms == pytest.approx([each.abs().double().norm().item() for each in results], rel=1e-3)


def test_squares_that_overflow_are_still_finite_values(trace):
    with eagerdbg.record(trace):
        torch.full((4,), 1e30)
    [result] = eagerdbg.open(trace).show(0).results
    assert (result["health"], result["norm"]) == ("finite", pytest.approx(2e30))


def test_a_write_through_a_view_reaches_its_base(trace):
    with eagerdbg.record(trace):
        base = torch.zeros(2, 3)
        base[0].log_()
        base.sum()
    run = eagerdbg.open(trace)
    made, view, written, total = run.query()
    assert written.input_tensor_ids == view.output_tensor_ids != written.output_tensor_ids
    [operand] = run.show(total.index).operands
    assert operand["neg_inf"] == 3
    assert operand["first_seen"]["parents"] == made.output_tensor_ids + written.output_tensor_ids


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_result_with_gaps_is_measured_without_them(trace, dtype):
    whole = torch.full((3, 8), torch.nan, dtype=dtype)
    with eagerdbg.record(trace):
        whole[:, 2:5].fill_(2)
    [result] = eagerdbg.open(trace).show(1).results
    assert (result["health"], result["norm"]) == ("finite", 6)


@pytest.mark.parametrize("seed", range(5))
def test_a_write_to_one_part_outdates_just_the_parts_that_it_overlaps(trace, seed):
    random = np.random.default_rng(seed)
    boxes = [tuple(slice(start, start + 3) for start in random.integers(0, 6, 2)) for _ in range(4)]
    covered = [set(np.arange(64).reshape(8, 8)[box].flat) for box in boxes]
    with eagerdbg.record(trace):
        whole = torch.zeros(8, 8)
        parts = [whole[box] for box in boxes]
        parts[0].log_()
        for part in parts[1:]:
            part.sum()
    run = eagerdbg.open(trace)
    for elements, total in zip(covered[1:], run.query(op="sum"), strict=True):
        [operand] = run.show(total.index).operands
        assert operand.get("neg_inf", 0) == len(elements & covered[0])
        if elements != covered[0]:
            assert bool(operand.get("first_seen")) == bool(elements & covered[0])


def test_a_write_that_dispatches_no_op_is_found_before_an_op_takes_the_blame(trace):
    with eagerdbg.record(trace):
        x = torch.ones(3)
        x.numpy()[1] = np.nan
        x * 2
    run = eagerdbg.open(trace)
    assert run.trace.tensor(run.query(op="mul")[0].input_tensor_ids[0]).sighting.arrival is Arrival.CHANGED


def test_a_site_says_whether_its_op_joined_the_graph(trace):
    weight, total = torch.ones(2, requires_grad=True), torch.zeros(2)
    with eagerdbg.record(trace):
        for operand in (weight.detach(), weight):
            total += operand
        with torch.no_grad():
            weight.neg()
    run = eagerdbg.open(trace)
    assert [run.trace.execution(index).site.differentiable for index in range(4)] == [False, False, True, False]


def test_arguments_that_are_equal_and_not_the_same_stay_apart(trace):
    x = torch.ones(2, dtype=torch.int64)
    with eagerdbg.record(trace):
        _ = [x * zero for zero in (0, 0.0, -0.0, False)]
    run = eagerdbg.open(trace)
    assert [repr(run.show(index).arguments["other"]) for index in range(4)] == ["0", "0.0", "-0.0", "False"]


def test_batch_norm_writes_its_running_statistics(trace):
    norm = nn.BatchNorm1d(3)
    with eagerdbg.record(trace):
        norm(torch.randn(4, 3))
        norm.eval()(torch.randn(4, 3))
    run = eagerdbg.open(trace)
    written = [
        [each["name"] for each in run.show(row.index).results if each["in_place"]] for row in run.query(op="batch_norm")
    ]
    assert written == [["running_mean", "running_var"], []]


def test_two_models_get_distinct_parameter_names(trace):
    actor, critic = nn.Sequential(nn.Linear(2, 2)), nn.Sequential(nn.Linear(2, 2))
    with eagerdbg.record(trace):
        critic(actor(torch.ones(1, 2)))
    run = eagerdbg.open(trace)
    assert [run.show(row.index).operands[0]["name"] for row in run.query(op="addmm")] == [
        "0.bias",
        "Sequential#2.0.bias",
    ]


def test_parts_of_a_model_that_is_never_called_have_their_paths(tmp_path):
    source = """
        import torch
        from torch import nn
        model = nn.ModuleDict({"encoder": nn.Sequential(nn.Linear(2, 2)), "decoder": nn.Linear(2, 2)})
        free = nn.ParameterList([torch.ones(2)])
        optimizer = torch.optim.SGD([*model.parameters(), *free])
        model.decoder(model.encoder(free[0])).sum().backward()
        optimizer.step()
    """
    run = record_source(tmp_path, source)
    assert [row.module for row in run.query(op="addmm")] == ["encoder.0", "decoder"]
    names = [run.show(row.index).results[0].name for row in run.query(op="add", phase="optimizer")]
    assert names == ["encoder.0.weight", "encoder.0.bias", "decoder.weight", "decoder.bias", "free.0"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputed_ops_are_forward_ops(trace, reentrant):
    x = torch.ones(3, requires_grad=True)
    with eagerdbg.record(trace):
        checkpoint(lambda x: x.exp().sin(), x, use_reentrant=reentrant).sum().backward()
    run = eagerdbg.open(trace)
    assert [row.phase for row in run.query(op="exp")] == ["forward", "forward"]
    assert run.show(run.query(op="cos")[0].index).forward["op_type"] == "aten.sin.default"


def test_a_capsule_has_the_operands_and_the_living_ancestors(trace):
    with eagerdbg.record(trace):
        scores = torch.tensor([0.0, -200.0])
        scores.softmax(0).log_()
    run = eagerdbg.open(trace)
    softmax, log = run.query(op="softmax")[0], run.query(op="log")[0]
    assert run.value(log.input_tensor_ids[0]).tolist() == [1, 0]
    assert run.value(softmax.input_tensor_ids[0]).tolist() == [0, -200]
    assert not run.trace.capsule(log.index).partial


def test_a_choice_between_two_masks_keeps_no_ancestors(trace):
    weight, first, second = torch.ones(4, 4), *torch.eye(4, dtype=torch.bool)[:2]
    with eagerdbg.record(trace):
        (weight @ weight).masked_fill(first, -torch.inf).masked_fill(second, -torch.inf)
    run = eagerdbg.open(trace)
    [capsule], choice = run.trace.notes.capsules, run.query(op="masked_fill")[-1]
    assert sorted(capsule.tensors) == sorted(choice.input_tensor_ids + choice.output_tensor_ids)


def test_ops_that_are_given_missing_values_get_capsules_when_they_add_to_them_or_revive_them(trace):
    target, weight = torch.tensor([-1.0, np.nan]), torch.ones(2, requires_grad=True)
    with eagerdbg.record(trace):
        target.log()
        (weight * target).nansum().backward()
    run = eagerdbg.open(trace)
    kept = [run.show(capsule.index) for capsule in run.trace.notes.capsules]
    assert [(each.op_type, each.phase) for each in kept] == [
        ("aten.log.default", "forward"),
        ("aten.mul.Tensor", "backward"),
    ]


def test_a_large_operand_is_cut_down_around_the_bad_element(trace, monkeypatch):
    monkeypatch.setattr(capsules, "MAX_ELEMENTS", 16)
    x = torch.ones(10, 4, 8)
    x[7, 3, 5] = 0
    with eagerdbg.record(trace):
        x.log()
    run = eagerdbg.open(trace)
    kept = run.trace.value(run.query()[0].input_tensor_ids[0])
    assert run.trace.capsule(0).partial
    assert kept.array[tuple(np.subtract((7, 3, 5), kept.start))] == 0


def test_harmless_values_cannot_use_up_the_capsule_budget(trace, monkeypatch):
    monkeypatch.setattr(evidence, "HARMLESS_BYTES", 0)
    with eagerdbg.record(trace):
        for step in range(20):
            logs = torch.zeros(100).log()
            (logs if step == 19 else logs.nan_to_num(neginf=0)).sum().item()
    run = eagerdbg.open(trace)
    assert [capsule.index for capsule in run.trace.notes.capsules] == [run.query(op="log")[19].index]


def test_no_tensor_is_kept_alive(trace):
    gc.disable()
    try:
        with eagerdbg.record(trace):
            model, x = nn.Linear(3, 3), torch.zeros(2, 3)
            loss = model(x.log()).sum()
            loss.backward()
            storages = [weakref.ref(each.untyped_storage()) for each in (x, loss, model.weight, model.weight.grad)]
            del model, x, loss
            assert [storage() for storage in storages] == [None] * 4
    finally:
        gc.enable()
    assert len(eagerdbg.open(trace).trace.tables["frees"]["storage"]) >= 4


def test_memory_does_not_grow_with_the_steps(trace):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)

    def blocks_after(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            model(torch.ones(1, 2)).masked_fill(torch.tensor([True, False]), -np.inf).softmax(1)[0, 1].backward()
            optimizer.step()
        recording.recorder.drain(flush=True)
        gc.collect()  # Also empties the interpreter's free lists.
        sys._clear_type_cache()
        varint.cache_clear()  # Bounded, but slow to fill.
        return sys.getallocatedblocks()

    with eagerdbg.record(trace) as recording:
        warm, later = map(blocks_after, [200, 1000])
    assert later - warm < 500


def test_start_and_stop_span_calls(trace):
    eagerdbg.start(trace)
    with pytest.raises(eagerdbg.EagerdbgError, match="already recording"):
        eagerdbg.start(trace.with_name("other"))
    torch.ones(1)
    run = eagerdbg.stop()
    torch.zeros(1)
    assert run.info().op_types == {"aten.ones.default": 1}
    assert "aten.ones.default" in repr(run.query())
    with pytest.raises(eagerdbg.EagerdbgError, match="nothing is being recorded"):
        eagerdbg.stop()


def test_tensor_ids_rise_with_the_executions(run):
    outputs = list(itertools.chain.from_iterable(row.output_tensor_ids for row in run.query()))
    assert outputs == sorted(set(outputs))
    assert all(
        each < min(row.output_tensor_ids, default=np.inf) for row in run.query() for each in row.input_tensor_ids
    )


@pytest.mark.parametrize("deferred", [False, True])
def test_garbage_in_a_parameter_that_is_overwritten_before_it_is_read_is_no_damage(trace, deferred):
    """Sharded training frees a parameter's storage, allocates it again and fills it through a view."""
    model = nn.Linear(2, 2)
    memory = model.bias.detach().numpy()
    with Recording(trace, Options(defer_on_cpu=deferred)), torch.no_grad():
        model(torch.ones(2))
        for _ in range(2):
            model.bias.view(2, 1).fill_(1)
            memory[0] = np.nan
        model.bias.view(2, 1).fill_(1)
        model(torch.ones(2)).sum().item()
    assert eagerdbg.open(trace).explain().verdict == "healthy"
