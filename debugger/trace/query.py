"""Selects executions. Each filter is decided once for each site or spec, then applied to whole columns."""

import difflib
import fnmatch
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np

from eagerdbg.errors import EagerdbgError
from eagerdbg.log.layout import PHASES
from eagerdbg.text import parse_choice, parse_steps
from eagerdbg.trace.columns import Column
from eagerdbg.trace.flow import reached_ops
from eagerdbg.trace.model import Site
from eagerdbg.trace.trace import Trace
from eagerdbg.vocabulary import common_name, matching_op_types, spellings

_LONGEST_TABLE = 1 << 26
_PIECE_ROWS = 1 << 18


@dataclass(frozen=True)
class Filters:
    op: str | None = None
    device: str | None = None
    graph: str | None = None
    module: str | None = None
    file: str | None = None  # With or without `:LINE`.
    step: str | int | None = None
    phase: str | None = None
    nonfinite: bool = False
    where: str | None = None  # A condition on the SQL table `executions`.
    upstream: str | int | None = None  # A tensor's id: the ops that fed it.
    downstream: str | int | None = None  # The ops that it reached.
    depth: int | None = None  # How many ops away from it.


class Matches(NamedTuple):
    trace: Trace
    rows: Column  # Of `trace.ops`.


def select_in_run(traces: Sequence[Trace], filters: Filters) -> list[Matches]:
    return [Matches(trace, select(trace, filters)) for trace in traces]


def first_matches(matches: Iterable[Matches], limit: int | None) -> Iterator[Matches]:
    if limit is not None and limit < 0:
        raise EagerdbgError(f"limit takes a whole number from 0 up, not {limit}")
    for trace, rows in matches:
        yield Matches(trace, rows[:limit])
        limit = None if limit is None else max(limit - len(rows), 0)


def select(trace: Trace, filters: Filters) -> Column:
    """The rows of `trace.ops` that pass every filter."""
    keep = np.ones(len(trace), bool)
    for mask in _masks(trace, filters):
        keep &= mask
    return np.flatnonzero(keep)


def _masks(trace: Trace, filters: Filters) -> Iterator[Column]:
    if tests := list(_site_tests(trace, filters)):
        yield rows_at_sites(trace, lambda site: all(test(site) for test in tests))
    if filters.step is not None:
        first, end = parse_steps(str(filters.step))
        yield (trace.ops["step"] >= first) & (trace.ops["step"] < end)
    if filters.nonfinite:
        yield trace.ops["flags"] != 0
    if filters.device is not None:
        yield _on_device(trace, filters.device.strip().lower())
    if filters.where is not None:
        from eagerdbg.trace.sql import rows_where

        yield rows_where(trace, filters.where)
    if filters.depth is not None and filters.upstream is None and filters.downstream is None:
        raise EagerdbgError("a depth needs a tensor to start from: give --upstream or --downstream")
    for tensor, upstream in [(filters.upstream, True), (filters.downstream, False)]:
        if tensor is not None:
            yield reached_ops(trace, _tensor_id(tensor), upstream, filters.depth)


def rows_at_sites(trace: Trace, test: Callable[[Site], bool]) -> Column:
    """A mask over `trace.ops`."""
    catalog = trace.catalog
    return _among(trace.ops["site"], [number for number in catalog.site_messages if test(catalog.site(number))])


def _among(column: Column, wanted: list[int]) -> Column:
    """`np.isin` by one look-up a row, without its copies of the column."""
    highest = max(wanted, default=0)
    if highest > _LONGEST_TABLE:
        return np.isin(column, wanted)
    table = np.zeros(highest + 2, bool)  # Its last entry stands for all that are higher.
    table[wanted] = True
    pieces = np.array_split(column, len(column) // _PIECE_ROWS + 1)
    return np.concatenate([table.take(piece, mode="clip") for piece in pieces])


def _tensor_id(tensor: str | int) -> int:
    if not (match := re.fullmatch(r"[tT]?(\d{1,18})", str(tensor).strip())):
        raise EagerdbgError(f"{tensor!r} is not a tensor's id, such as 17 or t17")
    return int(match[1])


def _site_tests(trace: Trace, filters: Filters) -> Iterator[Callable[[Site], bool]]:
    if filters.op:
        op_types = matching_op_types(_op_types(trace), filters.op)
        yield lambda site: site.op_type in op_types
    if filters.graph:
        graph = filters.graph.strip()
        graph_ids = {graph, *(each.graph_id for each in trace.notes.graphs if each.name == graph)}
        yield lambda site: site.graph_id in graph_ids
    if module := filters.module:
        yield lambda site: _is_within(site.stack.module, module)
    if filters.file:
        yield _file_test(filters.file.strip())
    if filters.phase:
        phase = parse_choice("phase", filters.phase, PHASES)
        yield lambda site: site.phase == phase


def _matches(text: str, pattern: str) -> bool:
    """Only `*` and `?` are special, for brackets are common in paths. An accent may be a character of its own."""
    text, pattern = (unicodedata.normalize("NFC", each) for each in (text, pattern))
    return fnmatch.fnmatchcase(text, pattern.replace("[", "[[]"))


def _is_within(module: str, typed: str) -> bool:
    return _matches(f"{module}.", f"{typed.strip()}.*")


def _file_test(typed: str) -> Callable[[Site], bool]:
    name, _, line = typed.rpartition(":") if re.search(r":\d{1,9}$", typed) else (typed, "", "")
    pattern = str(PurePosixPath(os.path.expanduser(name.replace("\\", "/"))))

    def test(site: Site) -> bool:
        frames = filter(None, (site.stack.user_frame, site.stack.model_frame))
        paths = [frame.file.replace("\\", "/") for frame in frames if not line or frame.line == int(line)]
        return any(_matches(path, form) for path in paths for form in (pattern, f"*/{pattern}"))

    return test


def _op_types(trace: Trace) -> set[str]:
    return {site.op_type for site in trace.notes.sites}


def suggestion(traces: Sequence[Trace], filters: Filters) -> str | None:
    """For a query that found nothing: a line that names what was probably meant."""
    if filters.op and not any(matching_op_types(_op_types(trace), filters.op) for trace in traces):
        op_types = set().union(*map(_op_types, traces))
        names = {common_name(each) for each in op_types}.union(*map(spellings, op_types))
        return _did_you_mean("op", filters.op, names)
    if filters.module:
        modules = {stack.module for trace in traces for stack in trace.notes.stacks}
        if not any(_is_within(each, filters.module) for each in modules):
            return _did_you_mean("module", filters.module, modules)
    for tensor in (filters.upstream, filters.downstream):
        if tensor is not None and all(trace.tensor_row(_tensor_id(tensor)) is None for trace in traces):
            return f"the trace has no tensor {tensor}"
    return None


def _did_you_mean(kind: str, typed: str, names: set[str]) -> str:
    wanted = typed.strip().lower()
    swapped = sorted(name for name in names if sorted(name.lower()) == sorted(wanted))  # The likeliest slip.
    close = swapped or difflib.get_close_matches(wanted, names, n=3)
    return f"the trace has no {kind} {typed!r}" + (f": did you mean {' or '.join(close)}?" if close else "")


def _on_device(trace: Trace, device: str) -> Column:
    specs = []
    for number, spec in trace.catalog.specs.items():
        short = spec.device.lower().rpartition("device:")[2]  # TensorFlow's are /job:localhost/.../device:CPU:0.
        if device in (spec.device.lower(), short, f"/{short}", short.partition(":")[0], str(spec.device_id)):
            specs.append(number)
    keep = np.zeros(len(trace), bool)
    producers = trace.tensors["producer"][_among(trace.tensors["spec"], specs) & (trace.tensors["producer"] >= 0)]
    keep[trace.rows_of(producers)] = True
    return keep
