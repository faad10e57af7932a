"""Each program gives the same bits, errors and side effects with and without the recorder."""

import copy
import gc
import io
import os
import pickle
import shutil
import threading
import time
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import cli, write_script
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import eagerdbg
from eagerdbg.recorder.options import Options
from eagerdbg.recorder.recording import Recording

pytestmark = pytest.mark.filterwarnings("ignore")
PROGRAMS = []
program = PROGRAMS.append


def outcome(action):
    try:
        return action()
    except (RuntimeError, TypeError) as error:
        return str(error)[:60]


@program
def lazy_conjugation():
    z = torch.fft.fft(torch.randn(4, 4))
    return torch.linalg.pinv(z), z.conj() * z, z.mH @ z, z.conj().imag + 1, torch.fft.ifft(z.conj())


@program
def version_counters():
    writers = [
        lambda x: x[1:].zero_(),
        lambda x: torch.add(x, 1, out=x),
        lambda x: torch._foreach_mul_([x], 2),
        lambda x: torch.optim.SGD([x], lr=0.5, foreach=True).step(),
        lambda x: torch.optim.Adam([x], lr=0.5, fused=True).step(),
    ]
    for write in writers:
        weight = torch.arange(1.0, 5.0, requires_grad=True)
        weight.grad = torch.ones(4)
        loss = (weight * weight).sum()
        with torch.no_grad():
            write(weight)
        yield outcome(loss.backward), weight._version, weight.grad


@program
def attention_fast_paths():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 4, 32, batch_first=True), 2).eval()
    x, padding = torch.randn(3, 6, 16), torch.arange(6) >= torch.tensor([[6], [4], [2]])
    for context in (torch.no_grad, torch.inference_mode):
        with context():
            yield encoder(x), encoder(x, src_key_padding_mask=padding), x.reshape(18, 16)._is_view()


@program
def autocast_under_inference_mode():
    x = torch.randn(4, 4)
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        return torch.einsum("ij,jk->ik", x, x), torch.tensordot(x, x, 1), x @ x, torch.linalg.inv(x), torch.inner(x, x)


@program
def composite_ops():
    a = torch.randn(48, 48)
    left = torch.randn(4, 1, 64, requires_grad=True)
    product = left @ torch.randn(1, 64, 32)
    spectra = torch.linalg.svdvals(a), torch.linalg.eigvalsh(a + a.T), torch.linalg.cond(a), torch.linalg.eigvals(a)
    return spectra, product, torch.autograd.grad(product.square().sum(), left)


@program
def backward_formulas():
    x, fill = (torch.rand(16, 16) + 0.5).requires_grad_(), torch.tensor(0.5, requires_grad=True)
    z, weights = torch.randn(6, 6, dtype=torch.complex64, requires_grad=True), torch.randn(16, 16)
    yield torch.autograd.grad(x.prod(), x), torch.autograd.grad(x.prod(1).sum(), x)
    yield torch.autograd.grad(x.masked_fill(x > 1, fill), fill, weights)
    yield torch.autograd.grad(z.cumprod(1).abs().sum(), z)
    yield outcome(lambda: torch.autograd.grad(torch.linalg.eig(z)[1].sum().real, z))
    yield outcome(lambda: torch.autograd.grad(torch.linalg.eigh(z + z.mH)[1].sum().real, z))


@program
def compilation():
    def with_a_break(x):
        y = x.sin()
        return y.cos() + y.nonzero().sum() + torch.tensor(y.tolist())

    torch.compiler.reset()
    graphs, model, x = [], nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), torch.randn(8, 4)
    counted = torch.compile(with_a_break, backend=lambda graph, _: graphs.append(graph) or graph)
    compiled, optimizer = (
        torch.compile(model, backend="aot_eager", fullgraph=True),
        torch.optim.Adam(model.parameters()),
    )
    for _ in range(2):
        compiled(x).square().mean().backward()
        optimizer.step()
    return counted(x[0]), counted(x[1]), len(graphs), dict(model.state_dict())


@program
def higher_order_ops():
    x = torch.randn(5, requires_grad=True)
    y = torch.cond(x.sum() > 0, lambda t: t.sin(), lambda t: t.cos(), (x,))
    return y, torch.autograd.grad(y.sum(), x), flex_attention(*torch.randn(3, 1, 2, 8, 16))


@program
def function_transforms():
    model, x = nn.Linear(3, 2), torch.randn(4, 3)

    def loss(parameters, row):
        return torch.func.functional_call(model, parameters, row).prod()

    per_sample = torch.func.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), x)
    yield torch.autograd.functional.jacobian(lambda v: v.prod(0), x, vectorize=True)
    yield per_sample, torch.func.jvp(torch.sin, (x,), (x,)), torch.func.hessian(lambda v: v.exp().sum())(x[0])


@program
def subclasses():
    calls = []

    class Plain(torch.Tensor):
        pass

    class Own(torch.Tensor):
        def __new__(cls, values):
            return super().__new__(cls, values)

    class Logging(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            calls.append(func.__name__)
            return super().__torch_function__(func, types, args, kwargs)

    logged = torch.ones(2).as_subclass(Logging)
    made = [Plain([1.0]), Plain(3).zero_(), Plain(torch.ones(2)), Own([2.0]), torch.cat([logged.exp(), logged])]
    seen = list(calls)
    return seen, [(type(each).__name__, each.tolist()) for each in made], nn.LazyLinear(2)(torch.ones(1, 3))


@program
def the_programs_own_modes():
    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            ops.append(str(func))
            return func(*args, **kwargs or {})

    ops, model = [], nn.Linear(2, 2).bfloat16()
    with Counting(), torch.device("cpu"):
        model(torch.zeros(1, 2, dtype=torch.bfloat16).log()).sum().backward()
    with torch._subclasses.FakeTensorMode():
        shape = (torch.ones(2, 3) @ torch.ones(3, 4)).shape
    return ops, tuple(shape)


@program
def lifetimes():
    weight, addresses = torch.randn(64, requires_grad=True), []
    weight.register_hook(lambda grad: addresses.append(grad.data_ptr()))
    gc.disable()
    hidden = weight.exp()
    watcher = weakref.ref(hidden)
    hidden.square().sum().backward()
    del hidden
    freed = watcher() is None
    gc.enable()
    first, second = torch.zeros(3) + 1, torch.zeros(2) + 2
    torch.utils.swap_tensors(first, second)
    return freed, weight.grad.data_ptr() == addresses[0], sorted(vars(first)), first, second.resize_(100).shape


@program
def a_storage_that_is_freed_under_its_tensor():
    x = torch.zeros(1000, 4).log()
    row = x[500]
    x.untyped_storage().resize_(0)
    shapes = outcome(lambda: row.detach().shape), torch.empty_like(row).shape
    x.untyped_storage().resize_(16000)
    return shapes, x.fill_(1).sum()


@program
def unusual_tensors():
    x, table = torch.randn(4, 4), nn.Embedding(6, 3, sparse=True)
    table(torch.tensor([1, 4, 1])).square().sum().backward()
    torch.optim.SparseAdam(table.parameters()).step()
    yield table.weight, torch.sparse.mm(x.relu().to_sparse(), x), x.relu().to_sparse_csr() @ x
    for layout in (torch.strided, torch.jagged):
        yield (torch.nested.nested_tensor([x[:1], x[1:]], layout=layout) * 2).unbind()
    yield (x.to("meta") @ x.to("meta")).shape, x.to_mkldnn().relu().to_dense(), x[:0].exp().sum()
    yield torch.quantize_per_tensor(x, 0.1, 0, torch.qint8).relu().dequantize()
    yield x.to(torch.float8_e4m3fn), x.abs().to(torch.uint16), x.to(torch.complex32).real


@program
def checkpointing():
    block, x = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5), nn.Tanh()), torch.randn(3, 4, requires_grad=True)
    for reentrant in (False, True):
        checkpoint(block, x, use_reentrant=reentrant).sum().backward()
    return x.grad, block[0].weight.grad


@program
def training_on_a_nested_tensor():
    x = torch.nested.nested_tensor([torch.randn(2, 4), torch.randn(3, 4)], requires_grad=True)
    (x @ x.transpose(1, 2)).to_padded_tensor(0.0).sum().backward()
    return x.grad.unbind()


@program
def threads_and_workers():
    with ThreadPoolExecutor(2) as pool:
        squares = list(pool.map(lambda n: torch.full((2,), n).square(), range(4)))
    return squares, list(DataLoader(TensorDataset(torch.randn(8, 2)), batch_size=4, shuffle=True, num_workers=1))


@program
def copies_and_scripts():
    model, saved = nn.Sequential(nn.Linear(2, 2), nn.ReLU()), io.BytesIO()
    x = model(torch.ones(1, 2)).detach()
    torch.save(model, saved)
    clones = copy.deepcopy(model), torch.jit.script(model), torch.jit.trace(model, x), torch.fx.symbolic_trace(model)
    clones += (torch.jit.freeze(clones[1].eval()),)
    return len(saved.getvalue()), pickle.loads(pickle.dumps(x)), repr(x), [clone(x) for clone in clones]


@program
def traced_by_torchscript():
    def shifted(x):
        return nn.functional.interpolate(x * 2 + 0.5, scale_factor=2).view(x.size(0), -1)

    x, saved = torch.randn(1, 1, 4, 4), io.BytesIO()
    traced = [torch.jit.trace(each, x) for each in (shifted, nn.Sequential(nn.Conv2d(1, 2, 3), nn.MaxPool2d(2)))]
    torch.jit.save(traced[0], saved)
    nodes = [[node.kind() for node in each.inlined_graph.nodes()] for each in traced]
    return nodes, traced[0].code, [each(torch.ones(3, 1, 4, 4)) for each in traced]


@program
def warnings_and_errors():
    with warnings.catch_warnings(record=True) as caught, np.errstate(all="raise"):
        warnings.simplefilter("always")
        torch.ones(1).std()
        torch.full((9,), 1e30).square()
    return [(each.filename, each.lineno) for each in caught], outcome(lambda: torch.ones(2) @ torch.ones(3))


def bits(program):
    def as_bytes(tensor):
        raw = tensor.detach().resolve_conj().resolve_neg().flatten().clone(memory_format=torch.contiguous_format)
        return str(tensor.dtype), tuple(tensor.shape), raw.view(torch.uint8).numpy().tobytes()

    torch.manual_seed(0)
    return [tree_map_only(torch.Tensor, as_bytes, each) for each in program()]


@pytest.mark.parametrize("options", [Options(), Options(defer_on_cpu=True)], ids=["default", "deferred"])
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_the_program_is_unchanged(tmp_path, program, options):
    plain = bits(program)
    with Recording(tmp_path / "trace", options):
        recorded = bits(program)
    assert recorded == plain
    assert eagerdbg.open(tmp_path / "trace").info().losses == []


@pytest.mark.parametrize("reduce", [torch.max, torch.min, torch.median, torch.nanmedian])
def test_the_elements_that_a_reduction_passes_over_get_no_gradient(tmp_path, reduce):
    x = torch.tensor([1.0, 2.0, 3.0], requires_grad=True)
    (plain,) = torch.autograd.grad(reduce(x), x, torch.tensor(-torch.inf))
    with eagerdbg.record(tmp_path / "trace"):
        (recorded,) = torch.autograd.grad(reduce(x), x, torch.tensor(-torch.inf))
    assert repr(recorded) == repr(plain)


def test_everything_is_undone(tmp_path):
    def state():
        owners = [torch.Tensor, nn.Module, threading.Thread, torch.autograd, torch.amp.GradScaler, torch._tensor_str]
        owners += [torch._C, torch._C.ScriptModule]
        kernels = torch._C._dispatch_dump("aten::matmul")
        return [dict(vars(owner)) for owner in owners], kernels, torch._C._len_torch_dispatch_stack()

    before = state()
    for number, options in enumerate([{}, {"watch": True}, {"steps": "1:2"}]):
        with eagerdbg.record(tmp_path / str(number), **options):
            torch.ones(1)
        assert state() == before


def test_threads_are_recorded(tmp_path):
    def work():
        for _ in range(300):
            torch.ones(2).exp()

    with eagerdbg.record(tmp_path / "trace"):
        threads = [threading.Thread(target=work, name=f"worker {number}") for number in range(3)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    run = eagerdbg.open(tmp_path / "trace")
    assert (run.info().op_types["aten.exp.default"], run.info().complete) == (900, True)
    assert {site.thread for site in run.trace.notes.sites} == {"worker 0", "worker 1", "worker 2"}


def test_a_bad_batch_from_a_worker_is_put_down_to_the_loop_that_fetched_it(tmp_path):
    loader = DataLoader(range(2), num_workers=1, collate_fn=lambda _: {"x": torch.tensor([1.0, np.nan])})
    with eagerdbg.record(tmp_path / "trace"):
        for batch in loader:
            batch["x"].sum().item()
    cause = eagerdbg.open(tmp_path / "trace").explain().cause
    assert (cause.code, cause.phase) == ("for batch in loader:", "data")


@pytest.mark.parametrize("eager", [False, True])
def test_compiled_code_is_a_region_unless_run_eagerly(tmp_path, eager):
    torch.compiler.reset()
    weight = torch.zeros(3, requires_grad=True)
    optimizer = torch.optim.SGD([weight])
    with eagerdbg.record(tmp_path / "trace", eager=eager):
        torch.compile(lambda x: x.sqrt().sum(), backend="aot_eager")(weight).backward()
        optimizer.step()
    run = eagerdbg.open(tmp_path / "trace")
    cause = run.show(run.explain().cause.index)
    assert cause.phase == "backward"
    assert (bool(cause.graph_id), cause.forward["op_type"]) == (
        not eager,
        "aten.sqrt.default" if eager else "torch.compile",
    )


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
def test_inductor_compiles_its_backward_pass_inside_a_recorded_one(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    source = """
        import torch
        x = torch.ones(3, requires_grad=True)
        torch.compile(lambda x: x.square())(x).sum().backward()
        print(x.grad.tolist())
    """
    done = cli("run", "-o", tmp_path / "trace", write_script(tmp_path, source))
    assert (done.returncode, done.stdout) == (0, "[2.0, 2.0, 2.0]\n")
    assert eagerdbg.open(tmp_path / "trace").info().op_types["torch.compile_backward"] == 1


def test_no_open_file_outlives_a_recording(tmp_path):
    def open_files():
        time.sleep(0.3)
        return len(os.listdir("/dev/fd"))

    before = open_files()
    for number in range(5):
        with eagerdbg.record(tmp_path / str(number)):
            torch.ones(1)
    assert open_files() <= before
