"""The path that an accelerator takes, with the CPU standing in for it."""

import _thread
import runpy
import threading

import numpy as np
import pytest
import torch
from support import ROOT

import eagerdbg
from eagerdbg.log.layout import NONFINITE
from eagerdbg.recorder.adapters.pytorch import presence
from eagerdbg.recorder.options import Options
from eagerdbg.recorder.recording import Recording

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]


def deferred(path, **options):
    return Recording(path, Options(defer_on_cpu=True, **options))


@pytest.mark.parametrize("device", DEVICES)
def test_an_op_is_committed_in_order_once_its_summary_has_arrived(tmp_path, device):
    with deferred(tmp_path / "trace") as recording, recording.recorder.lock:
        x = torch.tensor([0.0, 3.0, 4.0], device=device)
        x.half().log().view(3, 1)[1:]
        torch.ones(2, dtype=torch.int32)
        assert len(eagerdbg.open(tmp_path / "trace")) == 0
        x.fill_(np.nan)
    run = eagerdbg.open(tmp_path / "trace")
    results = [run.show(row.index).results[0] for row in run.query()][-6:]
    assert [result["health"] for result in results] == ["finite", "1 -inf", "-inf", "finite", None, "NaN"]
    assert results[0]["norm"] == 5


def test_it_finds_what_the_direct_path_finds(tmp_path):
    for recording in (deferred(tmp_path / "late"), eagerdbg.record(tmp_path / "direct")):
        with recording:
            runpy.run_path(str(ROOT / "examples" / "siamese.py"), run_name="__main__")
    late, direct = eagerdbg.open(tmp_path / "late"), eagerdbg.open(tmp_path / "direct")
    assert np.array_equal(late.trace.ops["flags"] & NONFINITE != 0, direct.trace.ops["flags"] & NONFINITE != 0)
    causes = [{key: run.explain().cause[key] for key in ("index", "kind", "line")} for run in (late, direct)]
    assert causes[0] == causes[1]


@pytest.mark.parametrize("device", DEVICES)
def test_capsules_come_from_risky_ops_and_from_sites_that_have_faulted(tmp_path, device):
    with deferred(tmp_path / "trace") as recording:
        torch.tensor([2.0, -1.0], device=device).sqrt_()
        for _ in range(2):
            torch.full((2,), 1e30, device=device).mul(1e30).sum().item()
            recording.recorder.drain(wait=True)
    run = eagerdbg.open(tmp_path / "trace")
    root, first, second = run.query(op="sqrt")[0], *run.query(op="mul")
    assert run.value(root.input_tensor_ids[0]).tolist() == [2, -1]
    assert [run.trace.capsule(row.index) is not None for row in (first, second)] == [False, True]


@pytest.mark.parametrize("device", DEVICES)
def test_stopping_waits_for_the_summaries_before_an_update(tmp_path, device):
    weight = torch.zeros(2, requires_grad=True, device=device)
    optimizer = torch.optim.SGD([weight])
    with pytest.raises(eagerdbg.StoppedAtFault), deferred(tmp_path / "trace", stop_on_fault=True):
        weight.sqrt().sum().backward()
        optimizer.step()
    assert weight.tolist() == [0, 0]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("mode", ["concise-health", "full-health"])
def test_a_cuda_graph_can_be_captured(tmp_path, mode):
    x, graph = torch.ones(2, device="cuda"), torch.cuda.CUDAGraph()
    with eagerdbg.record(tmp_path / "trace", mode=mode), torch.cuda.graph(graph):
        doubled = x * 2
    graph.replay()
    assert doubled.tolist() == [2, 2]


def test_an_op_on_a_devices_own_thread_does_not_upset_the_count_of_nodes(tmp_path):
    def on_device_thread(mode):
        presence.install(mode)  # As autograd hands it to the thread of an accelerator.
        total.neg()
        presence.remove(mode)
        done.release()

    weight, total, done = torch.ones(2, requires_grad=True), torch.zeros(2), threading.Semaphore(0)
    with eagerdbg.record(tmp_path / "trace"):
        weight.exp()
        _thread.start_new_thread(on_device_thread, (presence.active_mode(),))
        done.acquire()
        total += 1
    trace = eagerdbg.open(tmp_path / "trace").trace
    assert [trace.execution(index).site.differentiable for index in range(3)] == [True, False, False]
