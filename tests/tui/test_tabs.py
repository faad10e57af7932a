"""The charts, the tensor viewer, the engine's computations and the analyses."""

import re

from support import record_source

from eagerdbg.tui.views.diff import Comparison

LAYERS = """
    import torch
    from torch import nn

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Sequential(nn.ReLU(), nn.Linear(8, 1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(6):
        loss = model(torch.ones(3, 4) * (torch.nan if step == 4 else 1)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""


async def test_from_a_module_in_the_charts_to_its_ops(browse, tmp_path):
    run = record_source(tmp_path, LAYERS)
    async with browse(run.path) as user:
        await user.press("3")
        assert "loss in step 4: not finite" in user.screen
        await user.press("left", "left", "down", "down")
        assert re.search(r"gradient norm in step 2: [\d.]+ · 1 ", user.screen)
        await user.press("n")
        assert "modules in step 4" in user.screen
        await user.enter(":", "1")
        await user.press("space")
        assert "▸ 1" in user.screen
        await user.press("enter")
        assert (user.tab, user.index) == ("Ops", run.query(step=1, module="1")[0].index)


async def test_library_frames_fold(browse, tmp_path):
    async with browse(record_source(tmp_path, LAYERS).path, (200, 50)) as user:
        await user.enter("/", "op:addmm")
        assert "library frames" in user.screen and "linear.py" not in user.screen
        await user.press("a", "tab", "tab", "tab", "end")
        assert "linear.py" in user.screen and "F.linear(input" in user.screen


async def test_the_tensor_viewer_opens_on_the_bad_element(browse, samples):
    async with browse(samples / "forward-fault") as user:
        await user.press("enter")
        assert user.tab == "Tensor" and "at [5]: -inf" in user.screen
        await user.press("[")
        assert "at [5]: 0.0" in user.screen and "exactly 0" in user.screen
        await user.enter("/", "6:")
        assert "at [6]" in user.screen and "exactly 0" not in user.screen
        await user.enter("/", ", 1")
        assert "the tensor has 1 axis" in user.screen
        await user.press("escape", "escape")
        assert user.tab == "Ops"


async def test_values_that_were_not_kept_name_the_option_and_the_way_to_those_that_were(browse, samples):
    async with browse(samples / "forward-fault") as user:
        cause = user.index
        await user.press("home", "4")
        assert "--mode full-tensor" in user.screen
        await user.press(".")
        assert user.index == cause and "histogram" in user.screen


async def test_a_computation_with_those_it_embeds(browse, samples):
    async with browse(samples / "computation", (120, 35)) as user:
        await user.press("2")
        await user.enter("/", "graph:model_loss")
        await user.press("enter")
        assert user.tab == "Graph" and "model_loss, run as" in user.screen and "→ block" in user.screen
        while "call(" not in user.cursor_line:
            await user.press("down")
        await user.press("enter", "down", "down", "down")
        assert "block, embedded in model_loss" in user.screen
        assert "tanh(%2)" in user.cursor_line and "128 B" in user.cursor_line and "━" in user.cursor_line
        assert "from %3 to %4" in user.screen
        await user.press("b")
        assert "call(" in user.cursor_line


async def test_the_next_execution_is_the_one_after_that_on_show(browse, samples):
    async with browse(samples / "computation", (120, 35)) as user:
        await user.press("2", "home", "5")
        title = next(line for line in user.lines if "run as #" in line)
        await user.press(".")
        assert "run as #" in user.screen and title not in user.lines


async def test_lint_replay_and_memory(browse, samples):
    async with browse(samples / "forward-fault", (120, 35)) as user:
        for key, wanted in [("6", "logistic.py:1"), ("7", "float64"), ("8", "peak")]:
            await user.press(key)
            assert wanted in user.screen
        await user.press("tab", "enter")
        assert user.tab == "Ops" and f"#{user.index} " in user.screen
        await user.press("8")
        assert f"#{user.index})" in user.screen


async def test_two_runs_open_side_by_side_where_they_part(browse, samples):
    async with browse(samples / "diverging-a", comparison=Comparison(samples / "diverging-b")) as user:
        assert user.tab == "Diff" and "different from step 2" in user.screen
        assert user.cursor_line.count("▶●") == 2 and "-0.5" in user.screen and "-0.25" in user.screen
        parting = user.cursor_line
        await user.press("n")
        assert user.cursor_line.count("▶≠") == 2
        await user.press("home", "d")
        assert user.cursor_line.split()[:4] == parting.split()[:4]
        await user.press("enter")
        assert (user.tab, user.index) == ("Ops", int(parting.split()[1]))


async def test_a_small_screen_shows_the_ops_around_the_parting(browse, samples):
    async with browse(samples / "diverging-a", (80, 24), comparison=Comparison(samples / "diverging-b")) as user:
        assert sum(line.lstrip().startswith(("=", "≠")) for line in user.lines) >= 4


async def test_a_comparison_with_an_empty_trace_has_no_divergence(browse, samples, tmp_path):
    async with browse(samples / "healthy", comparison=Comparison(record_source(tmp_path, "pass").path)) as user:
        await user.press("n", "d")
        assert "unknown" in user.screen and "no such difference" in user.screen


async def test_comparing_from_a_key(browse, samples):
    async with browse(samples / "diverging-a", (120, 35)) as user:
        await user.press("9")
        await user.enter("o", "no such trace")
        assert "is not a trace" in user.screen
        await user.enter("o", str(samples / "diverging-a"))
        assert "same" in user.screen and user.cursor_line.count("▶=") == 2
