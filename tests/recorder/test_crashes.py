"""The process really dies, or the recorder really fails."""

import shutil
import signal
import subprocess
import sys

import pytest
import torch
from support import cli, write_script

import eagerdbg
from eagerdbg.recorder.adapters.pytorch.arguments import Arguments
from eagerdbg.recorder.tensors import Tensors

PRELUDE = """
import ctypes, os, signal, sys, time
import torch
def ops(count):
    for _ in range(count):
        torch.ones(2)
"""


def start(tmp_path, body):
    command = [
        sys.executable,
        "-m",
        "eagerdbg",
        "run",
        "-o",
        tmp_path / "trace",
        write_script(tmp_path, PRELUDE + body),
    ]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def killed_when_ready(tmp_path, body, number):
    process = start(tmp_path, body)
    assert process.stdout.readline() == "ready\n"
    process.send_signal(number)
    output, _ = process.communicate(timeout=120)
    return process.returncode, output, eagerdbg.open(tmp_path / "trace")


def test_sigkill_after_a_hang_loses_nothing(tmp_path):
    """The out-of-memory killer sends the same signal."""
    body = "ops(50); time.sleep(1); print('ready', flush=True); time.sleep(100)"
    status, _, run = killed_when_ready(tmp_path, body, signal.SIGKILL)
    assert (status, len(run), run.info().complete, run.explain().verdict) == (-signal.SIGKILL, 50, False, "unknown")


def test_a_segfault_leaves_the_fault_before_it_readable(tmp_path):
    process = start(tmp_path, "torch.zeros(1).log().item(); time.sleep(1); ops(3); ctypes.string_at(0)")
    process.communicate(timeout=120)
    assert process.returncode == -signal.SIGSEGV
    assert eagerdbg.open(tmp_path / "trace").explain().cause.op_type == "aten.log.default"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_sigterm_and_ctrl_c_lose_nothing(tmp_path, number):
    body = "signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # A background job inherits it ignored.
    body += f"ops(50); os.kill(os.getpid(), {int(number)}); time.sleep(100)"
    process = start(tmp_path, body)
    process.communicate(timeout=120)
    run = eagerdbg.open(tmp_path / "trace")
    assert (process.returncode, len(run), run.trace.notes.end.executions) == (-number, 50, 50)


def test_sigterm_ends_a_program_that_hangs_outside_python(tmp_path):
    body = "ops(50); print('ready', flush=True); torch.futures.Future().wait()"
    status, _, run = killed_when_ready(tmp_path, body, signal.SIGTERM)
    assert (status, len(run)) == (-signal.SIGTERM, 50)


def test_the_programs_own_sigterm_handler_wins(tmp_path):
    body = (
        "signal.signal(signal.SIGTERM, lambda *_: (ops(2), sys.exit(0))); print('ready', flush=True); time.sleep(100)"
    )
    status, _, run = killed_when_ready(tmp_path, body, signal.SIGTERM)
    assert (status, len(run), run.info().complete) == (0, 2, True)


def test_a_full_disk_warns_once_and_training_goes_on(tmp_path):
    body = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2**21, 2**21)); ops(40_000); print('done')"
    done = cli("run", "-o", tmp_path / "trace", write_script(tmp_path, PRELUDE + body))
    assert (done.returncode, done.stdout, done.stderr.count("recording stopped")) == (0, "done\n", 1)
    run = eagerdbg.open(tmp_path / "trace")
    assert len(run) > 100
    assert not run.info().complete


def test_a_vanished_folder_warns_once_and_training_goes_on(tmp_path, capsys):
    with eagerdbg.record(tmp_path / "trace"):
        shutil.rmtree(tmp_path / "trace")
        total = sum(torch.ones(1) for _ in range(8000))
    assert total == 8000
    assert [line.startswith("eagerdbg: recording stopped") for line in capsys.readouterr().err.splitlines()] == [True]


@pytest.mark.parametrize(("owner", "method"), [(Arguments, "split"), (Tensors, "written")])
def test_a_bug_of_ours_warns_once_and_training_goes_on(tmp_path, capsys, monkeypatch, owner, method):
    with eagerdbg.record(tmp_path / "trace"):
        x = torch.ones(1)
        monkeypatch.setattr(owner, method, lambda *args: 1 / 0)
        x.add_(1).add_(1)
    assert x == 3
    assert capsys.readouterr().err.count("ZeroDivisionError") == 1
    run = eagerdbg.open(tmp_path / "trace")
    assert (len(run), run.info().complete, run.explain().verdict) == (1, False, "unknown")


def test_a_pytorch_that_is_too_old_is_named_and_left_alone(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.4.1"))
    with eagerdbg.record(tmp_path / "trace"):
        assert torch._C._len_torch_dispatch_stack() == 0
    assert "PyTorch 2.4.1 is too old" in capsys.readouterr().err
