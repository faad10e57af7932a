"""A run that is resumed from a checkpoint, and lacks one part of what the first run had reached."""

import pytest
from diff.pairs import PRELUDE, record_pair
from support import record_source

from eagerdbg.analysis.diff import diff

TRAINING = """
    model = Net(nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Linear(16, 16)))
    parameters, skipped, baseline, stored = list(model.parameters()), 3 * B, torch.zeros(()), torch.float32
    total = torch.zeros(())  # Only logged, and never saved.
    {before}
    opt = torch.optim.Adam(parameters, lr=0.01)
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_factor=3.0, growth_interval=1)
    average = copy.deepcopy(model).requires_grad_(False)
    parts = dict(model=model, opt=opt, scaler=scaler, average=average)
    if B:
        state = torch.load(__file__ + ".pt")
        {spoil}
        for name in parts.keys() & state.keys():
            parts[name].load_state_dict(state[name])
        baseline = state.get("baseline", baseline)
    for step, (xb, yb) in zip(range(3 * B, 6), DataLoader(TensorDataset(x, y), 8, sampler=range(8 * skipped, 64))):
        loss = F.cross_entropy(model(xb), yb)
        baseline = 0.9 * baseline + 0.1 * loss.detach()
        print(total.add_(loss.detach()).item())
        opt.zero_grad()
        scaler.scale((loss - baseline) ** 2).backward()
        scaler.step(opt)
        scaler.update()
        for slow, fast in zip(average.parameters(), model.parameters()):
            slow.lerp_(fast.detach(), 0.1)
        if step == 2:
            state = {{name: part.state_dict() for name, part in parts.items()}}
            state["model"] = {{key: each.to(stored) if each.ndim else each for key, each in state["model"].items()}}
            torch.save({{**state, "baseline": baseline}}, __file__ + ".pt")
    print(average.eval()(x).sum().item())
"""
SWAP = "if B: parameters[2], parameters[6] = parameters[6], parameters[2]"


@pytest.mark.parametrize(
    ("before", "spoil", "kind", "said", "fix"),
    [
        ("", "", "same", "bit for bit", ""),
        ("", "del state['scaler']", "lost-state", "scale is 108 in", "scaler.state_dict()"),
        ("", "del state['baseline']", "lost-state", "B starts it afresh", "save this tensor"),
        ("", "del state['average']", "weights", "B resumes without", "every model"),
        ("", "state['model']['body.1.running_var'] = torch.ones(16)", "weights", "body.1.running_var", "buffers"),
        ("", "state['model'] = model.state_dict()", "weights", "stem.weight, stem.bias", "strict=True"),
        ("stored = torch.float16", "", "weights", "as float16", "dtype"),
        (SWAP, "", "optimizer-state", "other values", "same order"),
        ("skipped = 0", "", "data", "other elements", "skip the batches"),
        ("x = x[torch.randperm(64, generator=torch.Generator().manual_seed(+B))]", "", "data", "randperm", "same seed"),
    ],
)
def test_what_the_checkpoint_lost_is_named(tmp_path, before, spoil, kind, said, fix):
    a, b = record_pair(tmp_path, TRAINING.format(before=before, spoil=spoil))
    found = diff(a, b)
    assert found.kind == diff(b, a).kind == kind and said in found.reason and fix in found.fix, found.reason
    assert kind == "same" or (found.a.step, found.b.step, diff(b, a).fix) == (3, 0, found.fix)


def test_runs_that_part_before_one_is_recorded(tmp_path):
    source = PRELUDE + "model = Net()\nfit(model, torch.optim.SGD(model.parameters(), lr={}), range(6))"
    whole = record_source(tmp_path, source.format(0.1), "whole", mode="full-health").trace
    late = record_source(tmp_path, source.format(0.2), "late", mode="full-health", steps="3:5").trace
    found = diff(whole, late)
    assert "B did not record" in found.reason and "earlier steps" in found.fix, found.reason


RESUMED = """
    import eagerdbg
    model = Net(nn.Dropout(0.2))
    opt = torch.optim.Adam(model.parameters(), lr=0.01)
    def save(step, loss):
        if step == 2:
            torch.save([model.state_dict(), opt.state_dict(), torch.get_rng_state()], __file__ + ".pt")
    if B:
        weights, state, generator = torch.load(__file__ + ".pt")
        model.load_state_dict(weights)
        {optimizer}
        {generator}
    fit(model, opt, range(3 * B, 7), save)
"""
WHOLE = {"optimizer": "opt.load_state_dict(state)", "generator": "torch.set_rng_state(generator)"}


@pytest.mark.parametrize("mode", ["full-health", "concise-health"])
@pytest.mark.parametrize(
    ("left_out", "kind"), [("", ""), ("optimizer", "optimizer-state"), ("generator", "random-state")]
)
def test_a_resumed_run_is_compared_from_its_checkpoint(tmp_path, mode, left_out, kind):
    a, b = record_pair(tmp_path, RESUMED.format(**{**WHOLE, left_out: ""}), mode)
    found, mirrored = diff(a, b), diff(b, a)
    assert found.kind == mirrored.kind == (kind or ("same" if mode == "full-health" else "weak-evidence")), found.reason
    assert "B starts, in its step 0, with the weights of step 3 of A" in found.notes
    if kind:
        assert (found.a.step, found.b.step) == (3, 0)


@pytest.mark.parametrize(
    ("left_out", "kind"), [("", "same"), ("optimizer", "optimizer-state"), ("generator", "random-state")]
)
def test_a_resumed_run_may_keep_its_step_count(tmp_path, left_out, kind):
    source = RESUMED.format(**{**WHOLE, left_out: ""}).replace(
        "fit(model, opt, range(3 * B, 7), save)",
        "for step in range(3 * B, 7):\n        eagerdbg.step(step)\n        fit(model, opt, [step], save)",
    )
    found = diff(*record_pair(tmp_path, source))
    assert found.kind == kind, found.reason
    assert kind == "same" or found.a.step == found.b.step == 3


@pytest.mark.parametrize("saved_after", [2, 4])
@pytest.mark.parametrize(
    ("loaded", "kind"), [("model.eval()", "same"), ("model", "mode"), ("model.eval().double()", "dtype")]
)
def test_a_loaded_model_is_compared_with_the_evaluation_of_its_checkpoint(tmp_path, saved_after, loaded, kind):
    source = f"""
        model = Net(nn.Dropout(0.2))
        def evaluate(model):
            print(model(x.to(model.stem.weight.dtype)).tolist())
        def save(step, loss):
            print(loss.item())
            if step + 1 == {saved_after}:
                torch.save(model.state_dict(), __file__ + ".pt")
                evaluate(model.eval())
                model.train()
        if B:
            model.load_state_dict(torch.load(__file__ + ".pt"))
            evaluate({loaded})
        else:
            fit(model, after=save)
    """
    a, b = record_pair(tmp_path, source)
    found = diff(a, b)
    assert found.kind == diff(b, a).kind == kind, found.reason
