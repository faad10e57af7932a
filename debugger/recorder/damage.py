"""Follows NaNs and infinities as the run goes, by the rules in `eagerdbg.blame`."""

from collections.abc import Sequence

from eagerdbg import blame
from eagerdbg.blame import Blame, Blames, Source, Suspect
from eagerdbg.families import CHOICES, FINITENESS_TESTS, MOVES, lane_operands
from eagerdbg.log.entries import Counts
from eagerdbg.log.layout import BLANK, NAN, NEG_INF, NONFINITE, Role
from eagerdbg.recorder.events import Call, Capsule, Execution, Mark, Seen
from eagerdbg.recorder.values import Value

_MAX_EVIDENCE = 4
_MAX_CHOICE = 1 << 14  # Elements.


class Damage:
    def __init__(self) -> None:
        self.first: Mark | None = None  # Of any kind.
        self.lasting: Mark | None = None  # To more than a number that was read out.
        self._tested = False  # The program has looked for NaNs in something that was computed, and found some.
        self._spoiled = False  # It has computed NaNs, and may have made predictions from them.
        self.skipped_step: int | None = None  # The latest that a loss scaler skipped.

    @property
    def suspected(self) -> bool:
        """Whether `explain` may find a fault. It alone judges whether a scaler or a guard skips too often."""
        return self.first is not None or self.skipped_step is not None or self._tested or self._spoiled

    def follow(self, execution: Execution) -> None:
        _, _, _, call, _, inputs, outputs, _ = execution
        if call.operation.name in FINITENESS_TESTS:
            self._tested |= any(_is_computed(each) for value in inputs for each in (value.blames or {}).values())
        for slot, value in enumerate(outputs):
            if value.flags & NONFINITE:
                lane = [inputs[i] for i in lane_operands(call.site.op_type, len(inputs), len(outputs), slot)]
                value.blames = blame.blame_result(call.operation, _suspect(value), _tainted(lane))
                if (nan := value.blames.get(NAN)) and not nan.backward and value.spec.size > 1:
                    self._spoiled |= _is_computed(nan)

    def follow_arrival(self, seen: Seen) -> None:
        seen.value.blames = blame.blame_arrival(seen.arrival, _suspect(seen.value), _tainted(seen.parents))

    def attach(self, capsule: Capsule, results: Sequence[Value]) -> None:
        """Let the capsule travel with what its op made."""
        for value in results:
            value.blames = {
                kind: each._replace(evidence=(*each.evidence[: _MAX_EVIDENCE - 1], capsule))
                for kind, each in (value.blames or {}).items()
            }

    def judge(self, mark: Mark, undecided: bool) -> Blame | None:
        """The blame, if the value is damage. While a loss scaler is `undecided`, reading a gradient is none."""
        if mark.role is Role.REJECTED:
            self.skipped_step = mark.at.step
        skipped = self.skipped_step == mark.at.step or (undecided and mark.role is Role.READ)
        harm = blame.harmful(mark.role, mark.value.blames or {}, skipped)
        if harm is not None:
            self.first = self.first or mark
            self.lasting = self.lasting or (None if mark.role is Role.READ else mark)
        return harm


def is_fresh_fault(call: Call, operands: Sequence[Value], result_flags: int, moves_count: bool = False) -> bool:
    """Whether the results hold a kind of non-finite value that neither the operands nor the arguments do.

    Or one that two of them hold, of which the op may have dropped either: only a capsule can show which.
    """
    known, twice = call.operation.constants, 0
    for value in operands:
        twice |= known & value.flags
        known |= value.flags
    if call.operation.name in CHOICES and _is_worth_keeping(call, operands, twice & result_flags & NONFINITE):
        return True
    return bool(result_flags & NONFINITE & ~known) and (moves_count or call.operation.name not in MOVES)


def is_unexplained(value: Value, parents: Sequence[Value]) -> bool:
    """Whether it holds a NaN or an infinity that nothing written to its storage did."""
    return bool(value.flags & NONFINITE) and not any(old.flags & (NONFINITE | BLANK) for old in parents)


def _is_worth_keeping(choice: Call, operands: Sequence[Value], kinds: int) -> bool:
    """Not the masks that a model lays over one another in every step, nor what is costly to copy."""
    if not kinds or choice.operation.backward or (kinds == NEG_INF and choice.site.stack.module):
        return False
    return any(value.spec.dtype == "bool" for value in operands) and all(
        value.spec.size <= _MAX_CHOICE for value in operands
    )


def _is_computed(each: Blame) -> bool:
    """As against a mask or a marker that has only been passed on."""
    return each.source > Source.DATA or each.spread


def _suspect(value: Value) -> Suspect:
    counts = value.detail.counts if value.detail else Counts()
    return Suspect(value.id, value.flags, value.spec.size, counts.nan, counts.pos_inf + counts.neg_inf)


def _tainted(values: Sequence[Value]) -> list[tuple[Suspect, Blames]]:
    return [(_suspect(value), value.blames) for value in values if value.blames]
