"""The bounds that `lint` trusts to call a formula safe, against the values that random formulas really take."""

import random

from support import record_source

from eagerdbg.analysis.lifting import lift
from eagerdbg.analysis.lint.forms import NormalGraph
from eagerdbg.analysis.lint.ranges import Ranges

STEPS = """
    {}.abs(); {}.relu(); {}.sigmoid(); {}.tanh(); {}.sin(); {}.erf(); (-{}); {}.square(); {}.softmax(1); {}.abs().sqrt()
    {}.log_softmax(1); {}.clamp(-0.5, 2); {}.clamp(min=0.25); {}.clamp(max=-1).exp(); {}.cumsum(1); (1 - {}); ({} * -2)
    {}.sum(1, keepdim=True); {}.mean(0, keepdim=True); {}.norm(dim=1, keepdim=True); ({} + {}); ({} - {}); ({} * {})
    ({} / ({}.abs() + 0.5)); torch.maximum({}, {}); torch.minimum({}, {}); torch.where(x > 0, {}, {})
    ((v := {}) - v.amax(1, keepdim=True)).exp().sum(1, keepdim=True); (torch.minimum({}, x) - {})
    {}.sigmoid().prod(1, keepdim=True)
"""
STEPS = [step.strip() for step in STEPS.strip().replace("\n", ";").split(";")]


def formula(rng, depth):
    step = rng.choice(STEPS)
    return step.format(*(formula(rng, depth - 1) for _ in range(step.count("{}")))) if depth else "x"


def test_no_value_leaves_its_bounds(tmp_path):
    rng = random.Random(0)
    lines = [
        "import torch",
        "torch.manual_seed(0)",
        "x = 3 * torch.randn(4, 4)",
        *(formula(rng, 3) for _ in range(200)),
    ]
    trace = record_source(tmp_path, "\n".join(lines), mode="full-tensor").trace
    lifting = lift(trace, trace.ops["index"].tolist(), NormalGraph())
    ranges, bounded = Ranges(lifting), 0
    for tensor, at in lifting.node_of.items():
        low, high, *_ = ranges[lifting.graph[at]]
        values, slack = trace.value(tensor).array, 1e-5
        assert low - slack * (1 + abs(low)) <= values.min() <= values.max() <= high + slack * (1 + abs(high)), (
            lifting.graph.nodes[at]
        )
        bounded += high - low < 1e30
    assert bounded > 200
