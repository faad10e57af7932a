"""Traces that are large, growing, split over ranks, damaged or hostile, and the command itself."""

import os
import pty
import random
import shutil
import subprocess
import sys
import threading

import pytest
from support import cli, record_source, write_script

from eagerdbg.errors import EagerdbgError
from eagerdbg.tui import browser, loading
from eagerdbg.tui.views.diff import Comparison

TRAINING = """
    import sys

    from eagerdbg import engine

    weight = engine.parameter([1.0, 2.0], "weight", "float32")
    optimizer = engine.SGD([weight], lr=0.0)
    for line in sys.stdin:
        loss = engine.log(weight * float(line)).sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""


async def visit_every_tab(user):
    for key in "134567892":
        await user.press(key)


async def test_following_a_run_until_it_faults(browse, tmp_path, monkeypatch):
    monkeypatch.setattr(browser, "POLL_SECONDS", 0.1)
    trace = tmp_path / "trace"
    command = [sys.executable, "-m", "eagerdbg", "run", "-o", trace, write_script(tmp_path, TRAINING)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as run:
        print("1\n1", file=run.stdin, flush=True)
        while not any(file.stat().st_size for file in trace.glob("*.execution")):
            assert run.poll() is None
            threading.Event().wait(0.05)
        async with browse(trace) as user:
            assert "following" in user.screen
            before = user.index
            print("1", file=run.stdin, flush=True)
            await user.wait_until(lambda: user.index > before and "live" in user.screen)
            print("-1", file=run.stdin, flush=True)
            await user.wait_until(lambda: "NaN from step 3" in user.screen)
            assert "●" in user.cursor_line and " log " in user.cursor_line
            run.stdin.close()
            await user.wait_until(lambda: "live" not in user.screen and "4 steps" in user.screen)


async def test_it_opens_on_the_rank_with_the_cause(browse, tmp_path):
    script, trace = write_script(tmp_path, TRAINING), tmp_path / "trace"
    for rank, factors in enumerate(["1\n1\n1\n", "1\n-1\n"]):
        environment = {**os.environ, "RANK": str(rank), "WORLD_SIZE": "2", "MASTER_PORT": "1"}
        assert cli("run", "-o", trace, script, input=factors, env=environment).returncode == 0
    async with browse(trace) as user:
        assert "rank 1" in user.lines[0] and "●" in user.cursor_line and " fix " in user.screen
        await user.press("p", "up", "enter")
        assert "rank 0" in user.lines[0] and "●" not in user.screen and "on rank 1" in user.screen
        await user.press("c")
        assert "rank 1" in user.lines[0] and "●" in user.cursor_line
        await user.press("9")
        await user.enter("o", "0")
        assert "A rank-1" in user.screen and "B rank-0" in user.screen


async def test_rows_and_progress_show_before_the_index_is_whole(browse, tmp_path, monkeypatch):
    source = "from eagerdbg import engine\nx = engine.tensor([1.0])\nfor _ in range(3000):\n    x = -x\n"
    run = record_source(tmp_path, source)
    go_on, open_processes = threading.Event(), loading.open_processes

    def slowly(path, rank, progress, budget):
        if budget == loading._STRETCH_BYTES:
            go_on.wait()
        return open_processes(path, rank, progress, budget)

    monkeypatch.setattr(loading, "open_processes", slowly)
    monkeypatch.setattr("eagerdbg.trace.index.PERSIST_FROM_BYTES", 0)
    monkeypatch.setattr(loading, "_FIRST_BYTES", 20_000)
    async with browse(run.path, settled=False) as user:
        while " neg " not in user.screen:
            await user.pilot.pause(0.02)
        assert "indexing" in user.screen and len(user.shared.reading.trace) < len(run)
        await user.pilot.press("down", "down")
        go_on.set()
        await user.settle()
        assert f"{len(run):,} ops" in user.screen and "indexing" not in user.screen
        assert (user.tab, user.index) == ("Ops", 2)


async def test_the_ops_can_be_browsed_when_the_explanation_fails(browse, samples, monkeypatch):
    def refuse(traces):
        raise EagerdbgError("too many links")

    monkeypatch.setattr(loading, "explain_run", refuse)
    async with browse(samples / "healthy") as user:
        assert "unknown: too many links" in user.screen
        await user.press("2", "down")
        assert user.index == 1


async def test_an_empty_trace(browse, tmp_path):
    async with browse(record_source(tmp_path, "pass").path) as user:
        assert "no op was recorded" in user.screen
        await visit_every_tab(user)
        await user.press("down", "left", "n", ".", "]", "f", "enter")
        assert "holds no executions" in user.screen


async def test_a_trace_without_summaries(browse, samples, tmp_path):
    run = record_source(tmp_path, (samples / "programs/logistic.py").read_text(), mode="no-tensor")
    async with browse(run.path) as user:
        assert "unknown" in user.screen and "--mode" in user.screen
        await visit_every_tab(user)
        await user.press("n")
        assert "does not say which values are finite" in user.screen


@pytest.mark.parametrize("stream", ["execution", "notes", "source_files", "stack_frames"])
async def test_a_damaged_trace(browse, samples, tmp_path, stream):
    trace = shutil.copytree(samples / "healthy", tmp_path / "trace")
    (file,) = trace.glob(f"*.{stream}")
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    async with browse(trace, (120, 35)) as user:
        assert "incomplete" in user.lines[0] and "unknown" in user.screen
        await visit_every_tab(user)
        assert "index step" in user.screen


async def test_markup_and_escape_codes_stay_text(browse, tmp_path):
    source = """
        from eagerdbg import engine
        weight = engine.parameter([0.0], "[/x]\\x1b[2J.w", "float32")
        optimizer = engine.SGD([weight], lr=0.1)
        with engine.scope("[red]\\x1b[2J[/]"):
            loss = engine.log(weight).sum()  # x[bold] \x1b[31m [@click=app.quit]
        loss.backward()
        optimizer.step()
    """
    run = record_source(tmp_path, source, name="[b]é")
    async with browse(run.path, (200, 50)) as user:
        assert user.screen.count(r"x[bold] \x1b[31m") >= 2 and r"[red]\x1b[2J[/]" in user.cursor_line
        assert "[b]é-trace" in user.lines[0] and "[b]é.py:6 in <module>" in user.screen
        await user.enter("/", "[/]")
        for key in "2134678":
            await user.press(key)
            assert "\x1b" not in user.screen
        await user.press("3", "down")
        assert r"· [red]\x1b[2J[/]" in user.screen


@pytest.mark.parametrize("name, size", [("backward-fault", (80, 24)), ("computation", (170, 45)), ("healthy", (20, 6))])
async def test_no_keys_in_any_order_break_it(browse, samples, name, size):
    keys = [*"123456789/:?,.[]abcdefnNoprstzFGHL", "up", "down", "left", "right", "tab", "space", "pagedown"]
    keys += ["enter", "escape"] * 5
    rng = random.Random(name)
    async with browse(samples / name, size, comparison=Comparison(samples / "diverging-b")) as user:
        for _ in range(25):
            user.send(*rng.choices(keys, k=6))
            await user.pilot.pause(0.005)
        await user.settle()
        assert user.app.is_running


def test_the_command_in_a_terminal(samples):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "eagerdbg", "tui", samples / "forward-fault"]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        seen = b""
        while b"NaN from step 3" not in seen:
            seen += os.read(ours, 1 << 16)
        os.write(ours, b"q")
        while b"\x1b[?1049l" not in seen:  # The shell's screen is back.
            seen += os.read(ours, 1 << 16)
        assert process.wait(timeout=60) == 0
    os.close(ours)


@pytest.mark.parametrize("name, complaint", [("missing", "is not a trace"), ("healthy", "needs a terminal")])
def test_the_command_refuses_in_one_line(samples, name, complaint):
    result = cli("tui", samples / name)
    assert result.returncode == 2 and complaint in result.stderr and result.stderr.count("\n") == 1
