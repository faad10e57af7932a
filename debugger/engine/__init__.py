"""An instrumented eager executor on NumPy, with a builder, a tracker, a lifetime planner and a pattern matcher."""

from eagerdbg.engine.arena import max_live, plan_arena
from eagerdbg.engine.binding import Candidate
from eagerdbg.engine.builder import Builder
from eagerdbg.engine.context import no_grad, scope
from eagerdbg.engine.eager import Tensor, apply, parameter, tensor
from eagerdbg.engine.errors import (
    BuildError,
    ComputationNotFound,
    EngineError,
    GradientError,
    PlanError,
    RuleError,
    SnapshotError,
)
from eagerdbg.engine.executor import Executable, run
from eagerdbg.engine.gradients import differentiate
from eagerdbg.engine.graph import Metadata, Sharding, VersionedHandle
from eagerdbg.engine.matcher import Matcher, make_voters
from eagerdbg.engine.nodes import Node, nodes_of
from eagerdbg.engine.ops import OPS
from eagerdbg.engine.optim import SGD, Adam
from eagerdbg.engine.patterns import Rule, builtin_rules, load_rules, parse_rules
from eagerdbg.engine.planner import Planner, TensorInfo
from eagerdbg.engine.shapes import Shape, shape
from eagerdbg.engine.simplifier import simplify
from eagerdbg.engine.snapshot import Snapshot
from eagerdbg.engine.tracing import computation
from eagerdbg.engine.tracker import Config, Module, Tracker
from eagerdbg.engine.transforms import grad, value_and_grad
from eagerdbg.engine.value import Value

from eagerdbg.engine.functions import (  # isort: skip
    abs, acos, add, argmax, asin, atanh, avg_pool2d, broadcast, cast, clip, concat, conv2d, cos, cross_entropy, detach,
    div, eq, erf, exp, expm1, floor, gather, ge, gelu, gt, hypot, identity, isfinite, layer_norm, le, log, log1p,
    log_softmax, logaddexp, logical_and, logical_not, logical_or, logsumexp, lt, matmul, max, max_pool2d, maximum, mean,
    min, minimum, mul, ne, neg, norm, pow, prod, relu, reshape, rsqrt, sigmoid, sign, silu, sin, slice, softmax,
    softplus, sqrt, stack, sub, sum, take, tanh, transpose, var, where,
)  # fmt: skip

__all__ = [  # noqa: RUF022 (the ops come last)
    "OPS", "SGD", "Adam", "BuildError", "Builder", "Candidate", "ComputationNotFound", "Config", "EngineError",
    "Executable", "GradientError", "Matcher", "Metadata", "Module", "Node", "PlanError", "Planner", "Rule", "RuleError",
    "Shape", "Sharding", "Snapshot", "SnapshotError", "Tensor", "TensorInfo", "Tracker", "Value", "VersionedHandle",
    "apply", "builtin_rules", "computation", "differentiate", "grad", "load_rules", "make_voters", "max_live",
    "no_grad", "nodes_of", "parameter", "parse_rules", "plan_arena", "run", "scope", "shape", "simplify", "tensor",
    "value_and_grad",
    "abs", "acos", "add", "argmax", "asin", "atanh", "avg_pool2d", "broadcast", "cast", "clip", "concat", "conv2d",
    "cos", "cross_entropy", "detach", "div", "eq", "erf", "exp", "expm1", "floor", "gather", "ge", "gelu", "gt",
    "hypot", "identity", "isfinite", "layer_norm", "le", "log", "log1p", "log_softmax", "logaddexp", "logical_and",
    "logical_not", "logical_or", "logsumexp", "lt", "matmul", "max", "max_pool2d", "maximum", "mean", "min", "minimum",
    "mul", "ne", "neg", "norm", "pow", "prod", "relu", "reshape", "rsqrt", "sigmoid", "sign", "silu", "sin", "slice",
    "softmax", "softplus", "sqrt", "stack", "sub", "sum", "take", "tanh", "transpose", "var", "where",
]  # fmt: skip
