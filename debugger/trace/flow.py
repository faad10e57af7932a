"""Walks the data flow from one tensor: to the ops that fed it, or to those that it reached."""

import numpy as np

from eagerdbg.trace.columns import Column, spans
from eagerdbg.trace.trace import Trace

_CHUNK_OPS = 1 << 14
_UNREACHED = 2**31 - 1


def reached_ops(trace: Trace, tensor: int, upstream: bool, depth: int | None = None) -> Column:
    """A mask over `trace.ops`: those at most `depth` ops away. Every result of an op depends on all its operands.

    The log is in the order of the flow, so one sweep finds each node's distance. Nodes are ops, then tensors.
    """
    ops, limit = len(trace), min(_UNREACHED - 1, _UNREACHED if depth is None else depth)
    distances = np.full(ops + len(trace.tensors["id"]), _UNREACHED, np.int32)
    if (row := trace.tensor_row(tensor)) is not None:
        distances[ops + row] = 0
        links, cells = _links(trace), distances.data
        for first in range(0, ops, _CHUNK_OPS)[:: -1 if upstream else 1]:
            sources, targets = _edges(trace, first, min(first + _CHUNK_OPS, ops), links)
            if upstream:
                sources, targets = targets[::-1], sources[::-1]
            if np.any(distances[sources] <= limit):
                for source, target in zip(sources.tolist(), targets.tolist(), strict=True):
                    if (distance := cells[source] + (target < ops)) < cells[target] and distance <= limit:
                        cells[target] = distance
    return distances[:ops] <= limit


def _links(trace: Trace) -> tuple[Column, Column, Column]:
    """Views and writes through them: the row of the op that each came before, its parent's id and its own."""
    links, seen = trace.tables["links"], trace.tables["seen"]
    if not len(seen["id"]):
        return (np.empty(0, np.int64),) * 3
    before = seen["index"][np.minimum(seen["id"].searchsorted(links["id"]), len(seen["id"]) - 1)]
    return np.minimum(trace.ops["index"].searchsorted(before), len(trace) - 1), links["parent"], links["id"]


def _edges(trace: Trace, first: int, end: int, links: tuple[Column, Column, Column]) -> tuple[Column, Column]:
    """The sources and targets of the edges of these rows of `ops`, in the order of the flow."""
    ops, rows = {name: column[first:end] for name, column in trace.ops.items()}, np.arange(first, end)
    takers, makers = np.repeat(rows, ops["inputs"]), np.repeat(rows, ops["outputs"])
    operands = trace.tables["inputs"]["id"][spans(ops["first_input"], ops["inputs"])]
    results = spans(ops["first_output"], ops["outputs"])
    linked, parents, children = (column[(links[0] >= first) & (links[0] < end)] for column in links)

    def nodes(ids: Column) -> Column:
        found = trace.tensor_rows(ids)
        return np.where(found < 0, -1, len(trace) + found)

    sources = np.concatenate([nodes(parents), nodes(operands), makers])
    targets = np.concatenate([nodes(children), takers, nodes(results)])
    order = np.argsort(np.concatenate([linked, takers, makers]), kind="stable")
    order = order[(sources[order] >= 0) & (targets[order] >= 0)]
    return sources[order], targets[order]
