"""Leaks as people report them, and the bounded programs that look like them."""

import pytest
from support import line_marked, record_source

from eagerdbg.analysis.memory import memory
from eagerdbg.render.console import make_console
from eagerdbg.render.memory import render_memory

PRELUDE = """\
import random, torch
from torch import nn
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 16))
optimizer, x, kept = torch.optim.SGD(model.parameters()), torch.randn(32, 16), []
def train(x):
    optimizer.zero_grad()
    out = model(x)
    out.square().mean().backward()
    optimizer.step()
    return out.detach()
"""

# By the holder that the pile should have. The marked line is the one that the report should show.
LEAKS = [
    ("unknown", """
model[1].register_forward_hook(lambda module, inputs, output: kept.append(output.detach()))  # cause
for _ in range(6): train(x)"""),
    ("unknown", """
for _ in range(6):
    kept.append(torch.randn(256, 16))  # cause
    train(kept[-1][:8].clone())"""),
    ("concat", "seen = x\nfor _ in range(6):\n    seen = torch.cat([seen, train(x)])  # cause"),
    ("concat", "seen = x\nfor _ in range(6):\n    seen = torch.cat([seen, model(x).detach()])  # cause"),
    ("retained graph", """
cell, state = nn.GRUCell(16, 16), x
for _ in range(6):
    state = cell(x, state)  # cause
    (model(x) + state).sum().backward(retain_graph=True)
    optimizer.step()"""),
    ("gradient graph", "for _ in range(6):\n    model(x).square().mean().backward(create_graph=True)  # cause"),
    ("running total", """
x.requires_grad_()
for _ in range(6):
    (slope,) = torch.autograd.grad(model(x).sum(), x)
    x = (x + slope).clamp(-1, 1)  # cause"""),
    ("running total", "for _ in range(6):\n    x = x * model[2].bias  # cause"),
]  # fmt: skip

BOUNDED = {
    "a pool": """
for step in range(20):
    kept.append(train(x))
    if step > 3: kept.pop(random.Random(step).randrange(4))""",
    "a cache": """
for step in range(12):
    if step < 4: kept.append(torch.eye(32))
    train(kept[step % 4] @ x)""",
    "a window": "seen = x\nfor _ in range(12): seen = torch.cat([seen, train(x)])[-128:]",
    "a context": "for _ in range(8): x = torch.cat([x, model(x).detach()[-8:]])",
    "a rollout": """
for _ in range(6): kept.append(model(x).detach())
for _ in range(3): train(torch.cat(kept))""",
    "a list of weights": "for weight in [torch.randn(16, 16) for _ in range(8)]: x = x @ weight",
    "an episode": "for _ in range(2): sum(model(x).tanh() for _ in range(8)).sum().backward(); optimizer.step()",
    "an evaluation": "train(x)\nwith torch.no_grad(): model(torch.randn(2048, 16))",
}


def measured(folder, program):
    return memory(record_source(folder, PRELUDE + program).trace)


def shown(found):
    console = make_console()
    with console.capture() as output:
        console.print(render_memory(found))
    return " ".join(output.get().split())


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize(("holder", "program"), LEAKS)
def test_a_leak_is_one_pile_with_its_holder_and_its_line(tmp_path, holder, program):
    found = measured(tmp_path, program)
    (pile,) = found.main.piles
    line = (pile.holder_place or pile.oldest.place).site.stack.user_frame.line
    assert (pile.holder, line, found.main.pinned) == (holder, line_marked(tmp_path / "train.py"), [])
    assert "# cause" in shown(found) and pile.fix in shown(found)


@pytest.mark.parametrize("name", BOUNDED)
def test_what_is_bounded_or_needed_is_no_finding(tmp_path, name):
    found = measured(tmp_path, BOUNDED[name])
    assert (found.main.piles, found.main.pinned, found.main.unused_graphs, found.growing_graphs) == ([], [], [], [])


def test_an_evaluation_with_gradients_on_is_named_by_its_call(tmp_path):
    found = measured(tmp_path, """
class Deep(nn.Module):
    def forward(self, x):
        return model(model(x))
train(x)
Deep()(torch.randn(2048, 16))  # cause""")  # fmt: skip
    (graph,) = found.as_json()["unused_graphs"]
    assert graph["call"]["line"] == line_marked(tmp_path / "train.py")
    assert graph["bytes"] == 2048 * (64 + 16) * 4 and "`torch.no_grad()`" in shown(found)


def test_a_run_that_died_before_its_first_backward_pass_has_no_unused_graph(tmp_path):
    found = measured(tmp_path, "try: model(model(x)) @ x\nexcept RuntimeError: pass")
    assert found.main.unused_graphs == []
