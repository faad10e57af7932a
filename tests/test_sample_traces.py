"""The committed traces were written by an earlier version, so opening them guards the format."""

import re
import shutil

import pytest
from support import ROOT, cli_json, python

import eagerdbg
from eagerdbg.analysis.computations import computation_names, read_computation

SAMPLES = ROOT / "sample_traces"
STEPS = {"healthy": 5, "forward-fault": 5, "backward-fault": 4, "computation": 3, "diverging-a": 5, "diverging-b": 5}


@pytest.fixture(scope="module", params=["committed", "regenerated"])
def samples(request, tmp_path_factory):
    home = tmp_path_factory.mktemp(request.param)
    if request.param == "committed":
        shutil.copytree(SAMPLES, home, dirs_exist_ok=True, ignore=shutil.ignore_patterns("index"))
    else:
        python(SAMPLES / "regenerate.py", home, check=True)
    return home


@pytest.mark.parametrize("name", STEPS)
def test_each_is_whole_small_and_free_of_paths(samples, name):
    run = eagerdbg.open(samples / name)
    assert (run.info().complete, run.info().steps) == (True, STEPS[name])
    files = {frame.file for site in run.trace.notes.sites for frame in run.trace.catalog.site(site.id).own_stack.frames}
    assert files == {run.trace.header.program} and run.trace.catalog.source(*files)
    content = b"".join(file.read_bytes() for file in (samples / name).glob("tfdbg_events.0.eagerdbg.*"))
    assert 0 < len(content) < 100_000
    assert not re.search(rb"[/\\]\w{3,}\.py|/\w{3,}/\w{3,}", content)


@pytest.mark.parametrize("name", ["healthy", "computation", "diverging-a", "diverging-b"])
def test_the_healthy_ones(samples, name):
    assert eagerdbg.open(samples / name).explain().verdict == "healthy"


@pytest.mark.parametrize(
    ("name", "phase", "step", "code"),
    [("forward-fault", "forward", 3, "log(1 - p)"), ("backward-fault", "backward", 2, ".sqrt()")],
)
def test_the_faults(samples, name, phase, step, code):
    run = eagerdbg.open(samples / name)
    cause = run.explain().cause
    assert (cause.phase, cause.step) == (phase, step) and code in cause.code
    assert 0 in run.value(run.trace.execution(cause.index).inputs[-1])


def test_the_computation_has_embedded_calls(samples):
    trace = eagerdbg.open(samples / "computation").trace
    graph_id = {name: graph_id for graph_id, name in computation_names(trace).items()}["model_loss"]
    found = read_computation(trace, graph_id)
    assert [found.embedded[each.callees[0].handle].name for each in found.entry.instructions if each.callees] == [
        "block",
        "block",
    ]
    assert found.lifetimes


def test_the_pair_parts_at_the_update_with_the_other_learning_rate(samples):
    result = cli_json("diff", samples / "diverging-a", samples / "diverging-b")
    assert (result["verdict"], result["a"]["step"], result["a"]["phase"]) == ("different", 2, "optimizer")
