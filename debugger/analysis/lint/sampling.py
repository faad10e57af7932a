"""Steps repeat, so ops with the same history are matched once. All of this works on whole columns."""

from functools import cached_property

import numpy as np

from eagerdbg.analysis.lint.matches import is_written_by_hand
from eagerdbg.log.layout import NEG_INF
from eagerdbg.trace.columns import Column, spans
from eagerdbg.trace.trace import Trace

_HISTORY = 6  # Generations of operands that tell two ops apart.
_GENERATIONS = 8  # Of operands that are lifted with an op: the deepest pattern, with views in between.
_VARIANTS = 8  # Lifted for one site. An argument such as Adam's step size is new at every step.
_ODD = np.uint64(0x9E3779B97F4A7C15)


class Sample:
    """Puts the ops into classes by their site and their operands' history, and picks the first of each class."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._sites = trace.ops["site"]
        by_hand = [each for each in np.unique(self._sites).tolist() if is_written_by_hand(trace.catalog.site(each))]
        self._rows = np.flatnonzero(np.isin(self._sites, by_hand) & (trace.ops["outputs"] > 0))
        self._first_input, self._inputs = trace.ops["first_input"][self._rows], trace.ops["inputs"][self._rows]
        self._classes = self._classify(with_arguments=False)

    @cached_property
    def firsts(self) -> Column:
        """The rows to match: of each class, the first few that differ in their arguments or masks."""
        _, variants = np.unique(self._classify(with_arguments=True), return_index=True)
        variants = variants[np.lexsort((variants, self._classes[variants]))]
        classes = self._classes[variants]
        return np.sort(self._rows[variants[np.arange(len(variants)) - classes.searchsorted(classes) < _VARIANTS]])

    def with_ancestors(self, rows: Column) -> Column:
        ops, found = self._trace.ops, rows
        for _ in range(_GENERATIONS):
            rows = self._makers[spans(ops["first_input"][rows], ops["inputs"][rows])]
            rows = np.setdiff1d(rows[rows >= 0], found)
            found = np.union1d(found, rows)
        return found

    def alike(self, rows: list[int]) -> Column:
        """All the rows in the classes of these."""
        return self._rows[np.isin(self._classes, self._classes[self._rows.searchsorted(rows)])]

    @cached_property
    def _makers(self) -> Column:
        """For each row of `inputs`, the row of the op that made it, or -1."""
        trace = self._trace
        tensors = trace.tensor_rows(trace.tables["inputs"]["id"])
        producers = np.append(trace.tensors["producer"], -1)[tensors]
        return np.where(producers >= 0, trace.rows_of(producers), -1)

    def _classify(self, with_arguments: bool) -> Column:
        ops = self._trace.ops
        own = self._sites.astype(np.uint64) + np.uint64(1)
        if with_arguments:
            own = _mixed(own) + ops["arguments"].astype(np.uint64) * np.uint64(2) + (ops["flags"] == NEG_INF)
        dtypes = self._dtype_codes
        own = _mixed(_mixed(own[self._rows]) + dtypes)
        uses = spans(self._first_input, self._inputs)
        ends = np.cumsum(self._inputs, dtype=np.int64)
        places = (uses - np.repeat(self._first_input, self._inputs)).astype(np.uint64)
        makers = self._makers[uses]
        # What an earlier step made counts as given, or a weight would have a new history in each of the first steps.
        makers = np.where(ops["step"][makers] == np.repeat(ops["step"][self._rows], self._inputs), makers, -1)
        history = np.zeros(len(self._sites) + 1, np.uint64)
        history[self._rows] = own
        for _ in range(_HISTORY):
            totals = np.append(np.uint64(0), np.cumsum(_mixed(history[makers] + places)))
            history[self._rows] = _mixed(own + totals[ends] - totals[ends - self._inputs])
        return history[self._rows]

    @cached_property
    def _dtype_codes(self) -> Column:
        trace = self._trace
        tensors = trace.tensor_rows(trace.ops["first_output"][self._rows])
        halves = [number for number, spec in trace.catalog.specs.items() if spec.dtype == "float16"]
        return np.isin(np.append(trace.tensors["spec"], np.uint32(0))[tensors], halves).astype(np.uint64)


def _mixed(numbers: Column) -> Column:
    numbers = numbers * _ODD
    return numbers ^ (numbers >> np.uint64(29))  # type: ignore[no-any-return]
