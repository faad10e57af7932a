"""The one table of ops. Importing a family of ops adds it to the table."""

from eagerdbg.engine.ops import elementwise, layout, linear, reductions
from eagerdbg.engine.ops.table import OPS, Op, find_op, infer, infer_for_arrays, pull_back

__all__ = [
    "OPS",
    "Op",
    "elementwise",
    "find_op",
    "infer",
    "infer_for_arrays",
    "layout",
    "linear",
    "pull_back",
    "reductions",
]
