"""Walks the data flow from one tensor: to the ops that fed it, or to those that it reached."""

from typing import NamedTuple

import numpy as np

from eagerdbg.trace.columns import Column, spans, take_rows
from eagerdbg.trace.trace import Trace

_CHUNK_OPS = 1 << 14
_UNREACHED = 2**31 - 1


class _Links(NamedTuple):
    """Views, and writes through them: edges from tensor to tensor, with no op between."""

    before: Column  # The row of the next op.
    parents: Column
    children: Column


def reached_ops(trace: Trace, tensor: int, upstream: bool, depth: int | None = None) -> Column:
    """A mask over `trace.ops`: those at most `depth` ops away. Every result of an op depends on all its operands.

    The log is in the order of the flow, so one sweep finds each node's distance. Nodes are ops, then tensors.
    """
    ops, limit = len(trace), _UNREACHED - 1 if depth is None else min(depth, _UNREACHED - 1)
    distances = np.full(ops + len(trace.tensors["id"]), _UNREACHED, np.int32)
    if (row := trace.tensor_row(tensor)) is None:
        return np.zeros(ops, bool)
    distances[ops + row] = 0
    links, chunks = _links(trace), range(0, ops, _CHUNK_OPS)
    cells = distances.data  # A memoryview is quicker than an array at one element a time.
    for first in reversed(chunks) if upstream else chunks:
        sources, targets = _edges(trace, first, min(first + _CHUNK_OPS, ops), links)
        if upstream:
            sources, targets = targets[::-1], sources[::-1]
        if np.any(distances[sources] <= limit):
            for source, target in zip(sources.tolist(), targets.tolist(), strict=True):
                distance = cells[source] + (target < ops)  # Only an op counts.
                if distance < cells[target] and distance <= limit:
                    cells[target] = distance
    return distances[:ops] <= limit


def _links(trace: Trace) -> _Links:
    links, seen = trace.tables["links"], trace.tables["seen"]
    if not len(seen["id"]):
        return _Links(*np.empty((3, 0), np.int64))
    indexes = seen["index"][np.minimum(seen["id"].searchsorted(links["id"]), len(seen["id"]) - 1)]
    return _Links(np.minimum(trace.ops["index"].searchsorted(indexes), len(trace) - 1), links["parent"], links["id"])


def _edges(trace: Trace, first: int, end: int, links: _Links) -> tuple[Column, Column]:
    """The sources and targets of the edges of these rows of `ops`, in the order of the flow."""
    ops, rows = take_rows(trace.ops, slice(first, end)), np.arange(first, end)
    takers, makers = np.repeat(rows, ops["inputs"]), np.repeat(rows, ops["outputs"])
    operands, results = trace.operands_of(ops), spans(ops["first_output"], ops["outputs"])
    within = (links.before >= first) & (links.before < end)
    linked, parents, children = (column[within] for column in links)

    def nodes(ids: Column) -> Column:
        found = trace.tensor_rows(ids)
        return np.where(found < 0, -1, len(trace) + found)

    sources = np.concatenate([nodes(parents), nodes(operands), makers])
    targets = np.concatenate([nodes(children), takers, nodes(results)])
    order = np.argsort(np.concatenate([linked, takers, makers]), kind="stable")
    order = order[(sources[order] >= 0) & (targets[order] >= 0)]
    return sources[order], targets[order]
