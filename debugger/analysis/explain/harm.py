"""Finds the damage from which an explanation starts."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from eagerdbg import blame
from eagerdbg.analysis.explain import saved
from eagerdbg.analysis.explain.distributions import call_into_distributions
from eagerdbg.analysis.explain.lineage import Lineage
from eagerdbg.analysis.explain.readouts import line_skips_nans, nans_are_skipped_later
from eagerdbg.analysis.explain.scans import flags_of, rows_named
from eagerdbg.analysis.explain.sources import is_made_from_constants
from eagerdbg.analysis.places import place_of
from eagerdbg.blame import SAVED, Blame
from eagerdbg.families import CHOICES, FINITENESS_TESTS, IGNORES_NAN
from eagerdbg.log.dtypes import is_inexact
from eagerdbg.log.layout import NAN, NONFINITE, Role
from eagerdbg.trace.columns import MAX_NUMBER, Column
from eagerdbg.trace.model import Execution, Mark
from eagerdbg.trace.trace import Trace

MANY_MARKS = 500  # Past this, those that only repeat an earlier one are not examined.
_LASTING_ROLES = [Role.PARAMETER, Role.BUFFER, Role.LOSS, Role.OUTPUT]
_LOOK_AT_NANS = FINITENESS_TESTS | IGNORES_NAN | CHOICES | {"gather"}
_LAST_OPS = 32
_LAST_READS = 4  # In ops before the end.


class Harm(NamedTuple):
    mark: Mark
    blame: Blame
    doubt: str = ""  # Why it may be no harm after all.


def first_certain(harms: Iterable[Harm]) -> Harm | None:
    """Or else the first of the doubtful ones."""
    first = None
    for harm in harms:
        if not harm.doubt:
            return harm
        first = first or harm
    return first


class Harms:
    """The marks on non-finite tensors, judged by the role that each tensor played."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.lineage = Lineage(trace)
        marks = trace.tables["marks"]
        flags = flags_of(trace, marks["id"])
        self._rows = np.flatnonzero(flags)
        self._flags, self._roles, self._steps = flags[self._rows], marks["role"][self._rows], marks["step"][self._rows]
        self.skipped_steps: set[int] = set(np.unique(marks["step"][marks["role"] == Role.REJECTED]).tolist())
        self._skipped = np.isin(self._steps, list(self.skipped_steps))

    def lasting(self) -> Harm | None:
        """The first harm to the model or its loss, or else the value on which the program failed."""
        applied = (self._roles == Role.GRADIENT) & ~self._skipped
        return next(self._harms(np.isin(self._roles, _LASTING_ROLES) | applied), None) or next(self._fatal(), None)

    def behind_indices(self, failed: Execution) -> Harm | None:
        """A NaN or an infinity that was cast to an integer, which then was out of range."""
        queue = [each for each in map(self.trace.tensor, failed.inputs) if not is_inexact(each.spec.dtype)]
        for tensor in islice(queue, _LAST_OPS):
            if (producer := self.trace.producer(tensor)) is None:
                continue
            makes_integers = producer.site.name == "cast" and tensor.spec.dtype != "bool"
            for operand in map(self.trace.tensor, producer.inputs):
                if not is_inexact(operand.spec.dtype):
                    queue.append(operand)
                elif makes_integers and operand.nonfinite:
                    return self.judge(Mark(operand.id, Role.FATAL, failed.index, failed.step, "", failed.site.stack))
        return None

    def _fatal(self) -> Iterator[Harm]:
        """Not the NaNs that the program had just looked for in order to leave them out."""
        rows = rows_named(self.trace, _LOOK_AT_NANS, max(len(self.trace) - _LAST_OPS, 0))
        tested: set[int] = set()
        handled: set[int] = set()
        for execution in map(self.trace.execution_at, rows.tolist()):
            if execution.site.name in FINITENESS_TESTS:
                tested.update(execution.inputs)
            elif execution.site.name in IGNORES_NAN or tested.intersection(execution.inputs):
                handled.update(execution.inputs)
        return (harm for harm in self._harms(self._roles == Role.FATAL) if harm.mark.tensor not in handled)

    def read_out(self) -> Harm | None:
        """The first harm to a number that left the computation."""
        return first_certain(filter(self._is_unhandled, self._harms(self._roles == Role.READ)))

    def handed_over(self) -> Harm | None:
        """For a program that died of a NaN outside any op: what it read out just before, even as a mere marker."""
        since = int(self.trace.ops["index"][-_LAST_READS:].min(initial=MAX_NUMBER))
        wanted = (self._roles == Role.READ) & (self.trace.tables["marks"]["index"][self._rows] >= since)
        marks = map(self.trace.mark_at, self._rows[wanted][::-1].tolist())
        return next(filter(None, (self.judge(mark._replace(role=Role.FATAL)) for mark in marks)), None)

    def reads_before(self, index: int, count: int) -> list[Harm]:
        """The latest first."""
        wanted = (self._roles == Role.READ) & (self.trace.tables["marks"]["index"][self._rows] <= index)
        return [harm for row in self._rows[wanted][::-1][:count].tolist() if (harm := self._judge(row))]

    def rejections(self, step: int) -> list[Harm]:
        """The gradients for which a loss scaler skipped this step."""
        rows = self._rows[(self._roles == Role.REJECTED) & (self._steps == step)]
        marks = map(self.trace.mark_at, rows.tolist())
        return [Harm(mark, each) for mark in marks for each in self.lineage.blames(mark.tensor).values()]

    def alongside(self, mark: Mark) -> int:
        """How many other names are non-finite in the same role and step."""
        rows = self._rows[(self._roles == mark.role) & (self._steps == mark.step)]
        return max(len(np.unique(self.trace.tables["marks"]["name"][rows])) - 1, 0)

    def judge(self, mark: Mark) -> Harm | None:
        found = blame.harmful(mark.role, self.lineage.blames(mark.tensor), mark.step in self.skipped_steps)
        if found is None:
            return None
        is_read = mark.role is Role.READ
        is_damaged = saved.is_damaged(self.lineage, mark, found) if mark.name == SAVED and is_read else True
        if is_damaged is None:
            return Harm(mark, found, "it may only mark values that are missing, as it did before it was mixed")
        if is_damaged and is_read and found.doubtful and not found.spread:
            return Harm(mark, found, "an op such as where may have put a mask or a marker in its place")
        return Harm(mark, found) if is_damaged else None

    def _judge(self, row: int) -> Harm | None:
        return self.judge(self.trace.mark_at(row))

    def _harms(self, wanted: Column) -> Iterator[Harm]:
        positions = np.flatnonzero(wanted)
        yield from filter(None, map(self._judge, self._rows[positions[:MANY_MARKS]].tolist()))
        if len(positions) > MANY_MARKS:
            yield from filter(None, map(self._judge, self._rows[self._distinct(positions[MANY_MARKS:])].tolist()))

    def _distinct(self, positions: Column) -> Column:
        """Of marks that are alike and have no novelty between them, the first and the last."""
        marks, rows = self.trace.tables["marks"], self._rows[positions]
        novelties = self.trace.ops["index"][self.lineage.habits.novelties]
        makers = self.trace.tensors["producer"][self.trace.tensor_rows(marks["id"][rows])]
        sites = np.where(makers < 0, 0, self.trace.ops["site"][self.trace.ops["index"].searchsorted(makers)])
        features = [marks["stack"][rows], marks["name"][rows], sites, self._flags[positions], self._skipped[positions]]
        keys = novelties.searchsorted(marks["index"][rows]).astype(np.int64)
        for feature in features:
            keys = keys * 1_000_003 + feature  # A hash, which may wrap round.
        firsts, lasts = np.unique(keys, return_index=True)[1], np.unique(keys[::-1], return_index=True)[1]
        return positions[np.union1d(firsts, len(keys) - 1 - lasts)]

    def _is_unhandled(self, harm: Harm) -> bool:
        """Whether a value that was read out is one that the program does not expect."""
        read, origin = self.trace.tensor(harm.mark.tensor), self.trace.tensor(harm.blame.origin)
        if call_into_distributions(harm.mark.stack) and not self.trace.notes.end.error:
            return False  # It was printed into the message of an error, which the program caught.
        if not harm.blame.spread:
            if line_skips_nans(harm.mark.stack):
                return read.spec.size == 1  # An array may be on its way to that call.
            if read.flags & NONFINITE == NAN and nans_are_skipped_later(self.trace, harm.mark.stack):
                return False
        if harm.blame.masklike and not harm.blame.spread and not self.trace.translated:
            return not (self.trace.name_of(read) or is_made_from_constants(self.trace, origin))
        # A program may scale its loss by hand. No bad gradient was applied, or there would be lasting harm.
        place = place_of(self.trace, origin)
        scaled = place is not None and place.site.phase == "backward" and origin.spec.dtype == "float16"
        marks = self.trace.tables["marks"]
        return not (scaled and (marks["role"] == Role.GRADIENT).any())
