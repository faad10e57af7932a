"""Recordings on a device that is not the CPU. It changes its process for good, so they are made in another."""

from pathlib import Path

import pytest
from support import line_marked, python

import eagerdbg

PROGRAMS = Path(__file__).parent / "programs" / "on_a_device.py"


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    folder = tmp_path_factory.mktemp("device")
    done = python(PROGRAMS, folder)
    assert done.returncode == 0 and "eagerdbg:" not in done.stderr, done.stderr
    return {trace.name: eagerdbg.open(trace) for trace in folder.iterdir()}


def test_a_healthy_run_is_healthy_and_its_memory_is_the_devices(traces):
    assert traces["healthy"].explain().verdict == "healthy"
    assert traces["healthy"].memory().device == "sim:0"


@pytest.mark.parametrize(
    ("name", "marker", "phase", "kind"),
    [
        ("distance_from_itself", "# root", "backward", "infinite-gradient"),
        ("saved_on_the_way", "# saved", "forward", "log-of-zero"),
        ("complex_pole", "# complex", "forward", "division-by-zero"),
        ("watched", "# default", "forward", "division-by-zero"),
        ("partly_filled", "# allocated", "forward", "uninitialised"),
        ("partly_filled_exactly", "# allocated", "forward", "uninitialised"),
    ],
)
def test_the_line_of_a_fault_is_named(traces, name, marker, phase, kind):
    cause = traces[name].explain().cause
    assert (cause.line, cause.phase, cause.kind) == (line_marked(PROGRAMS, marker), phase, kind)


def test_ops_on_autograds_thread_belong_to_the_call_of_backward(traces):
    found = traces["exact"].diff(traces["stale"])
    assert (found.kind, found.b.line) == ("stale-gradient", line_marked(PROGRAMS, "# backward"))


def test_an_optimizer_is_known_on_autograds_thread(traces):
    assert [op.op_type for op in traces["update_in_backward"].query(phase="optimizer")] == ["aten._foreach_add_.List"]


def test_a_layer_that_is_left_out_of_an_update_of_all_at_once(traces):
    found = traces["exact"].diff(traces["untrained"])
    assert found.kind == "update" and "A changes 0.weight, 0.bias" in found.reason
