import json
import runpy
import shutil

import numpy as np
import pytest
import torch
from support import ROOT, cli, cli_json, line_marked, record_source, write_script

import eagerdbg
from eagerdbg import engine
from eagerdbg.analysis import bulk
from eagerdbg.analysis.memory import lifetimes, memory, report
from eagerdbg.log.framing import varint
from eagerdbg.protos.debug_event_pb2 import Execution
from eagerdbg.protos.tensor_pb2 import TensorProto, TensorShapeProto
from eagerdbg.render.console import make_console
from eagerdbg.render.memory import render_memory, size

KIB = 1024

TRAINING = """
import collections
import torch
from torch import nn
from torch.nn.functional import cross_entropy
model = nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Dropout(), nn.LayerNorm(128), nn.Linear(128, 128), nn.GELU())
optimizer = torch.optim.AdamW(model.parameters())
data, y = torch.randn(4096, 32), torch.randint(10, (64,))
kept, recent, total, previous = [], collections.deque(maxlen=4), 0, None
for step in range(12):
    x = data[step * 64 : step * 64 + 64]
    optimizer.zero_grad()
    out = model(x)  # model
    loss = cross_entropy(out, y)  # loss
    loss.backward()
    optimizer.step()
    {each_step}
model.eval()
for batch in range(8):
    {each_batch}
"""


@pytest.fixture(autouse=True)
def one_thread():
    """On tensors this small, PyTorch's threads only wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def trained(folder, each_step="pass", each_batch="pass", **options):
    return record_source(folder, TRAINING.format(each_step=each_step, each_batch=each_batch), **options).trace


def line(buffer):
    return buffer.place.site.stack.user_frame.line


def shown(found):
    console = make_console()
    with console.capture() as output:
        console.print(render_memory(found))
    return output.get()


def test_the_peak_and_what_is_alive_at_it(tmp_path):
    trace = record_source(tmp_path, """
        import torch
        unread = torch.zeros(1024)  # unread
        a = torch.ones(256)
        view = a[:128]
        del a
        b = torch.ones(512) + 1  # peak
        del unread, view
        b.add_(1)
        c = b * 2
    """).trace  # fmt: skip
    found = memory(trace).main
    script = tmp_path / "train.py"
    assert (found.peak_bytes, found.alive, found.peak.site.name) == (9 * KIB, 4, "add")
    assert found.peak.site.stack.user_frame.line == line_marked(script, "# peak")
    assert [(each.nbytes, each.buffers) for each in found.by_line] == [(4 * KIB, 1), (4 * KIB, 2), (KIB, 1)]
    assert line(found.largest[0]) == line_marked(script, "# unread")
    assert (found.needed_bytes, found.plan.nbytes) == (4 * KIB, 9 * KIB)
    assert [moment.nbytes // KIB for moment in found.timeline] == [4, 5, 5, 7, 9, 2, 4]


@pytest.mark.parametrize("seed", range(5))
def test_it_agrees_with_a_count_of_the_storages_that_a_random_program_holds(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(bulk, "BLOCK_ROWS", 3**seed)
    rng, held, counted = np.random.default_rng(seed), [], []
    with eagerdbg.record(tmp_path / "trace"):
        for _ in range(100):
            if not held or rng.random() < 0.3:
                held.append(torch.ones(int(rng.integers(1, 500))))
            else:
                source = held[rng.integers(len(held))]
                held.append([torch.exp, torch.flipud, lambda x: x[::2], lambda x: x.mul_(0)][rng.integers(4)](source))
                del source
            counted.append(sum({x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in held}.values()))
            while held and rng.random() < 0.45:
                held.pop(rng.integers(len(held)))
    found = memory(eagerdbg.open(tmp_path / "trace").trace).main
    assert [moment.nbytes for moment in found.timeline] == counted
    assert found.needed_bytes <= found.peak_bytes == max(counted) <= found.plan.nbytes
    for shares in (found.by_kind, found.by_line, found.by_module):
        assert sum(each.nbytes for each in shares) == found.peak_bytes


@pytest.mark.parametrize("block", [1, 2, 100])
def test_a_resized_storage_counts_at_each_size(tmp_path, monkeypatch, block):
    monkeypatch.setattr(bulk, "BLOCK_ROWS", block)
    trace = record_source(tmp_path, "import torch\nx = torch.ones(256)\nx.resize_(1024)\nx.sum()").trace
    assert [moment.nbytes for moment in memory(trace).main.timeline] == [KIB, 4 * KIB, 4 * KIB + 4]


def test_it_agrees_with_the_profiler_on_a_transformer(tmp_path):
    def train():
        model = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(64, 4, 256, batch_first=True), 3)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(8, 32, 64)).square().mean().backward()
            optimizer.step()

    theirs = runpy.run_path(str(ROOT / "benchmarks" / "memory.py"))["profiler_peak"](train)
    with eagerdbg.record(tmp_path / "trace"):
        train()
    found = memory(eagerdbg.open(tmp_path / "trace").trace).main
    assert found.peak_bytes == pytest.approx(theirs, rel=0.05)
    kinds = {each.label: each.nbytes for each in found.by_kind}
    assert kinds["optimizer"] == pytest.approx(2 * kinds["parameters"], rel=0.01)
    assert not found.piles and not found.pinned


def test_a_list_of_attached_losses(tmp_path):
    found = memory(trained(tmp_path, "kept.append(loss)"))
    (pile,) = found.main.piles
    assert (line(pile.oldest), pile.rounds, pile.unit) == (line_marked(tmp_path / "train.py", "# loss"), 12, "step")
    assert pile.attached and "`.item()`" in shown(found)


@pytest.mark.parametrize("keep", ["kept.append({})", "total = total + {}", "total += {}"])
@pytest.mark.parametrize(("where", "unit", "rounds"), [("each_step", "step", 12), ("each_batch", "call", 8)])
def test_losses_that_hold_their_activations(tmp_path, keep, where, unit, rounds):
    trace = trained(tmp_path, **{where: keep.format("cross_entropy(model(x), y)") + "  # cause"})
    (pile,) = memory(trace).main.piles
    assert (line(pile.oldest), pile.unit, pile.rounds) == (line_marked(tmp_path / "train.py"), unit, rounds)
    assert pile.attached and pile.nbytes > rounds * 4 * 32 * KIB


@pytest.mark.parametrize("keep", ["total += {}", "total = total + {}", "total = 0.9 * total + 0.1 * {}"])
@pytest.mark.parametrize("metric", ["(out - 1).pow(2).mean()", "(out - 1).pow(2).mean().log10()"])
def test_a_running_total_of_a_metric_holds_what_its_graph_saved(tmp_path, keep, metric):
    found = memory(trained(tmp_path, f"metric = {metric}\n    {keep.format('metric')}  # cause"))
    (pile,) = found.main.piles
    assert pile.attached and pile.nbytes >= 12 * 32 * KIB
    assert pile.running_total.site.stack.user_frame.line == line_marked(tmp_path / "train.py")
    assert found.growing_graphs == [] and "# cause" in shown(found) and "`.item()`" in shown(found)


def test_a_list_of_attached_metrics_is_shown_with_the_call_that_keeps_them(tmp_path):
    found = memory(trained(tmp_path, "error = lambda: (out - 1).pow(2).mean()\n    kept.append(error())"))
    (pile,) = found.main.piles
    assert (pile.attached, pile.running_total, pile.upstream) == (True, None, 1)
    assert "kept.append(error())" in shown(found)


def test_a_total_beside_a_list_of_detached_errors_holds_no_graph(tmp_path):
    (pile,) = memory(trained(tmp_path, "kept.append(out.detach() - 1); total += kept[-1].sum()")).main.piles
    assert not pile.attached


def test_the_statistics_of_a_batch_norm_are_no_running_total(tmp_path):
    each_step = "kept.append(out); norm = norm if step else nn.BatchNorm1d(128); norm(out)"
    (pile,) = memory(trained(tmp_path, each_step)).main.piles
    assert pile.running_total is None


def test_detached_outputs_pile_up_without_a_graph(tmp_path):
    (pile,) = memory(trained(tmp_path, "kept.append(out.detach())")).main.piles
    assert (line(pile.oldest), pile.nbytes) == (line_marked(tmp_path / "train.py", "# model"), 12 * 32 * KIB)
    assert not pile.attached


@pytest.mark.parametrize(
    "each_step",
    [
        "kept.append(loss.item())",
        "kept.append(loss.detach())",
        "recent.append(loss)",
        "recent.append(cross_entropy(model(x), y))",
        "previous = out",
        "kept.append(out.detach()[0, :4].clone())",
    ],
)
def test_what_is_bounded_or_small_is_no_finding(tmp_path, each_step):
    found = memory(trained(tmp_path, each_step, "total += cross_entropy(model(x), y).item()"))
    assert (found.main.piles, found.main.pinned) == ([], []) and "no tensor" in shown(found)


@pytest.mark.parametrize(
    "each_step",
    [
        "total += loss",
        "total = 0.9 * total + 0.1 * loss",
        "total = (total if step % 5 else 0) + loss",
        "previous = previous if step else torch.zeros(128); previous[:] = 0.9 * previous + 0.1 * out.mean(0)",
        "previous = previous if step else torch.zeros(12); previous[step] = loss",
    ],
)
def test_a_graph_that_grows_without_holding_a_tensor(tmp_path, each_step):
    found = memory(trained(tmp_path, each_step + "  # cause"))
    (graph,) = found.as_json()["growing_graphs"]
    assert graph["line"] == line_marked(tmp_path / "train.py") and 9 <= graph["steps"] <= 12
    assert found.main.piles == [] and "the autograd graph grows" in shown(found)


@pytest.mark.parametrize(
    "each_step",
    [
        "total += loss.detach()",
        "total += loss.data",
        "total = (total.detach() if step else 0) + loss",
        "with torch.no_grad(): total += loss",
        "previous = previous if step else torch.zeros(12); previous.data[step] = loss",
        "total = loss * 2 - (previous if step else 0); previous = loss * 1",
        "norm = norm if step else nn.BatchNorm1d(128); norm(out)",
    ],
)
def test_what_is_carried_without_its_graph_is_no_finding(tmp_path, each_step):
    assert memory(trained(tmp_path, each_step)).growing_graphs == []


@pytest.mark.parametrize("cut", ["state = state.detach()", "state = state.data", "state.detach_()"])
def test_truncated_backpropagation_is_no_growing_graph(tmp_path, cut):
    trace = record_source(tmp_path, f"""
        import torch
        cell, state = torch.nn.GRUCell(4, 8), torch.zeros(2, 8)
        optimizer = torch.optim.SGD(cell.parameters())
        for step in range(8):
            for time in range(3):
                state = cell(torch.randn(2, 4), state)
            state.sum().backward()
            optimizer.step()
            {cut}
    """).trace  # fmt: skip
    assert memory(trace).growing_graphs == []


def test_a_recurrent_loop_is_no_pile(tmp_path):
    trace = record_source(tmp_path, """
        import torch
        cell = torch.nn.LSTMCell(16, 64)
        optimizer = torch.optim.SGD(cell.parameters())
        for step in range(4):
            state = None
            for time in range(12):
                state = cell(torch.randn(32, 16), state)
            state[0].sum().backward()
            optimizer.step()
    """).trace  # fmt: skip
    assert memory(trace).main.piles == []


def test_an_engine_loss_holds_its_tape(tmp_path):
    with eagerdbg.record(tmp_path / "trace"):
        w, kept = engine.parameter(np.ones((32, 32)), "w"), []
        optimizer = engine.SGD([w])
        for _ in range(6):
            kept.append(engine.tanh(engine.tensor(np.ones((8, 32))) @ w).mean())
            kept[-1].backward()
            optimizer.step()
    (pile,) = memory(eagerdbg.open(tmp_path / "trace").trace).main.piles
    assert (pile.oldest.place.site.name, pile.attached, pile.upstream, pile.rounds) == ("mean", True, 4, 6)


def test_a_numpy_array_holds_no_graph(tmp_path):
    script = write_script(tmp_path, """
        import eagerdbg
        import numpy as np
        kept = []
        for step in range(6):
            eagerdbg.step(step)
            a = np.ones(1024)
            b = a + 1
            c = b + 1
            kept.append((a, b, c, c + 1))
    """)  # fmt: skip
    cli("run", "--framework", "numpy", "-o", tmp_path / "trace", script, check=True)
    piles = cli_json("memory", tmp_path / "trace")["piles"]
    assert [(pile["bytes_per_round"], pile["attached"]) for pile in piles] == [(8 * KIB, False)] * 4


def test_a_list_of_numbers_is_no_pile_in_the_smallest_program(tmp_path):
    source = "import eagerdbg, torch\nkept = [eagerdbg.step(step) or torch.ones(2).sum() for step in range(50)]"
    assert memory(record_source(tmp_path, source).trace).main.piles == []


def test_small_views_that_pin_their_buffers(tmp_path):
    found = memory(trained(tmp_path, "kept.append(out.detach()[:, 0])  # cause"))
    (pinned,) = found.main.pinned
    assert (line(pinned.base), line(pinned.view)) == tuple(
        line_marked(tmp_path / "train.py", marker) for marker in ("# model", "# cause")
    )
    assert pinned.buffers >= 11 and pinned.nbytes == pinned.buffers * 32 * KIB == pinned.view_bytes * 128
    assert "`.clone()`" in shown(found) and "piles up" not in shown(found)


def test_one_buffer_that_a_view_holds(tmp_path):
    trace = record_source(tmp_path, """
        import torch
        head = torch.ones(4096)[:8]
        torch.ones(1024).sum() * head
    """).trace  # fmt: skip
    (pinned,) = memory(trace).main.pinned
    assert (pinned.nbytes, pinned.view_bytes) == (16 * KIB, 32)


@pytest.mark.parametrize("options", [{"steps": "5:6"}, {"every": 4}, {"keep_steps": 2}])
def test_a_trace_with_steps_left_out_has_the_same_peak(tmp_path, options):
    whole = memory(trained(tmp_path, name="whole"))
    part = memory(trained(tmp_path, name="part", **options))
    assert part.main.peak_bytes == pytest.approx(whole.main.peak_bytes, rel=0.01)
    assert (whole.caveats, part.main.piles) == ([], []) and "not in the trace" in part.caveats[0]


def test_a_buffer_whose_free_was_dropped_does_not_live_on(tmp_path):
    with eagerdbg.record(tmp_path / "trace", keep_steps=1):
        early = torch.ones(4096)
        torch.tensor(-1.0).log().item()  # A fault pins this segment.
        for step in range(1, 10):
            eagerdbg.step(step)
            early = None if step == 5 else early
            torch.ones(256)
            eagerdbg.recorder.recording.Recording.current.recorder.drain()
    trace = eagerdbg.open(tmp_path / "trace").trace
    assert 0 in trace.ops["step"] and 5 not in trace.ops["step"]
    assert (memory(trace).main.peak.step, memory(trace, step=9).main.peak_bytes) == (0, KIB)


def test_the_findings_do_not_depend_on_the_blocks_of_rows_or_on_how_ids_are_looked_up(tmp_path, monkeypatch):
    trace = trained(tmp_path, "kept.append((loss, out.detach()[:, 0]))", "total += cross_entropy(model(x), y)")
    whole = memory(trace).as_json()
    assert whole["piles"] and whole["pinned"]
    monkeypatch.setattr(bulk, "BLOCK_ROWS", 13)
    monkeypatch.setattr(bulk, "_MAX_TABLE", 0)
    monkeypatch.setattr(lifetimes, "_SPARSE", 0)
    assert memory(trace).as_json() == whole


def test_a_long_step_is_planned_around_its_peak(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "MAX_PLANNED", 10)
    found = memory(trained(tmp_path)).main
    assert found.plan.first <= found.peak.index <= found.plan.last < found.plan.first + 40
    assert found.peak_bytes <= found.plan.nbytes < 1.2 * found.peak_bytes


def test_each_device_has_its_own_peak(tmp_path):
    tracker = engine.Tracker()
    b = engine.Builder(tracker, "main")
    total = b.parameter(0, engine.shape(1024, "float32"), "x").sum()
    with b.sharding(engine.Sharding(("gpu:0",))):
        b.exp(total)
    with eagerdbg.record(tmp_path / "trace"):
        engine.run(tracker, b.build(), np.ones(1024, "float32"))
        torch.ones(1 << 20, device="meta")
    trace = eagerdbg.open(tmp_path / "trace").trace
    assert [(each.device, each.peak_bytes) for each in memory(trace).devices] == [("gpu:0", 4), ("cpu", 4 * KIB + 4)]
    assert memory(trace, device="CPU").as_json()["peak_bytes"] == 4 * KIB + 4


@pytest.fixture
def sample(tmp_path):
    return shutil.copytree(ROOT / "sample_traces" / "healthy", tmp_path / "a trace")


def test_the_command(sample):
    result = cli_json("memory", sample, "--step", "2")
    assert {"index", "op_type", "file", "line", "step", "phase", "module"} <= result["peak"].keys()
    assert 0 < result["peak_bytes"] <= result["planned_bytes"]
    assert (result["peak"]["step"], result["lifetimes"]) == (2, "recorded")
    done = cli("memory", sample, "--step", "2", "--top", "2")
    assert done.returncode == 0 and done.stdout.startswith(f"peak {size(result['peak_bytes'])} on cpu in step 2")
    assert f"2 of {result['alive']} buffers" in done.stdout


@pytest.mark.parametrize("words", [("--step", "99"), ("--step", "x"), ("--device", "cuda"), ("--top", "0")])
def test_bad_options_get_one_line(sample, words):
    done = cli("memory", sample, *words)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)


@pytest.mark.parametrize("stream", ["notes", "execution", "stack_frames"])
def test_a_trace_that_was_cut_short_says_so(tmp_path, stream):
    trace = trained(tmp_path, "kept.append((loss, out.detach()[:, 0]))")
    for eighths in range(8):
        copy = shutil.copytree(trace.folder, tmp_path / str(eighths), ignore=shutil.ignore_patterns("index"))
        (file,) = copy.glob(f"*.{stream}")
        file.write_bytes(file.read_bytes()[: file.stat().st_size * eighths // 8])
        try:
            found = memory(eagerdbg.open(copy).trace)
        except eagerdbg.EagerdbgError as error:
            assert "has no tensor" in str(error)
        else:
            assert found.caveats and found.caveats[-1] in shown(found)


def test_a_trace_without_tensors(tmp_path):
    with pytest.raises(eagerdbg.EagerdbgError, match="no tensors"):
        memory(record_source(tmp_path, "pass").trace)


def test_lifetimes_are_inferred_where_no_frees_were_recorded(tmp_path):
    """As in TensorFlow's dumps: a stream of the standard fields alone."""

    def op(name, inputs, output, length):
        slots = np.array([-1, 1, 1, length, length, 0, 0, 0, 0, 0], "<f4")
        shape = TensorShapeProto(dim=[TensorShapeProto.Dim(size=len(slots))])
        summary = TensorProto(dtype=1, tensor_shape=shape, tensor_content=slots.tobytes())
        ids = {"input_tensor_ids": inputs, "output_tensor_ids": [output], "num_outputs": 1}
        execution = Execution(op_type=name, tensor_debug_mode="SHAPE", tensor_protos=[summary], **ids)
        return varint(execution.ByteSize()) + execution.SerializeToString()

    ops = [op("Fill", [], 1, 256), op("Tile", [1], 2, 1024), op("Exp", [2], 3, 1024), op("Sum", [3], 4, 1)]
    (tmp_path / "executions.pb").write_bytes(b"".join(ops))
    found = memory(eagerdbg.open(tmp_path / "executions.pb").trace)
    assert (found.main.peak_bytes, found.main.peak.site.op_type) == (8 * KIB, "Exp")
    assert json.loads(json.dumps(found.as_json()))["lifetimes"] == "inferred"
    assert shown(found).startswith("inferred peak") and "may have held tensors for longer" in shown(found)
