"""Chains of ops that the frameworks offer as one stable function. No rule can name them, as the engine lacks one."""

from collections.abc import Iterator
from typing import NamedTuple

from eagerdbg.analysis.lifting import Expr, Lifting
from eagerdbg.analysis.lint.matches import Match
from eagerdbg.engine.patterns import Rule


class _Chain(NamedTuple):
    rule: str
    ops: str  # From the outermost in. Each takes the next as its first operand.
    pattern: str
    torch: str  # The fix, in each framework. Where it is empty, there is no finding.
    numpy: str = ""
    tensorflow: str = ""


_SLOGDET = "torch.linalg.slogdet(x)[1]", "np.linalg.slogdet(x)[1]", "tf.linalg.slogdet(x)[1]"
CHAINS = [
    _Chain(
        "sigmoid-bce",
        "binary_cross_entropy sigmoid",
        "binary_cross_entropy(sigmoid(x), y)",
        "torch.nn.functional.binary_cross_entropy_with_logits(x, y)",
    ),
    _Chain("log-det", "log det", "log(det(x))", *_SLOGDET),
    _Chain("log-det", "log abs det", "log(abs(det(x)))", *_SLOGDET),
    _Chain(
        "log-cosh",
        "log cosh",
        "log(cosh(x))",
        "torch.logaddexp(x, -x) - math.log(2)",
        "np.logaddexp(x, -x) - math.log(2)",
        "x + tf.math.softplus(-2 * x) - math.log(2)",
    ),
    _Chain(
        "logcumsumexp",
        "log cumsum exp",
        "log(cumsum(exp(x), axis))",
        "torch.logcumsumexp(x, axis)",
        "np.logaddexp.accumulate(x, axis)",
        "tf.math.cumulative_logsumexp(x, axis)",
    ),
    _Chain(
        "log-prod",
        "log cumprod",
        "log(cumprod(x, axis))",
        "torch.cumsum(torch.log(x), axis)",
        "np.cumsum(np.log(x), axis)",
        "tf.cumsum(tf.math.log(x), axis)",
    ),
    _Chain("log-gamma", "log gamma", "log(gamma(x))", "", "scipy.special.gammaln(x)"),
    _Chain(
        "log-bessel",
        "log i0",
        "log(i0(x))",
        "torch.log(torch.special.i0e(x)) + abs(x)",
        "np.log(scipy.special.i0e(x)) + abs(x)",
    ),
    _Chain("logit-sigmoid", "logit sigmoid", "logit(sigmoid(x))", "x", "x"),
]


def find_chains(lifting: Lifting) -> Iterator[Match]:
    outermost = {chain.ops.split()[0] for chain in CHAINS}
    for at, calls in list(lifting.calls.items()):
        head = lifting.graph[at]
        for chain in CHAINS if calls and lifting.name_of(head) in outermost else ():
            fix = getattr(chain, calls[0].framework, "")
            if fix and (nodes := _follow(lifting, head, chain.ops.split())):
                rule = Rule(chain.rule, "exact", chain.pattern, fix, (), 0.0, (), __name__)
                yield Match(lifting, rule, head, {"x": nodes[-1]}, sorted(each.at for each in nodes[:-1]), None)


def _follow(lifting: Lifting, head: Expr, ops: list[str]) -> list[Expr] | None:
    """The node of each op and then the innermost's operand, looking through indexing and views."""
    nodes = [head]
    for op in ops:
        if lifting.name_of(nodes[-1]) != op or not nodes[-1].operands:
            return None
        nodes.append(lifting.graph.whole(nodes[-1].operands[0]))
    return nodes
