"""The translations agree with PyTorch: each op is run again from a full-tensor trace, without the framework."""

import math
import random

import numpy as np
import pytest
from support import record_source

from eagerdbg import engine
from eagerdbg.analysis.lifting import lift
from eagerdbg.analysis.lifting.graph import Unsupported
from eagerdbg.analysis.lint import lint
from eagerdbg.analysis.replay import replay
from eagerdbg.analysis.replay.running import Runner

PROGRAM = """
    import torch, torch.nn.functional as F
    torch.manual_seed(0)
    x, y = (torch.rand(3, 4).add(0.1).requires_grad_() for _ in "xy")
    index, image, kernel = torch.tensor([2, 0]), torch.rand(1, 2, 5, 5), torch.rand(3, 2, 3, 3)
    torch.ones(())
    torch.add(x, y, alpha=2), torch.sub(x, y, alpha=3), 2 - x, 2 / x, x**3, 2**x, x.exp2(), x.log2(), x.log10()
    x.clamp(0.3, 0.6), x.clamp(min=0.3), x.clamp_max(0.6), torch.max(x, y), torch.where(x > y, x, 1.0)
    x.masked_fill((x > 0.5) & ~(y > 0.5), -1.0), torch.addcmul(x, x, y, value=2), torch.addcdiv(x, x, y), x.lerp(y, 0.3)
    x.sum(), x.sum(0), x.mean((0, 1), keepdim=True), x.prod(1), x.amax(0), x.min(), x.logsumexp(-1)
    x.var(0), x.var(1, unbiased=False), x.std(), x.norm(), x.norm(1, dim=0), x.norm(float("inf"), dim=1)
    F.softplus(x, beta=2), F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.mse_loss(x, y), x.erf()
    x @ y.T, F.linear(x, y, x[:, 0]), torch.baddbmm(x[None, :, :3], x[None], y.T[None], beta=2, alpha=3), x @ y[0]
    F.conv2d(image, kernel, y[:, 0], stride=2, padding=1), image.permute(0, 2, 3, 1).transpose(1, -1).reshape(5, -1)
    x[1:, ::2], x.split([1, 3], 1), x.chunk(2, -1), x.unbind(0), x[index], x[:, index], x.index_select(1, index)
    x.gather(1, index[:, None]), F.embedding(index, x), torch.cat([x, y], 1), torch.stack([x, y], -1), x.expand(2, 3, 4)
    x.half() * y, x.bfloat16() * 3.3 + y.bfloat16(), index / 3, index * x[0, 0], x.double(), torch.full_like(x, 2)
    torch._foreach_div([x, y], [2.0, 3.0]), torch._foreach_sqrt([x, y])
    (x.sigmoid() + x.tanh() + (x - 0.5).relu() + x.softmax(0) * y + x.log_softmax(1) * y).sum().backward()
"""


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    return record_source(tmp_path_factory.mktemp("ops"), PROGRAM, mode="full-tensor").trace


def test_each_translation_gives_the_recorded_result(trace):
    names = set()
    for execution in map(trace.execution_at, range(len(trace))):
        if execution.site.name in ("rand", "enter"):
            continue
        lifting = lift(trace, [execution.index])
        assert not lifting.refusals, execution.site.op_type
        nodes = lifting.graph.nodes
        given = {lifting.node_of[each]: trace.value(each).array for each in execution.inputs}
        given = {at: array for at, array in given.items() if nodes[at].scalar is None}
        for number in execution.outputs:
            at, recorded = lifting.node_of[number], trace.value(number).array
            result = Runner(lifting).run([at], given)[at]
            np.testing.assert_allclose(result, recorded, rtol=2e-5, atol=1e-6, err_msg=execution.site.op_type)
            assert result.dtype == recorded.dtype or nodes[at].scalar is not None
        names.add(execution.site.name)
    assert len(names) > 50


def test_a_slice_becomes_an_engine_computation_whose_outside_tensors_are_parameters(tmp_path):
    source = "import torch\nx, n = torch.rand(3), torch.arange(3)\n(x.exp() * n + 1).sum().lgamma()"
    trace = record_source(tmp_path, source, mode="full-tensor").trace
    lifting, tracker = lift(trace, range(2, len(trace))), engine.Tracker()
    total = trace.execution_at(len(trace) - 2).outputs[0]
    handle, parameters = lifting.computation(tracker, total)
    result = engine.run(tracker, handle, *(trace.value(each).array for each in parameters))
    assert (len(parameters), result.dtype) == (2, np.float32)
    np.testing.assert_allclose(result, trace.value(total).array, rtol=1e-6)
    with pytest.raises(Unsupported, match="lgamma"):
        lifting.computation(tracker, trace.execution_at(len(trace) - 1).outputs[0])


def test_a_finite_slice_reports_the_first_op_beyond_tolerance(tmp_path):
    source = "import torch\nx = torch.tensor([10000.0, 10001.0])\n((x * x).mean() - x.mean() ** 2) + 1"
    trace = record_source(tmp_path, source, mode="full-tensor").trace
    last = len(trace) - 1
    result = replay(trace, last)
    first = result.first_beyond_tolerance
    assert (result.verdict, result.reproduced) == ("finite", True)
    assert (first.execution.site.name, first.in_float64) == ("sub", 0.25)
    assert [op.execution.index for op in replay(trace, last, since=last).ops] == [last]


def test_arguments_of_any_type_are_refused_without_an_exception(trace, monkeypatch):
    rng, recorded = random.Random(0), trace.arguments
    odd = [None, "text", -1, 10**30, 1e308, math.nan, [], [[], 7], {"operand": 99}, {"operand": 0}, {"slice": 1}, True]

    def spoiled(execution):
        return {name: rng.choice(odd) if rng.random() < 0.3 else each for name, each in recorded(execution).items()}

    monkeypatch.setattr(trace, "arguments", spoiled)
    verdicts = {replay(trace, index).verdict for index in list(range(len(trace))) * 3}
    assert verdicts == {"finite", "unknown"}
    assert {lint(trace).verdict for _ in range(10)} <= {"stable", "unstable"}
