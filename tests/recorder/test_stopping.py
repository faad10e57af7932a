"""`--stop-on-fault` and `--break-on`."""

import os
import pty
import subprocess
import sys

import pytest
import torch
from support import cli, cli_json, record_source, write_script

import eagerdbg

FAULTY = """
    import torch
    weight = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.01)
    try:
        for step in range(6):
            mask = torch.tensor([0, -torch.inf])
            loss = (weight + mask).softmax(0)[0] + (weight * (step != 3)).sqrt().sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    except Exception:
        print("swallowed")
    finally:
        print("ended in step", step, weight.isfinite().all().item())
"""
HITS = []


def remember(frame):
    HITS.append((frame.f_code.co_name, frame.f_locals.get("step"), vars(sys.modules["builtins"])["hit"]))


def test_the_run_stops_before_the_weights_are_harmed(tmp_path):
    done = cli("run", "-o", tmp_path / "trace", "--stop-on-fault", write_script(tmp_path, FAULTY))
    assert (done.returncode, done.stdout) == (1, "ended in step 3 True\n")
    assert "backward pass of sqrt" in done.stderr
    assert "Traceback" not in done.stderr


def test_watching_stops_there_too(tmp_path, capsys):
    with pytest.raises(eagerdbg.StoppedAtFault):
        record_source(tmp_path, FAULTY, stop_on_fault=True, watch=True)
    assert capsys.readouterr().out == "ended in step 3 True\n"


@pytest.mark.parametrize("watch", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_the_scaler_skips_does_not_stop_the_run(tmp_path, watch, fused):
    model, scaler = torch.nn.Linear(2, 1), torch.amp.GradScaler("cpu", init_scale=2.0**18)
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    with eagerdbg.record(tmp_path / "trace", stop_on_fault=True, watch=watch):
        for _ in range(8):
            with torch.autocast("cpu", torch.float16):
                loss = model(torch.ones(1, 2)).sum()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            model.weight.grad.norm().item()
            scaler.step(optimizer)
            scaler.update()
    assert scaler.get_scale() < 2.0**17


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("op=Softmax, step=2:4", [(2, "aten._softmax.default"), (3, "aten._softmax.default")]),
        ("op=aten::_SoftMax, step=2", [(2, "aten._softmax.default")]),
        ("step=1", [(1, "aten.lift_fresh.default")]),
        ("magnitude=2.9,step=0", [(0, "aten.add.Tensor")]),
        ("FAULT", [(3, "aten.div.Tensor")]),
        ("module=head", []),
    ],
)
def test_breakpoints_call_the_users_debugger_in_their_frame(tmp_path, monkeypatch, condition, expected):
    monkeypatch.setattr(sys, "breakpointhook", remember)
    HITS.clear()
    run = record_source(tmp_path, FAULTY, break_on=condition)
    assert [(step, hit.op_type) for _, step, hit in HITS] == expected
    assert all(function == "<module>" and hit.results[0] is not None for function, _, hit in HITS)
    assert run.info().steps == 6


def test_a_module_breakpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "breakpointhook", remember)
    HITS.clear()
    with eagerdbg.record(tmp_path / "trace", break_on="module=1"):
        torch.nn.Sequential(torch.nn.Tanh(), torch.nn.ReLU())(torch.ones(1))
    assert [hit.op_type for _, _, hit in HITS] == ["aten.relu.default"]


def test_with_no_terminal_it_reports_and_goes_on(tmp_path):
    script = write_script(tmp_path, FAULTY)
    done = cli("run", "-o", tmp_path / "trace", "--break-on", "op=sqrt", script, stdin=subprocess.DEVNULL)
    assert (done.returncode, done.stdout) == (0, "ended in step 5 False\n")
    assert done.stderr.count("no terminal") == 1


def test_pdb_opens_in_the_users_frame_and_continue_goes_on_recording(tmp_path):
    keyboard, terminal = pty.openpty()
    os.write(
        keyboard, b"p 'at', step, hit.operands[0].tolist(), hit.results[0].tolist()\nnext\np 'then', step\ncontinue\n"
    )
    script = write_script(tmp_path, FAULTY)
    done = cli("run", "-o", tmp_path / "trace", "--break-on", "op=sqrt,step=3", script, stdin=terminal, timeout=120)
    assert "('at', 3, [0.0, 0.0], [0.0, 0.0])" in done.stdout
    assert "-> optimizer.zero_grad()" in done.stdout
    assert cli_json("info", tmp_path / "trace")["steps"] == 6


def test_a_breakpoint_that_was_never_met_is_reported(tmp_path):
    script = write_script(tmp_path, "import numpy as np; np.ones(2) + 1")
    conditions = ["--break-on", "op=add", "--break-on", "op=add,step=3:5"]
    done = cli("run", "-o", tmp_path / "trace", *conditions, script, stdin=subprocess.DEVNULL)
    unmet = [line for line in done.stderr.splitlines() if "no recorded op" in line]
    assert unmet == ["eagerdbg: no recorded op met --break-on op=add,step=3:5"]
