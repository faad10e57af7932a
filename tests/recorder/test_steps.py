"""Steps match the script's own count. Each program calls `at(n)` where it believes itself to be in step n."""

import pytest
from support import record_source

PRELUDE = """
import torch
from torch import nn
model, other = nn.Linear(2, 1), nn.Linear(2, 1)
x = torch.ones(4, 2)
def at(step):
    torch.full((1,), step, dtype=torch.int16)
def sgd(module):
    return torch.optim.SGD(module.parameters(), lr=0.01)
"""

PROGRAMS = {
    "logging after the update": """
optimizer = sgd(model)
for step in range(6):
    at(step)
    model(x).sum().backward()
    optimizer.step()
    at(step)
model(x)
""",
    "an evaluation in training mode": """
optimizer = sgd(model)
for step in range(6):
    model(x).sum().backward()
    optimizer.step()
    model(x)
    at(step)
""",
    "one loop after another": """
optimizer = sgd(model)
for step in range(3):
    at(step)
    model(x).sum().backward()
    optimizer.step()
for step in range(3, 6):
    loss = model(x).sum()
    at(step)
    loss.backward()
    optimizer.step()
""",
    "two optimizers": """
first, second = sgd(model), sgd(other)
for step in range(6):
    at(step)
    (model(x) + other(x)).sum().backward()
    first.step()
    at(step)
    (model(x) + other(x)).sum().backward()
    second.step()
    at(step)
""",
    "gradient accumulation": """
optimizer = sgd(model)
for batch in range(18):
    at(batch // 3)
    model(x).sum().backward()
    if batch % 3 == 2:
        optimizer.step()
""",
    "skipped by the loss scaler": """
optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu", init_scale=2.0**16)
for step in range(6):
    at(step)
    with torch.autocast("cpu", torch.float16):
        loss = model(x).float().sum()
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
assert scaler.get_scale() < 2.0**15
""",
    "no optimizer": """
for step in range(6):
    at(step)
    model(x).sum().backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0.1 * parameter.grad
    at(step)
""",
    "forward and backward on one line": """
for step in range(6):
    (at(step) or model(x)).sum().backward()
    model.weight.data -= 0.1 * model.weight.grad
""",
    "a step function inside a call": """
optimizer = sgd(model)
def train(step):
    at(step)
    model(x).sum().backward()
    optimizer.step()
    return x.sum()
for step in range(6):
    print(train(step).item(), at(step))
""",
    "a closure": """
optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2)
def closure():
    at(step)
    optimizer.zero_grad()
    loss = model(x).square().sum()
    loss.backward()
    return loss
for step in range(6):
    optimizer.step(closure)
""",
    "epochs with evaluation": """
optimizer = sgd(model)
def train(step):
    at(step)
    model(x).sum().backward()
    optimizer.step()
for epoch in range(2):
    for batch in range(3):
        train(3 * epoch + batch)
    with torch.no_grad():
        model(x)
        at(3 * epoch + 2)
""",
    "by hand": """
import eagerdbg
for step in range(6):
    eagerdbg.step(step)
    at(step)
    model(x)
""",
}


def believed_and_recorded(run):
    rows = [row for row in map(run.show, [row.index for row in run.query(op="full")]) if row.function == "at"]
    return [row.arguments["fill_value"] for row in rows], [row.step for row in rows]


@pytest.mark.parametrize("name", PROGRAMS)
def test_steps_match(tmp_path, name):
    run = record_source(tmp_path, PRELUDE + PROGRAMS[name])
    believed, recorded = believed_and_recorded(run)
    assert recorded == believed
    assert run.info().steps == 6


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize(("options", "steps"), [({"steps": "3:5"}, {3, 4}), ({"every": 4}, {0, 4})])
def test_steps_match_while_the_mode_is_off(tmp_path, name, options, steps):
    believed, recorded = believed_and_recorded(record_source(tmp_path, PRELUDE + PROGRAMS[name], **options))
    assert recorded == believed
    assert set(recorded) == steps


def test_a_loop_with_two_updates_is_known_from_its_second_round(tmp_path):
    half = "    loss = model(x).sum()\n    at(step + {})\n    loss.backward()\n    optimizer.step()\n"
    loop = "optimizer = sgd(model)\nfor step in (0, 2, 4):\n" + half.format(0) + half.format(1)
    believed, recorded = believed_and_recorded(record_source(tmp_path, PRELUDE + loop))
    assert recorded[2:] == believed[2:] == [2, 3, 4, 5]


def test_phases_inside_an_optimizers_closure(tmp_path):
    run = record_source(tmp_path, PRELUDE + PROGRAMS["a closure"])
    assert {row.phase for row in run.query(op="addmm")} == {"forward"}
    assert {row.phase for row in run.query(op="dot", file="train.py") if row.forward_index is None} == {"optimizer"}


def test_an_update_by_hand_is_the_optimizer_phase(tmp_path):
    run = record_source(tmp_path, PRELUDE + PROGRAMS["no optimizer"])
    assert {row.phase for row in run.query(op="sub")} == {"optimizer"}
