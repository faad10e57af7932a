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

from eagerdbg.analysis.diff.keys import key_of, look_up, mix, sum_by_group
from eagerdbg.analysis.places import Place
from eagerdbg.log.dtypes import is_inexact
from eagerdbg.log.layout import BLANK, Arrival, Owner, Role
from eagerdbg.trace.columns import Column, Table, spans
from eagerdbg.trace.model import Json, Site, Spec, Stack
from eagerdbg.trace.trace import Trace

KEEPS_VALUES = {"cast", "copy", "identity", "reshape", "window", "empty", "set"}
_ARRIVAL_OPS = {Arrival.DERIVED: "window", Arrival.UNWRITTEN: "unwritten", Arrival.RECEIVED: "received"}
_SECOND_MODEL = re.compile(r"^\w+#\d+\.")


class Flow:
    def __init__(self, trace: Trace, label: str) -> None:
        self.trace = trace
        self.label = label
        ops, seen = trace.ops, trace.tables["seen"]
        links = trace.tables["links"]
        order = np.argsort(np.concatenate([seen["index"], ops["index"]]), kind="stable")

        def merged(of_sightings: Column, of_ops: Column) -> Column:
            return np.concatenate([of_sightings, of_ops], dtype=np.int64)[order]

        ones = np.ones(len(seen["id"]), np.int64)
        self.row = merged(-ones, np.arange(len(trace)))  # In `trace.ops`, or -1.
        self.index = merged(seen["index"], ops["index"])
        self.step = merged(seen["step"], ops["step"])
        self.first_result = self.tensors_of(merged(seen["id"], ops["first_output"]))
        self.result_count = np.minimum(merged(ones, ops["outputs"]), self.missing - self.first_result)

        first_link = links["id"].searchsorted(seen["id"])
        self.operand_list = self.tensors_of(np.concatenate([links["parent"], trace.tables["inputs"]["id"]]))
        self.first_operand = merged(first_link, ops["first_input"] + len(links["id"]))
        self.operand_count = merged(links["id"].searchsorted(seen["id"], side="right") - first_link, ops["inputs"])

        # Sightings get negative site numbers, made of their stack and their kind of arrival.
        numbers = merged(-(seen["stack"].astype(np.int64) << 8 | seen["arrival"]) - 1, ops["site"])
        distinct = np.unique(numbers)
        self.site_number = distinct.searchsorted(numbers)
        self.sites = [self._site(number) for number in distinct.tolist()]

        self.producer = np.full(self.missing + 1, -1)
        self.producer[spans(self.first_result, self.result_count)] = np.repeat(np.arange(len(self)), self.result_count)
        self.flags = np.append(trace.tensors["flags"], np.uint8(0))
        self.norm = np.append(trace.tensors["norm"], math.nan)
        self.storage = np.append(trace.tensors["storage"].astype(np.int64), -1)
        self._spec = np.append(trace.tensors["spec"], np.uint32(0))

    def __len__(self) -> int:
        return len(self.row)

    def _site(self, number: int) -> Site:
        if number >= 0:
            return self.trace.catalog.site(number)
        stack, arrival = divmod(-number - 1, 1 << 8)
        frames = self.trace.catalog.stack(stack)
        return Site(_ARRIVAL_OPS.get(arrival, "enter"), "data", frames, frames)  # type: ignore[call-overload]

    @property
    def missing(self) -> int:
        """The tensor that stands for those that the trace lacks."""
        return len(self.trace.tensors["id"])

    def tensors_of(self, ids: Column) -> Column:
        rows = self.trace.tensor_rows(ids)
        return np.where(rows < 0, self.missing, rows)

    # Columns by node.

    def by_site(self, test: Callable[[Site], bool]) -> Column:
        return np.array([test(site) for site in self.sites], bool)[self.site_number]

    def site_keys(self, describe: Callable[[Site], Hashable]) -> Column:
        return np.array([key_of(describe(site)) for site in self.sites], np.uint64)[self.site_number]

    def over_results(self, keys: Column) -> Column:
        return sum_by_group(keys, self.first_result, self.result_count)

    def over_operands(self, keys: Column) -> Column:
        return sum_by_group(keys[self.operand_list], self.first_operand, self.operand_count)

    def any_result(self, mask: Column) -> Column:
        return self.over_results(mask.astype(np.int64)) > 0

    def in_phase(self, *phases: str) -> Column:
        return self.by_site(lambda site: site.phase in phases)

    def named(self, names: Collection[str]) -> Column:
        return self.by_site(lambda site: site.name in names)

    @cached_property
    def in_model(self) -> Column:
        return self.by_site(lambda site: site.phase == "forward" and bool(site.stack.module))

    def first_operands(self, nodes: Column) -> Column:
        """Of nodes that have operands."""
        return self.operand_list[self.first_operand[nodes]]

    def all_operands(self, nodes: Column) -> Column:
        return self.operand_list[spans(self.first_operand[nodes], self.operand_count[nodes])]

    # Columns by tensor.

    def by_spec(self, find: Callable[[Spec], object], dtype: type) -> Column:
        return look_up(self._spec, lambda number: find(self.trace.catalog.spec(number)), dtype)

    @cached_property
    def size(self) -> Column:
        return self.by_spec(lambda spec: min(max(spec.size, 0), 1 << 62), np.int64)

    @cached_property
    def floating(self) -> Column:
        return self.by_spec(lambda spec: is_inexact(spec.dtype), bool)

    @cached_property
    def shape_key(self) -> Column:
        return self.by_spec(lambda spec: key_of(spec.shape), np.uint64)

    @cached_property
    def digest(self) -> Column:
        """0 where the trace has none."""
        digests = self.trace.tables["digests"]
        column = np.zeros(self.missing + 1, np.uint64)
        column[self.tensors_of(digests["id"])] = digests["digest"].astype(np.uint64)
        column[-1] = 0
        return column

    @cached_property
    def profile(self) -> Table:
        """The least, the greatest and the mean of the finite elements; NaN where the trace has none."""
        profiles = self.trace.tables["profiles"]
        tensors = self.tensors_of(profiles["id"])
        table = {name: np.full(self.missing + 1, math.nan) for name in ("min", "max", "mean")}
        for name, column in table.items():
            column[tensors] = profiles[name]
        return table

    @cached_property
    def blank(self) -> Column:
        return self.flags & BLANK > 0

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
        if not len(storages):
            return np.zeros(self.missing + 1, bool)
        found = np.minimum(storages.searchsorted(self.storage), len(storages) - 1)
        since: Column = np.arange(self.missing + 1) >= named[first][found]
        return since & np.equal(storages[found], self.storage)  # type: ignore[no-any-return]

    @cached_property
    def name_key(self) -> Column:
        """Of the parameter, buffer or gradient in whose storage it lives, or 0."""
        storages, rows = self.trace.named_storages
        if not len(storages):
            return np.zeros(self.missing + 1, np.uint64)
        texts = self.trace.tables["marks"]["name"][rows]
        keys = look_up(texts, lambda text: key_of(_plain(self.trace.catalog.text(text))), np.uint64)
        found = np.minimum(storages.searchsorted(self.storage), len(storages) - 1)
        return np.where(storages[found] == self.storage, keys[found], np.uint64(0))

    @cached_property
    def ties(self) -> dict[int, tuple[str, ...]]:
        """By storage, the names of the parameters that share it."""
        tensors, rows = self.marked(Role.PARAMETER)
        marks = self.trace.tables["marks"]
        names = defaultdict(set)
        for tensor, row in zip(tensors.tolist(), rows.tolist(), strict=True):  # A later name is only a new name.
            names[tensor, marks["index"][row]].add(_plain(self.trace.catalog.text(int(marks["name"][row]))))
        return {int(self.storage[tensor]): tuple(sorted(tied)) for (tensor, _), tied in names.items() if len(tied) > 1}

    def content(self, exact: bool) -> Column:
        """Equal for equal values, and 0 where the trace says nothing of the value."""
        if exact:
            return np.where(self.digest > 0, mix(self.digest, self.size), np.uint64(0))
        return np.where(np.isfinite(self.norm), mix(self.norm.view(np.uint64), self.size), np.uint64(0))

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


def own_code(stack: Stack) -> tuple[str, ...]:
    """The text of the program's lines in a stack. It stays the same when lines, files or the checkout move."""
    return tuple(frame.code for frame in stack.frames if frame.owner is not Owner.FRAMEWORK)
