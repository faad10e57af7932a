"""Runs that take the same samples in batches of other sizes, in training and in evaluation."""

import pytest
from diff.pairs import code, record_pair

from eagerdbg.analysis.diff import diff

ACCUMULATED = """
    model, parts = Net(nn.Sequential(nn.LayerNorm(16), nn.ReLU())), 4 if B else 1
    opt = torch.optim.SGD(model.parameters(), lr={lr})
    for step in range(3):
        for xb, yb in zip(x.chunk(parts), y.chunk(parts)):
            loss = F.cross_entropy(model(xb), yb){scale}
            loss.backward()
        opt.step()
        opt.zero_grad()
"""


def test_a_batch_taken_in_parts_is_judged_by_its_gradients(tmp_path):
    a, b = record_pair(tmp_path, ACCUMULATED.format(lr=0.1, scale=" / parts"))
    assert diff(a, b, rtol=1e-4).verdict == "same"
    exact = diff(a, b)
    assert exact.kind == "rounding" and "--rtol" in exact.fix


@pytest.mark.parametrize(
    ("lr", "scale", "kind", "line"),
    [("0.1", "", "accumulation", "loss = "), ("0.1 / parts", " / parts", "argument", "opt.step()")],
)
def test_a_batch_taken_in_parts_can_go_wrong(tmp_path, lr, scale, kind, line):
    found = diff(*record_pair(tmp_path, ACCUMULATED.format(lr=lr, scale=scale)), rtol=1e-4)
    assert (found.kind, found.b.step) == (kind, 0) and line in code(found.b) and found.fix, found.reason


@pytest.mark.parametrize(
    ("layer", "word"),
    [
        ("nn.BatchNorm1d(16)", "statistics from each part"),
        ("nn.Sequential(nn.Dropout(0.3), nn.Dropout(0.3))", "other random numbers"),
        ("lambda h: h.softmax(0)", "softmax"),
    ],
)
def test_a_layer_that_cannot_take_a_batch_in_parts_is_named(tmp_path, layer, word):
    source = ACCUMULATED.format(lr=0.1, scale=" / parts").replace("nn.Sequential(nn.LayerNorm(16), nn.ReLU())", layer)
    found = diff(*record_pair(tmp_path, source), rtol=1e-4)
    assert found.kind == "accumulation" and word in found.reason and found.b.site.stack.module, found.reason


@pytest.mark.parametrize(
    ("inside", "word", "line"),
    [
        (
            "nn.utils.clip_grad_norm_(model.parameters(), 0.01)\n            loss.backward()",
            "between them",
            "clip_grad",
        ),
        ("opt.zero_grad()\n            loss.backward()", "only the last of the 4", "loss.backward()"),
    ],
)
def test_what_belongs_after_the_last_part_is_named(tmp_path, inside, word, line):
    source = ACCUMULATED.format(lr=0.1, scale=" / parts").replace("loss.backward()", inside)
    found = diff(*record_pair(tmp_path, source), rtol=1e-4)
    assert found.kind == "accumulation" and word in found.reason and line in code(found.b), found.reason


def test_gradients_of_another_scale_count_even_if_the_optimizer_hides_it(tmp_path):
    source = ACCUMULATED.format(lr=1e-3, scale="").replace("SGD", "Adam")
    assert diff(*record_pair(tmp_path, source), rtol=1e-3).kind == "accumulation"


EVALUATED = """
    model = Net({body})
    with torch.no_grad():
        for xb, yb in DataLoader(TensorDataset(x, y), batch_size=32 if B else 24):
            out = model(xb)
            print({read})
"""


@pytest.mark.parametrize(
    ("body", "read", "kind", "word"),
    [
        ("", "(out.argmax(1) == yb).sum().item(), out.softmax(1).tolist()", "same", "agree"),
        ("", "(F.cross_entropy(out, yb) * len(xb)).item()", "same", "agree"),
        ("", "(out.mean() * (2 + 3 * B)).item()", "argument", "in mul"),
        ("", "(out * (1 if B else -1)).tolist()", "argument", "in mul"),
        ("", "(out.sigmoid() if B else out.softmax(1)).tolist()", "op", "sigmoid"),
        ("nn.BatchNorm1d(16)", "out.tolist()", "batch-size", "batch_norm"),
        ("torch.manual_seed(B) and torch.relu", "out.tolist()", "weights", "stem."),
    ],
)
def test_an_evaluation_in_other_batches_is_judged_by_its_totals(tmp_path, body, read, kind, word):
    a, b = record_pair(tmp_path, EVALUATED.format(body=body, read=read))
    found = diff(a, b, rtol=1e-4)
    assert found.kind == diff(b, a, rtol=1e-4).kind == kind and word in found.reason, found.reason
    assert kind != "same" or diff(a, b).kind == "batch-size"


@pytest.mark.parametrize(("body", "kind"), [("", "same"), ("nn.BatchNorm1d(16)", "batch-size")])
def test_two_views_in_one_call_or_in_two(tmp_path, body, kind):
    source = f"""
        model = Net({body})
        left, right = model(x).chunk(2) if B else (model(x[:32]), model(x[32:]))
        (left - right).pow(2).mean().backward()
    """
    found = diff(*record_pair(tmp_path, source), rtol=1e-4)
    assert found.kind == kind, found.reason
