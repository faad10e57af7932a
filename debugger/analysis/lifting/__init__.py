"""Turns recorded ops, of any framework, into a graph of engine ops. `lint` matches that graph and `replay` runs it."""

from eagerdbg.analysis.lifting.graph import Expr, Graph
from eagerdbg.analysis.lifting.lifter import Lifting, ancestry, lift

__all__ = ["Expr", "Graph", "Lifting", "ancestry", "lift"]
