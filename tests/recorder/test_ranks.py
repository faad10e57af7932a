"""Several processes in one trace, on gloo over loopback."""

import os
import socket
from pathlib import Path

import pytest
from support import cli, cli_json, line_marked, python, write_script

import eagerdbg

PROGRAMS = Path(__file__).with_name("programs")
SCRIPT = PROGRAMS / "distributed.py"
LOOPBACK = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}


def torchrun():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]


def assert_rank_1_is_named(trace):
    cause = cli_json("explain", trace)["cause"]
    assert (cause["rank"], cause["step"], cause["phase"], cause["line"]) == (1, 3, "backward", line_marked(SCRIPT))
    alone = cli_json("explain", trace, "--rank", 0)
    assert (alone["verdict"], alone["damage"]["step"]) == ("unknown", 3)
    assert "another rank" in alone["summary"]


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_torchrun(tmp_path, wrapper):
    plain = python(SCRIPT, wrapper, "fork", cwd=tmp_path, env=LOOPBACK)
    done = python(
        *torchrun(), "-m", "eagerdbg", "run", "-o", "trace", SCRIPT, wrapper, "torchrun", cwd=tmp_path, env=LOOPBACK
    )
    assert (done.returncode, done.stdout) == (0, plain.stdout), done.stderr
    assert sorted(path.name for path in (tmp_path / "trace").iterdir()) == ["rank-0", "rank-1"]
    assert cli_json("info", tmp_path / "trace")["complete"]
    assert_rank_1_is_named(tmp_path / "trace")


@pytest.mark.parametrize("launcher", ["spawn", "fork"])
def test_ranks_started_inside_the_script(tmp_path, launcher):
    done = cli("run", "-o", "trace", SCRIPT, "ddp", launcher, cwd=tmp_path, env=LOOPBACK)
    assert done.returncode == 0, done.stderr
    assert "rank 1" in done.stderr
    assert cli_json("info", tmp_path / "trace")["complete"]
    assert_rank_1_is_named(tmp_path / "trace")


def test_a_nan_that_harms_only_its_receiver_is_followed_to_its_sender(tmp_path):
    source = """
        import torch, torch.distributed as dist
        def work(rank):
            dist.init_process_group("gloo", init_method=f"file://{__file__}.rendezvous", rank=rank, world_size=2)
            value = torch.full((2,), 1.0 - 2 * rank).sqrt()  # cause
            dist.reduce(value, 0)
            if rank == 0:
                print(value.sum().item())
        torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
    """
    script = write_script(tmp_path, source)
    cli("run", "-o", tmp_path / "trace", script, env=LOOPBACK)
    cause = eagerdbg.open(tmp_path / "trace").explain().cause
    assert (cause.rank, cause.line) == (1, line_marked(script))


def test_each_restart_gets_a_folder_and_a_foreign_folder_is_refused(tmp_path):
    script, rank = write_script(tmp_path, ""), {**os.environ, "RANK": "3", "WORLD_SIZE": "4"}
    for _ in range(2):
        assert cli("run", "-o", tmp_path / "trace", script, env=rank).returncode == 0
    assert sorted(path.name for path in (tmp_path / "trace").iterdir()) == ["rank-3", "rank-3-2"]
    assert cli("run", "-o", tmp_path, script, env=rank).returncode == 2


def test_lightning_with_its_own_launcher(tmp_path):
    plain = python(PROGRAMS / "lightning_fit.py", cwd=tmp_path, env=LOOPBACK)
    done = cli("run", "-o", "trace", PROGRAMS / "lightning_fit.py", cwd=tmp_path, env=LOOPBACK)
    assert (done.returncode, done.stdout) == (0, plain.stdout), done.stderr
    assert len(plain.stdout.splitlines()) == 6
    for rank in (0, 1):
        run = eagerdbg.open(tmp_path / "trace", rank=rank)
        marks = [run.show(row.index) for row in run.query(op="full") if row.function == "training_step"]
        assert [mark.step for mark in marks] == [mark.arguments["fill_value"] for mark in marks] == [0, 0, 1, 1, 2, 2]


def test_two_wrapped_models_are_told_apart_and_memory_finds_the_rank_that_leaks(tmp_path):
    source = """
        import torch, torch.distributed as dist
        class Critic(torch.nn.Sequential): pass
        def work(rank):
            dist.init_process_group("gloo", init_method=f"file://{__file__}.rendezvous", rank=rank, world_size=2)
            models = [kind(torch.nn.Linear(2, 2)) for kind in (torch.nn.Sequential, Critic, Critic)]
            actor, critic, twin = map(torch.nn.parallel.DistributedDataParallel, models)
            kept = []
            for step in range(4):
                twin(critic(actor(torch.ones(1, 2)))).sum().backward()
                kept.append(torch.zeros(1000 * rank))  # cause
        torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
    """
    script = write_script(tmp_path, source)
    cli("run", "-o", tmp_path / "trace", script, env=LOOPBACK)
    run = eagerdbg.open(tmp_path / "trace", rank=0)
    layers = [(op.module, run.show(op.index).operands[0]["name"]) for op in run.query(op="addmm")][:3]
    assert layers == [(path, f"{path}.bias") for path in ("module.0", "Critic#1.module.0", "Critic#2.module.0")]
    memory = cli_json("memory", tmp_path / "trace")
    assert (memory["rank"], memory["piles"][0]["line"]) == (1, line_marked(script))
    assert eagerdbg.open(tmp_path / "trace").memory().rank == 1
