"""What an explanation holds besides its line, and when it has to say `unknown`."""

import copy
import io
import json
import math

import numpy as np
import pytest
import torch
from explain_programs import FAULTS, HEALTHY
from explain_programs.kit import INF, batch, decoys, mlp, train
from explain_programs.outputs import save, unit
from support import ROOT, cli, record_script, write_script

import eagerdbg
from eagerdbg.analysis.explain import harm, lineage, verdict
from eagerdbg.log.layout import Role
from eagerdbg.trace.trace import Trace


def test_a_backward_fault_shows_the_forward_input_and_where_inf_became_nan(record):
    found = record(FAULTS["one_bad_micro_batch"].program).explain()
    assert found.cause.elements == [{"position": [2], "operands": {"input": 0.0}, "result": math.inf, "gradient": True}]
    assert (found.cause.samples, found.damage.what) == ([2], "the gradient of weight")
    assert found.cause.rule and "vector_norm" in found.cause.fix
    assert "inf in the backward pass of sqrt" in repr(found)
    assert "NaN in the backward pass of pow (0 * inf)" in repr(found)


def test_harmless_values_are_listed_with_their_counts(record):
    notes = record(HEALTHY["scaler_starts_far_too_high"]).explain().context
    assert notes[0].startswith("-inf written on purpose at kit.py") and notes[0].endswith("(32 times)")
    assert notes[-1].startswith("the loss scaler skipped")


def test_harm_to_the_model_outranks_an_earlier_printed_nan(record):
    def program():
        print(torch.zeros(0).mean().item())
        FAULTS["unit_vector_of_padding"].program()

    found = record(program).explain()
    assert found.cause.step == 3 and found.context[0].startswith("before that, NaN from mean")


@pytest.mark.parametrize("function", [torch.log, torch.sqrt, torch.acosh, lambda x: x**0.3])
def test_one_element_is_not_quoted_as_the_value_of_all(record, function):
    reason = record(lambda: print(function(torch.tensor([-1.5, -2.5, -3.5])))).explain().cause.reason
    assert "-1.5" in reason and "at [0] and 2 more places" in reason


@pytest.mark.parametrize(
    "function",
    [torch.special.ndtri, lambda x: x.polygamma(1), lambda x: x.mvlgamma(1)],
)
def test_a_pole_is_no_overflow(record, function):
    cause = record(lambda: print(function(torch.tensor([0.5, 0.0])))).explain().cause
    assert cause.kind == "outside-domain" and "the input is 0 at [1]" in cause.reason


def test_the_advice_on_bad_data_leads_to_the_numpy_line(tmp_path):
    source = "import numpy as np, torch\nx = np.zeros(3) / 0\nprint(torch.from_numpy(x).sum())"
    script = write_script(tmp_path, source)
    cli("run", "-o", tmp_path / "first", script)
    cli("run", "-o", tmp_path / "second", "--framework", "numpy", script)
    first, second = (eagerdbg.open(tmp_path / name).explain().cause for name in ("first", "second"))
    assert (first.line, second.line) == (3, 2)
    assert "`run --framework numpy`" in first.fix


def test_a_copy_of_a_storage_does_not_hide_where_its_values_came_from(record):
    def program():
        logarithms = torch.zeros(3).log()
        copy.deepcopy(logarithms)
        print(logarithms.sum())

    assert record(program).explain().cause.kind == "log-of-zero"


def test_an_infinity_that_a_nan_hid_is_not_blamed_on_the_op_that_shows_it(record):
    found = record(lambda: print((torch.arange(3.0) / 0)[1:].sum()), deferred=True).explain()
    assert found.cause.op_type == "aten.div.Tensor"


def test_an_infinite_loss_from_a_step_that_was_only_watched_is_no_mask(record):
    def program():
        weight = torch.zeros(2, requires_grad=True)
        optimizer = torch.optim.SGD([weight])
        weight.log().sum().backward()
        optimizer.step()

    assert record(program, watch=True).explain().verdict == "unknown"


def test_bad_data_is_located(record):
    assert record(FAULTS["infinity_in_a_table"].program).explain().cause.reason.endswith("holds 1 inf, at [27, 1]")


def test_a_stall_is_told_as_one(record):
    summary = record(FAULTS["loss_scale_collapses_on_a_root_of_zero"].program).explain().summary
    assert summary.startswith("training has stalled: from step 6 the loss scaler skipped 12 of 12 updates")


@pytest.mark.parametrize("mode", ["concise-health", "shape"])
def test_a_failed_op_shows_where_each_operand_was_made(record, mode):
    found = record(FAULTS["batch_of_the_wrong_width"].program, raises=True, mode=mode).explain()
    made = {each["description"]: each["made"]["code"] for each in found.cause.operands}
    assert "torch.randn" in made["float32[8, 5]"]
    assert "nn.Linear" in made["float32[4, 8], 0.weight"]


@pytest.mark.parametrize("drop", [lambda x: x.nanmean(), lambda x: x[~x.isnan()], lambda x: x.masked_fill(x != x, 0)])
def test_an_unrelated_exception_does_not_make_dropped_nans_a_fault(record, drop):
    def program():
        decoys()
        print(drop(torch.arange(2.0) / torch.arange(2.0)).tolist())
        raise KeyError("epochs")

    found = record(program, raises=True).explain()
    assert found.verdict == "unknown" and "KeyError" in found.context[0]


def test_a_rejected_argument_is_shown_with_the_line_that_made_it(record):
    (operand,) = record(FAULTS["covariance_of_too_few_samples"].program, raises=True).explain().cause.operands
    assert operand["made"]["code"].startswith("covariance = ")


@pytest.mark.parametrize("last_words", [lambda: torch.load("no such file"), lambda: [][0], lambda: len(1)])
def test_an_error_that_is_not_about_tensors_has_no_cause(record, last_words):
    found = record(lambda: (batch(), last_words()), raises=True).explain()
    assert (found.verdict, found.cause) == ("unknown", None)


def test_a_workers_error_is_not_blamed_on_the_loop_that_fetches_from_it(record):
    loader = torch.utils.data.DataLoader(["x"], batch_size=None, collate_fn=int, num_workers=1)
    found = record(lambda: (batch(), list(loader)), raises=True).explain()
    assert found.verdict == "unknown" and "DataLoader worker" in found.context[0]


def test_markers_that_a_library_refuses_are_a_fault(record):
    def program():
        labels = torch.tensor([1.0, math.nan])
        train(model := mlp(), lambda step: model(batch()).square().mean())
        np.asarray_chkfinite(labels.numpy())

    found = record(program, raises=True).explain()
    assert (found.cause.kind, found.cause.code) == ("bad-data", "labels = torch.tensor([1.0, math.nan])")
    assert found.damage.what.startswith("the value on which the program failed")


@pytest.mark.parametrize("last_words", [lambda: int(math.inf - math.inf), lambda: math.exp(1e3), lambda: 1 / 0.0])
def test_a_run_that_dies_of_an_unrecorded_number_is_not_healthy(record, last_words):
    def program():
        decoys()
        mlp()(batch())
        last_words()

    found = record(program, raises=True).explain()
    assert found.verdict == "unknown" and found.context[0].startswith("the run ended with")


def test_a_value_from_a_step_that_was_left_out_is_not_called_data(record):
    report = repr(record(FAULTS["unit_vector_of_padding"].program, steps="4:").explain())
    assert "NaN first seen at" in report and "the data" not in report


def test_data_that_the_program_refuses_is_a_fault(record):
    def program():
        x = torch.tensor([1.0, math.nan])
        x.masked_fill(x > 9, 0)
        if x.isnan().any():
            raise ValueError("bad batch")

    assert record(program, raises=True).explain().cause.kind == "bad-data"


def test_compiled_code_is_named_with_the_way_to_see_inside(record):
    def program():
        print(torch.compile(lambda x: (x - 9).log() * 2, backend="eager")(batch()).sum().item())

    cause = record(program).explain().cause
    assert cause.kind == "inside-compiled-code" and "run --eager" in cause.fix


@pytest.mark.parametrize(
    ("options", "advice"),
    [({"mode": "shape"}, "--mode"), ({"steps": "4:"}, "--steps 0:5"), ({"steps": ":2"}, "without")],
)
def test_what_the_trace_cannot_tell_is_unknown(record, options, advice):
    found = record(FAULTS["unit_vector_of_padding"].program, **options).explain()
    assert (found.verdict, found.cause) == ("unknown", None) and advice in found.advice


def test_skipping_the_steps_that_repeat_finds_the_same_cause(record, monkeypatch):
    def program():
        total, model = torch.zeros(2), mlp()
        model.register_buffer("best", torch.tensor([INF, 1.0]))

        def loss(step):
            nonlocal total
            total = total * 0.9 + torch.tensor([1.0, 1.0 - 2 * (step == 30)]).sqrt()
            model.best.mul_(1.0)
            print(total.tolist() if step == 59 else model.best.tolist())
            return model(batch()).square().mean()

        train(model, loss, steps=60)

    run = record(program)
    whole = run.explain()
    monkeypatch.setattr(lineage, "LONG_WALK", 4)
    monkeypatch.setattr(harm, "MANY_MARKS", 4)
    short = run.explain()
    assert (whole.cause.step, whole.cause.kind, whole.damage.step) == (30, "root-of-negative", 59)
    assert (short.cause, short.damage) == (whole.cause, whole.damage) and len(short.path) < len(whole.path) / 4


def test_run_reports_predictions_that_were_made_from_nans(tmp_path):
    source = "import numpy as np\nscores = np.sqrt([[1.0, -1], [1, 1]]) @ np.ones((2, 2))\nprint(scores.argmax(1))"
    assert "square root of a negative" in cli("run", "-o", tmp_path / "trace", write_script(tmp_path, source)).stderr


def test_predictions_of_which_some_are_left_out_are_unknown(record):
    found = record(lambda: print(mlp(outputs=3)(unit(batch(0, 0))).argmax(1)[:4].tolist())).explain()
    assert (found.verdict, found.cause) == ("unknown", None) and "leaves out some" in found.summary


@pytest.mark.parametrize(("mode", "verdict"), [("concise-health", "unknown"), ("full-tensor", "healthy")])
def test_a_choice_too_large_for_a_capsule_needs_its_values(record, mode, verdict):
    slope = torch.arange(20_000.0) - 1
    found = record(lambda: torch.where(slope > 0, 1 / slope, INF).tolist(), mode=mode).explain()
    assert found.verdict == verdict and ("full-tensor" in repr(found)) == (verdict == "unknown")


def test_a_write_that_the_trace_lacks_is_not_blamed_on_the_backward_pass(record):
    hidden = mlp()(batch()).sigmoid()
    hidden += 1
    found = record(lambda: hidden.sum().backward(), raises=True).explain()
    assert (found.verdict, found.cause) == ("unknown", None) and "inplace" in found.context[0]


def test_saving_is_damage_and_writes_the_same_bytes(record):
    recorded, plain = io.BytesIO(), io.BytesIO()

    def program(file):
        torch.save({"roots": torch.arange(-2.0, 2.0).sqrt(), "mask": torch.full((2,), INF)}, file)

    program(plain)
    assert record(lambda: program(recorded)).explain().damage.what.startswith("the value saved at")
    assert recorded.getvalue() == plain.getvalue()


def test_saved_markers_that_have_spread_are_unknown(record):
    x = torch.tensor([[1.0, math.nan], [2.0, 3.0]])
    assert record(lambda: save(x - x.mean(0))).explain().verdict == "unknown"


def test_a_nan_that_is_saved_with_safetensors_is_damage(record):
    safetensors = pytest.importorskip("safetensors.torch")
    assert (
        record(lambda: safetensors.save(tensors={"roots": batch().sqrt()})).explain().cause.kind == "root-of-negative"
    )


def test_a_divisor_is_traced_through_the_computed_branch_of_where(record):
    def program():
        x = batch(0, 0)
        norm = x.norm(dim=1, keepdim=True)
        print(x / torch.where(norm == 0, torch.zeros_like(norm), norm))

    assert "the divisor comes from norm" in record(program).explain().cause.reason


def test_what_reached_the_loss_is_not_called_discarded(record, tmp_path):
    """Another rank starts from the gradient that it was sent, and not from this loss."""
    model = mlp()
    record(lambda: train(model, lambda step: (model(batch()) + 200).exp().log().mean(), steps=1))
    trace = Trace(tmp_path / "trace")
    harms, rows = harm.Harms(trace), np.flatnonzero(trace.tables["marks"]["role"] == Role.GRADIENT)
    cause = verdict.explain_harm(harms, harms.judge(trace.mark_at(int(rows[0])))).cause
    assert (cause.place.site.name, cause.place.site.phase) == ("exp", "forward") and "discards" not in cause.reason


def test_the_command_explains_the_example(tmp_path):
    record_script(ROOT / "examples" / "siamese.py", tmp_path / "trace")
    done = cli("explain", tmp_path / "trace", "--json")
    cause = json.loads(done.stdout)["cause"]
    assert (done.returncode, cause["phase"], cause["function"]) == (1, "backward", "pair_loss")
