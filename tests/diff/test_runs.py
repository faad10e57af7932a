"""Tolerances, partial runs, other frameworks, and traces that cannot tell."""

import math
import os
import shutil

import pytest
from diff.pairs import PRELUDE, code, record_pair, record_variant
from support import record_source, write_script

import eagerdbg
from eagerdbg import EagerdbgError
from eagerdbg.analysis.diff import diff, diff_runs

MIXED_PRECISION = """
    model = Net(nn.Sequential(nn.LayerNorm(16, eps={eps}), nn.Linear(16, 16), {activation}))
    opt = torch.optim.Adam(model.parameters(), lr={lr})
    for step in range({steps}):
        with torch.autocast("cpu", torch.bfloat16, enabled=B):
            loss = F.cross_entropy(model(x), y)
        opt.zero_grad()
        loss.backward()
        opt.step()
"""


def mixed_precision(folder, mode="full-health", eps="1e-5", activation="nn.GELU()", lr="1e-3", steps=4):
    return record_pair(folder, MIXED_PRECISION.format(eps=eps, activation=activation, lr=lr, steps=steps), mode)


def test_a_tolerance_looks_past_bfloat16(tmp_path):
    a, b = mixed_precision(tmp_path)
    assert diff(a, b).kind == "dtype"
    found = diff(a, b, rtol=0.03)
    assert found.verdict == "same" and "within rtol 0.03" in found.reason
    assert 1e-4 < found.by_step[0].median_error < 0.03
    assert diff(a, b, atol=0.1).verdict == "same"
    assert diff(a, b, rtol=1e-6).verdict == "different"


@pytest.mark.parametrize("mode", ["full-health", "concise-health"])
@pytest.mark.parametrize(
    ("change", "kind", "word", "module"),
    [
        ({"eps": "0.5 if B else 1e-5"}, "argument", "eps", "body.0"),
        ({"activation": "nn.Tanh() if B else nn.GELU()"}, "op", "tanh", "body.2"),
        ({"lr": "1e-2 if B else 1e-3", "steps": 8}, "argument", "optimizer", ""),
    ],
)
def test_a_tolerance_finds_the_jump_behind_the_noise(tmp_path, mode, change, kind, word, module):
    found = diff(*mixed_precision(tmp_path, mode, **change), rtol=0.03)
    assert (found.kind, found.b.site.stack.module) == (kind, module) and word in found.reason, found.reason


def test_a_tolerance_looks_past_a_factor_that_has_moved(tmp_path):
    source = """
        def attend(h):
            scores = (h * (0.25 if B else 1.0)) @ h.T * (1.0 if B else 0.25)
            return scores.softmax(-1) @ h
        fit(Net(attend))
    """
    assert diff(*record_pair(tmp_path, source), rtol=1e-4).verdict == "same"


@pytest.mark.parametrize(("by_hand", "kind"), [("pass", "update"), ("p.add_(p.grad, alpha=-0.1)", "uncounted-steps")])
def test_an_optimizer_that_never_steps(tmp_path, by_hand, kind):
    source = f"""
        model = Net()
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(3):
            model.zero_grad()
            F.cross_entropy(model(x), y).backward()
            with torch.no_grad():
                for p in model.parameters() if B else opt.step() or ():
                    {by_hand}
    """
    assert diff(*record_pair(tmp_path, source), rtol=1e-4).kind == kind


def test_a_tolerance_does_not_hide_a_shuffle(tmp_path):
    source = "x = x[torch.randperm(64, generator=torch.Generator().manual_seed(int(B)))]\nfit(Net())"
    found = diff(*record_pair(tmp_path, source), rtol=0.01)
    assert found.kind == "random-state" and "randperm" in code(found.a), found.reason


def test_noise_that_grows_is_called_drift(tmp_path):
    source = """
        state = torch.full((4,), 0.3, dtype=torch.float64 if B else torch.float32)
        for _ in range(80):
            state = 3.9 * state * (1 - state)
        print(state.tolist())
    """
    assert diff(*record_pair(tmp_path, source), rtol=1e-3).kind == "drift"


@pytest.mark.parametrize("bad", [-1.0, math.nan, math.inf])
def test_a_bad_tolerance_is_refused(tmp_path, bad):
    with pytest.raises(EagerdbgError, match="rtol"):
        diff(*record_pair(tmp_path, ""), rtol=bad)


def test_only_the_recorded_steps_are_compared(tmp_path):
    source = PRELUDE + "model = Net(nn.Dropout(0.1))\nfit(model, torch.optim.Adam(model.parameters()), range(8))"
    whole, late, early = (
        record_source(tmp_path, source, name, mode="full-health", **options).trace
        for name, options in [("whole", {}), ("late", {"steps": "4:6"}), ("early", {"steps": "1:3"})]
    )
    found = diff(whole, late)
    assert found.verdict == "same" and "steps 4 to 5" in found.reason, found.reason
    assert diff(early, late).kind == "no-common-steps"


def test_moved_and_renamed_code_is_reported_as_such(tmp_path):
    source = PRELUDE + "fit(Net())"
    (tmp_path / "old").mkdir()
    (tmp_path / "new checkout").mkdir()
    edited = "# A new comment.\n\n" + source.replace("stem", "encoder").replace("hidden", "features")
    a = record_variant(write_script(tmp_path / "old", source), tmp_path / "a", False)
    b = record_variant(write_script(tmp_path / "new checkout", edited, "main.py"), tmp_path / "b", False)
    found = diff(a, b)
    assert found.verdict == "same"
    notes = "\n".join(found.notes)
    assert all(part in notes for part in ("new checkout", "lines have moved", "rewritten", "stem -> encoder")), notes

    faulty = edited.replace("self.body(features)", "self.body(features * 2)")
    found = diff(a, record_variant(write_script(tmp_path, faulty), tmp_path / "c", False))
    assert "features * 2" in code(found.b) and found.a.step == 0


def test_settings_are_reported_and_suspected(tmp_path):
    source = """
        torch.set_num_threads(1 + B)
        print(torch.randn(1 << 20).sum().item())
    """
    found = diff(*record_pair(tmp_path, source))
    assert ("threads", "1", "2") in found.settings
    assert found.reason.startswith("other settings (threads is 1 in A and 2 in B)") and found.a.site.name == "sum"


def test_the_difference_grows_by_module_and_step(tmp_path):
    source = "model = Net(nn.LayerNorm(16, eps=1e-3 if B else 1e-5))\nfit(model, steps=range(30))"
    found = diff(*record_pair(tmp_path, source))
    assert [(each.where, each.differing > 0) for each in found.by_module] == [
        ("stem", False),
        ("body", True),
        ("head", True),
    ]
    assert [each.where for each in found.by_step][:3] == [0, 1, 2] and found.by_step[-1].where == 29
    first = found.by_step[0]
    assert 0 < abs(first.loss_a - first.loss_b) / first.loss_a <= first.largest_error


def test_unrelated_programs_are_unknown(tmp_path):
    other = """
        import torch
        images, net = torch.rand(4, 1, 6, 6), torch.nn.Sequential(torch.nn.Conv2d(1, 2, 3), torch.nn.ReLU())
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        for step in range(4):
            loss = net(images).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    """
    a, b = (
        record_source(tmp_path, *each, mode="full-health").trace
        for each in [(PRELUDE + "fit(Net())", "a"), (other, "b")]
    )
    found = diff(a, b)
    assert (found.verdict, found.kind, found.a, found.b) == ("unknown", "unrelated", None, None)


@pytest.mark.parametrize("mode", ["no-tensor", "shape"])
def test_traces_without_summaries_are_unknown(tmp_path, mode):
    found = diff(*record_pair(tmp_path, "fit(Net(torch.tanh if B else torch.relu))", mode))
    assert (found.verdict, found.kind) == ("unknown", "no-summaries") and "full-health" in found.fix


def test_an_empty_trace_is_unknown(tmp_path):
    empty, full = record_source(tmp_path, "", "empty"), record_source(tmp_path, PRELUDE)
    assert diff_runs(empty.traces, full.traces).kind == diff(full.trace, empty.trace).kind == "empty"


def test_a_default_trace_against_a_full_one(tmp_path):
    script = write_script(tmp_path, PRELUDE + "fit(Net(nn.LayerNorm(16, eps=0.01 if B else 1e-5)))")
    full = record_variant(script, tmp_path / "full", False)
    assert diff(full, record_variant(script, tmp_path / "same", False, "concise-health")).kind == "weak-evidence"
    assert "eps" in diff(full, record_variant(script, tmp_path / "other", True, "concise-health")).reason


@pytest.mark.parametrize("stream", ["notes", "execution"])
def test_a_trace_that_is_cut_short_gets_no_made_up_cause(tmp_path, stream):
    a, b = record_pair(tmp_path, "model = Net()\nfit(model, torch.optim.Adam(model.parameters()))")
    for percent in (0, 10, 30, 50, 70, 90, 99):
        copy = shutil.copytree(b.folder, tmp_path / str(percent), ignore=shutil.ignore_patterns("index"))
        (file,) = copy.glob(f"*.{stream}")
        os.truncate(file, file.stat().st_size * percent // 100)
        cut = eagerdbg.open(copy).trace
        assert diff(a, cut).verdict == diff(cut, a).verdict == "unknown", percent


def test_a_run_that_crashes_ends_early(tmp_path):
    script = write_script(
        tmp_path, PRELUDE + "steps = iter([1, 1, not B, 1])\nfit(Net(lambda h: h * (1 // next(steps))))"
    )
    a = record_variant(script, tmp_path / "a", False)
    with pytest.raises(ZeroDivisionError):
        record_variant(script, tmp_path / "b", True)
    found = diff(a, eagerdbg.open(tmp_path / "b").trace)
    assert found.kind == "length" and "B ends with ZeroDivisionError" in found.reason, found.reason


def test_a_hugging_face_model_under_two_attention_implementations(tmp_path):
    pytest.importorskip("transformers.models.llama.modeling_llama")
    source = """
        from transformers import LlamaConfig, LlamaForCausalLM
        config = LlamaConfig(
            vocab_size=50, hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4,
            num_key_value_heads=2, attn_implementation="sdpa" if B else "eager", rms_norm_eps={eps},
        )
        model, tokens = LlamaForCausalLM(config), torch.randint(50, (2, 12))
        mask = torch.ones(2, 12, dtype=torch.long)
        mask[1, 9:] = 0
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(2):
            opt.zero_grad()
            model(tokens, attention_mask=mask, labels=tokens).loss.backward()
            opt.step()
    """
    a, b = record_pair(tmp_path, source.format(eps="1e-6"))
    found = diff(a, b)
    assert found.kind == "op" and "rounding" in found.reason, found.reason
    assert found.a.site.stack.module == found.b.site.stack.module == "model.layers.0.self_attn"
    assert (found.a.site.name, found.b.site.name) == ("matmul", "attention"), found.reason
    assert found.a.site.stack.model_frame.function == "eager_attention_forward"
    assert diff(a, b, rtol=1e-3).verdict == "same"

    (tmp_path / "eps").mkdir()
    found = diff(*record_pair(tmp_path / "eps", source.format(eps="1e-4 if B else 1e-6")), rtol=1e-3)
    assert found.kind == "argument" and found.a.site.stack.module == "model.layers.0.input_layernorm", found.reason


def test_generating_with_and_without_a_cache(tmp_path):
    pytest.importorskip("transformers.models.gpt2.modeling_gpt2")
    source = """
        from transformers import GPT2Config, GPT2LMHeadModel
        config = GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
        model, prompt = GPT2LMHeadModel(config).eval(), torch.randint(1, 50, (1, 5))
        print(model.generate(prompt, max_new_tokens=3, use_cache=B, pad_token_id=0).tolist())
    """
    found = diff(*record_pair(tmp_path, source), rtol=1e-4)
    assert found.verdict == "same", found.reason
