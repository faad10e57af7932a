"""From the symptom to the cause, in the Ops tab."""

import pytest

import eagerdbg


@pytest.mark.parametrize("size", [(80, 24), (120, 35), (200, 50)])
async def test_it_opens_on_the_cause(browse, samples, size):
    cause = eagerdbg.open(samples / "forward-fault").explain().cause
    async with browse(samples / "forward-fault", size) as user:
        assert (user.tab, user.index) == ("Ops", cause.index)
        assert f"{cause.index}" in user.cursor_line and "●" in user.cursor_line
        for wanted in ("NaN from step 3", "logistic.py:19", "if_false = engine.log(1 - p)", "? help", "q quit"):
            assert wanted in user.screen


async def test_a_healthy_run_opens_on_its_overview(browse, samples):
    async with browse(samples / "healthy") as user:
        assert user.tab == "Run"
        assert "healthy" in user.screen and "classifier.py" in user.screen and "gradient norm" in user.screen
        await user.press("2")
        assert "enter" in user.screen and user.index == 0


async def test_walking_the_data_flow_and_back(browse, samples):
    async with browse(samples / "forward-fault") as user:
        log = user.index
        await user.press("left")
        assert " sub " in user.cursor_line
        sub = user.index
        await user.press("right")  # The log and its derivative both use it.
        assert "Go to what used" in user.screen and " log " in user.screen and " div " in user.screen
        await user.press("down", "enter")
        assert " bwd " in user.cursor_line and " div " in user.cursor_line
        derivative = user.index
        await user.press("f")
        assert user.index == log
        await user.press("f")
        visited = []
        for _ in range(4):
            visited.append(user.index)
            await user.press("b")
        assert [*visited, user.index] == [derivative, log, derivative, sub, log]


async def test_the_chooser_starts_on_the_operand_that_is_not_finite(browse, samples):
    async with browse(samples / "forward-fault") as user:
        log = user.index
        await user.press("]", "left", "left")
        assert user.index == log


async def test_the_chain_leads_to_the_damage(browse, samples):
    path = [link["index"] for link in eagerdbg.open(samples / "backward-fault").explain()["path"]]
    async with browse(samples / "backward-fault") as user:
        for index in path:
            assert user.index == index
            await user.press("]")
        assert "the chain ends" in user.screen
        await user.press("[")
        assert user.index == path[-2]
        await user.press("c")
        assert user.index == path[0]


async def test_jumps(browse, samples):
    run = eagerdbg.open(samples / "forward-fault")
    bad = [row.index for row in run.query(nonfinite=True)]
    logs = {(row.step, row.line): row.index for row in run.query(op="log")}
    async with browse(samples / "forward-fault") as user:
        await user.press("n", "n")
        assert user.index == bad[2]
        await user.press("N", "N", "N")
        assert user.index == bad[0] and "no earlier op" in user.screen
        await user.press(",")
        assert user.index == logs[2, 19]  # The same call, one step earlier.
        await user.enter(":", "17")
        assert user.index == 17
        await user.enter(":", "Step 4")
        assert user.index == run.query(step=4)[0].index
        for text, complaint in [("9" * 22, "no execution"), ("s99", "no ops in step 99"), ("x", "neither an index")]:
            await user.enter(":", text)
            assert complaint in user.screen
        await user.press("end")
        assert user.index == len(run) - 1


async def test_the_filter_applies_as_it_is_typed(browse, samples):
    async with browse(samples / "forward-fault") as user:
        cause, total = user.index, len(user.shared.reading.trace)
        user.send("/", *"op:log")
        await user.settle()
        assert f"10 of {total} ops" in user.screen and user.index == cause
        user.send(*" step:9")
        await user.settle()
        assert f"0 of {total} ops" in user.screen
        await user.press("escape")
        assert user.index == cause and " of " + str(total) not in user.screen
        await user.enter("/", "op:lgo")
        assert "did you mean log" in user.screen
        await user.press("escape")
        await user.enter("/", "step:x")
        assert "not a step" in user.screen


async def test_a_walk_out_of_the_filter_drops_it_and_back_restores_it(browse, samples):
    async with browse(samples / "forward-fault") as user:
        await user.enter("/", "op:log")
        await user.press("left")
        assert " sub " in user.cursor_line and "op:log" not in user.screen
        await user.press("b")
        assert " log " in user.cursor_line and "op:log" in user.screen


async def test_source_and_stack_on_a_small_screen(browse, samples):
    async with browse(samples / "forward-fault") as user:
        assert "operands" in user.screen
        await user.press("s")
        assert "18 " in user.screen and "if_true = engine.log(p)" in user.screen
        await user.press("s")
        assert "stack" in user.screen and "logistic.py:19 <module>" in user.screen


async def test_a_tab_is_as_it_was_left(browse, samples):
    async with browse(samples / "forward-fault") as user:
        before = user.screen
        await user.press("3", "2")
        assert user.screen == before


async def test_the_mouse(browse, samples):
    async with browse(samples / "forward-fault", (200, 50)) as user:
        log = user.index
        await user.click(f"#{log - 1} ")
        assert user.index == log - 1
        await user.click(f" {log + 3} ")
        assert user.index == log + 3
        await user.click("? help")
        assert "Everywhere" in user.screen
        await user.press("escape")
        await user.click("NaN from")  # The banner takes no focus, and must not take it from the table.
        await user.press("up")
        assert user.index == log + 2
        await user.click("Steps")
        await user.click("step 0")  # The left end of a chart's axis.
        assert "modules in step 0" in user.screen


async def test_help_theme_zoom_and_quit(browse, samples):
    async with browse(samples / "forward-fault") as user:
        await user.press("?")
        assert "filter as you type" in user.screen
        await user.press("q", "z")
        assert "operands" not in user.screen and "NaN from" not in user.screen
        await user.press("z", "t")
        assert "operands" in user.screen and not user.app.current_theme.dark
        user.send("q")
        await user.pilot.pause(0.05)
    assert user.app.return_code == 0


async def test_without_colour_nothing_is_coloured_and_the_marks_remain(browse, samples, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    async with browse(samples / "forward-fault") as user:
        styles = [segment.style for strip in user.app.screen._compositor.render_strips() for segment in strip]
        colours = [colour for style in styles if style for colour in (style.color, style.bgcolor) if colour]
        assert all(colour.is_default for colour in colours)
        assert "▶●" in user.cursor_line and "-inf" in user.cursor_line
