"""One trace as a data-flow graph in columns.

A *node* is an execution, or the first sight of a tensor that no recorded op made; nodes are in program order.
A *tensor* is a row of `trace.tensors`. One more row, the last, stands for every tensor that the trace lacks.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from functools import cached_property

import numpy as np
from numpy.typing import DTypeLike

from eagerdbg.analysis.bulk import blocks
from eagerdbg.analysis.diff.keys import (
    Coded,
    Computed,
    encode,
    in_blocks,
    index_type,
    key_of,
    look_up,
    mix,
    sum_by_group,
    take_or,
)
from eagerdbg.analysis.places import Place
from eagerdbg.families import ENTRIES
from eagerdbg.log.dtypes import is_inexact
from eagerdbg.log.layout import BLANK, Arrival, Owner, Role
from eagerdbg.trace.columns import Column, Table, find_rows, spans
from eagerdbg.trace.model import Json, Site, Spec, Stack
from eagerdbg.trace.trace import Trace

KEEPS_VALUES = {"cast", "copy", "identity", "reshape", "window", "empty", "set"}
_ARRIVAL_OPS = {Arrival.DERIVED: "window", Arrival.UNWRITTEN: "unwritten", Arrival.RECEIVED: "received"}
_SECOND_MODEL = re.compile(r"^\w+#\d+\.")


class Flow:
    def __init__(self, trace: Trace, label: str) -> None:
        self.trace = trace
        self.label = label
        ops, seen, links, inputs = (trace.tables[name] for name in ("ops", "seen", "links", "inputs"))
        count = len(trace) + len(seen["id"])
        self.position_type = index_type(max(count, self.missing, len(links["id"]) + len(inputs["id"])))

        # A sighting comes just before the op whose index it has.
        order = np.argsort(seen["index"], kind="stable")
        sightings = ops["index"].searchsorted(seen["index"][order]) + np.arange(len(order))
        is_op = np.ones(count, bool)
        is_op[sightings] = False

        def merged(of_sightings: Column, of_ops: Column, dtype: DTypeLike = self.position_type) -> Column:
            column = np.empty(count, dtype)
            column[sightings], column[is_op] = of_sightings[order], of_ops
            return column

        ones = np.ones(len(order), np.int64)
        self.row = merged(-ones, np.arange(len(trace), dtype=self.position_type))  # In `trace.ops`, or -1.
        self._sightings, self._sighted_at = sightings, seen["index"][order]
        self.index = Computed(count, np.int64, self._indexes)
        last_step = max(seen["step"].max(initial=0), ops["step"].max(initial=0))
        self.step = merged(seen["step"], ops["step"], index_type(last_step))
        self.first_result = merged(self.tensors_of(seen["id"]), self.tensors_of(ops["first_output"]))
        counts = merged(ones, ops["outputs"])
        self.result_count = np.minimum(counts, self.missing - self.first_result).astype(ops["outputs"].dtype)

        first_link = links["id"].searchsorted(seen["id"])
        self.operand_list = np.concatenate([self.tensors_of(inputs["id"]), self.tensors_of(links["parent"])])
        self.first_operand = merged(first_link + len(inputs["id"]), ops["first_input"])
        self.operand_count = merged(links["id"].searchsorted(seen["id"], side="right") - first_link, ops["inputs"])

        # The site of a sighting is made of its stack and its kind of arrival.
        arrivals, calls = encode(seen["stack"].astype(np.int64) << 8 | seen["arrival"]), encode(ops["site"])
        self.sites = [self._arrival_site(*divmod(number, 1 << 8)) for number in arrivals.values[::-1].tolist()]
        self.sites += [trace.catalog.site(number) for number in calls.values.tolist()]
        first_call, site_type = len(arrivals.values), np.min_scalar_type(len(self.sites))
        of_calls = calls.codes.astype(site_type) + first_call
        self.site_number = merged(first_call - 1 - arrivals.codes.astype(np.int64), of_calls, site_type)

        self.producer = np.full(self.missing + 1, -1, self.position_type)
        for block in blocks(count):
            nodes = np.arange(block.start, block.stop)
            self.producer[self.all_results(nodes)] = np.repeat(nodes, self.result_count[block])
        self.flags = np.append(trace.tensors["flags"], np.uint8(0))
        self.norm = Computed(self.missing + 1, np.float64, self._norms)
        storage = trace.tensors["storage"]
        self.storage = np.concatenate([storage, [-1]], dtype=index_type(storage.max(initial=0)), casting="unsafe")
        self._spec = encode(np.append(trace.tensors["spec"], np.uint32(0)))

    def __len__(self) -> int:
        return len(self.row)

    def _indexes(self, nodes: Column) -> Column:
        rows = self.row[nodes]
        indexes = take_or(self.trace.ops["index"], rows, -1)
        indexes[rows < 0] = self._sighted_at[self._sightings.searchsorted(nodes[rows < 0])]
        return indexes

    def nodes_at(self, indexes: Column) -> Column:
        """The last node up to each of these executions, or -1."""
        ops, sightings = (each.searchsorted(indexes, "right") for each in (self.trace.ops["index"], self._sighted_at))
        return ops + sightings - 1

    def _norms(self, tensors: Column) -> Column:
        return take_or(self.trace.tensors["norm"], np.where(tensors < self.missing, tensors, -1), math.nan)

    def _arrival_site(self, stack: int, arrival: int) -> Site:
        frames = self.trace.catalog.stack(stack)
        return Site(_ARRIVAL_OPS.get(arrival, "enter"), "data", frames, frames)  # type: ignore[call-overload]

    @property
    def missing(self) -> int:
        """The tensor that stands for those that the trace lacks."""
        return len(self.trace.tensors["id"])

    def tensors_of(self, ids: Column) -> Column:
        tensors = in_blocks(len(ids), self.position_type, lambda block: self.trace.tensor_rows(ids[block]))
        tensors[tensors < 0] = self.missing
        return tensors

    # Columns by node.

    def by_site(self, test: Callable[[Site], bool]) -> Column:
        passes = Coded(np.array([test(site) for site in self.sites], bool), self.site_number)
        return in_blocks(len(self), bool, lambda block: passes[block])

    def site_keys(self, describe: Callable[[Site], Hashable]) -> Coded:
        return Coded(np.array([key_of(describe(site)) for site in self.sites], np.uint64), self.site_number)

    def any_result(self, mask: Column) -> Column:
        found: Column = mask[self.first_result]
        others = np.flatnonzero(self.result_count != 1)
        found[others] = sum_by_group(mask[self.all_results(others)], self.result_count[others]) > 0
        return found

    def in_phase(self, *phases: str) -> Column:
        return self.by_site(lambda site: site.phase in phases)

    def named(self, names: Collection[str]) -> Column:
        return self.by_site(lambda site: site.name in names)

    @cached_property
    def in_model(self) -> Column:
        return self.by_site(lambda site: site.phase == "forward" and bool(site.stack.module))

    @cached_property
    def reads(self) -> Column:
        """The nodes that turn a tensor into a Python number."""
        return np.flatnonzero(self.named({"read"}) & (self.operand_count > 0))

    def first_operands(self, nodes: Column) -> Column:
        """Of nodes that have operands."""
        return self.operand_list[self.first_operand[nodes]]

    def all_operands(self, nodes: Column) -> Column:
        return self.operand_list.take(spans(self.first_operand[nodes], self.operand_count[nodes]))

    def all_results(self, nodes: Column) -> Column:
        return spans(self.first_result[nodes], self.result_count[nodes])

    # Columns by tensor.

    def by_spec(self, find: Callable[[Spec], object], dtype: type) -> Coded:
        found = [find(self.trace.catalog.spec(number)) for number in self._spec.values.tolist()]
        return Coded(np.array(found, dtype), self._spec.codes)

    @cached_property
    def size(self) -> Coded:
        return self.by_spec(lambda spec: min(max(spec.size, 0), 1 << 62), np.int64)

    @cached_property
    def floating(self) -> Column:
        return self.by_spec(lambda spec: is_inexact(spec.dtype), bool)[:]

    @cached_property
    def shape_key(self) -> Coded:
        return self.by_spec(lambda spec: key_of(spec.shape), np.uint64)

    @cached_property
    def digest(self) -> Column:
        """0 where the trace has none."""
        digests = self.trace.tables["digests"]
        column = np.zeros(self.missing + 1, np.uint64)
        for block in blocks(len(digests["id"])):
            column[self.tensors_of(digests["id"][block])] = digests["digest"][block].view(np.uint64)
        column[-1] = 0
        return column

    def profile(self, tensors: Column) -> Table:
        """The least, the greatest and the mean of the finite elements; NaN where the trace has none."""
        profiles = self.trace.tables["profiles"]
        ids = take_or(self.trace.tensors["id"], np.where(tensors < self.missing, tensors, -1), -1)
        rows = find_rows(profiles["id"], ids)
        return {name: take_or(profiles[name], rows, math.nan) for name in ("min", "max", "mean")}

    @cached_property
    def blank(self) -> Column:
        """It has no values: they are yet to be written, or it is one of the stand-ins that a model is built on."""
        return (self.flags & BLANK > 0) | self.by_spec(lambda spec: spec.device == "meta", bool)[:]

    @cached_property
    def used(self) -> Column:
        used = np.zeros(self.missing + 1, bool)
        used[self.operand_list] = True
        return used

    @cached_property
    def is_state(self) -> Column:
        """Whether it is a value of a parameter or a buffer, from the time at which that got its name."""
        named = self.marked(Role.PARAMETER, Role.BUFFER)[0]
        storages, first = np.unique(self.storage[named], return_index=True)
        since = np.append(named[first], np.int64(self.missing + 1))  # The last is for a storage with no name.

        def is_named(block: slice) -> Column:
            return np.arange(block.start, block.stop) >= since[find_rows(storages, self.storage[block])]

        return in_blocks(self.missing + 1, bool, is_named)

    @cached_property
    def name_keys(self) -> Computed:
        """Of the parameter, buffer or gradient in whose storage it lives, or 0."""
        storages, rows = self.trace.named_storages
        texts = self.trace.tables["marks"]["name"][rows]
        keys = look_up(texts, lambda text: key_of(_plain(self.trace.catalog.text(text))), np.uint64)
        keys = np.append(keys, np.uint64(0))
        return Computed(self.missing + 1, np.uint64, lambda tensors: keys[find_rows(storages, self.storage[tensors])])

    @cached_property
    def ties(self) -> dict[int, tuple[str, ...]]:
        """By storage, the names of the parameters that share it."""
        tensors, rows = self.marked(Role.PARAMETER)
        marks = self.trace.tables["marks"]
        names = defaultdict(set)
        for tensor, row in zip(tensors.tolist(), rows.tolist(), strict=True):  # A later name is only a new name.
            names[tensor, marks["index"][row]].add(_plain(self.trace.catalog.text(int(marks["name"][row]))))
        return {int(self.storage[tensor]): tuple(sorted(tied)) for (tensor, _), tied in names.items() if len(tied) > 1}

    def content(self, exact: bool) -> Computed:
        """Equal for equal values, and 0 where the trace says nothing of the value."""

        def keys(tensors: Column) -> Column:
            values = self.digest[tensors] if exact else self.norm[tensors]
            known = values > 0 if exact else np.isfinite(values)
            return np.where(known, mix(values.view(np.uint64), self.size[tensors]), np.uint64(0))

        return Computed(self.missing + 1, np.uint64, keys)

    def marked(self, *roles: Role) -> tuple[Column, Column]:
        """The tensors that had one of these roles, and the rows of their marks."""
        marks = self.trace.tables["marks"]
        rows = np.flatnonzero(np.isin(marks["role"], roles))
        tensors = self.tensors_of(marks["id"][rows])
        return tensors[tensors < self.missing], rows[tensors < self.missing]

    # One node or tensor at a time.

    def site(self, node: int) -> Site:
        return self.sites[int(self.site_number[node])]

    def place(self, node: int) -> Place:
        site = self.site(node)
        if self.row[node] < 0:
            site = Site("", site.phase, site.stack, site.stack)
        return Place(int(self.index[node]), int(self.step[node]), site)

    def operands(self, node: int) -> list[int]:
        start = self.first_operand[node]
        return self.operand_list[start : start + self.operand_count[node]].tolist()  # type: ignore[no-any-return]

    def results(self, node: int) -> range:
        return range(self.first_result[node], self.first_result[node] + self.result_count[node])

    def maker(self, tensor: int) -> int:
        """The node that made the values, before any copies of them."""
        node = int(self.producer[tensor])
        while node >= 0 and self.site(node).name in KEEPS_VALUES - ENTRIES and self.operand_count[node]:
            if not 0 <= (earlier := int(self.producer[self.operands(node)[-1]])) < node:
                break
            node = earlier
        return node

    def arguments(self, node: int) -> Json:
        return {} if self.row[node] < 0 else self.trace.arguments(self.trace.execution_at(self.row[node]))

    def spec(self, tensor: int) -> Spec:
        return self.trace.catalog.spec(int(self._spec[tensor]))

    def name_of(self, tensor: int) -> str:
        """That of its parameter, buffer or gradient, or the empty string."""
        if tensor == self.missing:
            return ""
        return _plain(self.trace.name_of(self.trace.tensor(int(self.trace.tensors["id"][tensor]))))


def _plain(name: str) -> str:
    """A model that replaces another, as after a reload, goes by the same names."""
    return _SECOND_MODEL.sub("", name)


def module_path(site: Site) -> str:
    """Without the number that tells its model from an earlier one."""
    return _plain(site.stack.module).partition("#")[0]


def is_over_lists(site: Site) -> bool:
    """A loss scaler's `_amp_foreach_` op is one too, though it does not work lane by lane."""
    return "_foreach_" in site.op_type or site.name.startswith("fused_")


def own_code(stack: Stack) -> tuple[str, ...]:
    """The text of the program's lines in a stack. It stays the same when lines, files or the checkout move."""
    return tuple(frame.code for frame in stack.frames if frame.owner is not Owner.FRAMEWORK)
