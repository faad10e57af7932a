"""A first pass over foreign ops, which infers what our own recorder would have noted.

A dump does not say what a constant or a variable held, nor which results the program looked at. So a NaN or an infinity
that an op cannot have made is put down to an operand that has no record, and one that no op took in counts as read.
"""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from eagerdbg import families
from eagerdbg.log.layout import INF, MASK, NAN, NEG_INF, NONFINITE, POS_INF, Arrival, Role
from eagerdbg.trace.columns import MAX_NUMBER
from eagerdbg.trace.foreign.ops import Key, Op, writes_variable
from eagerdbg.trace.foreign.summaries import Summary
from eagerdbg.vocabulary import common_name

_PASS_INFINITIES = families.MOVES | families.SELECTIONS | {"const", "constant"}
_PASS_NANS = _PASS_INFINITIES | families.ELEMENTWISE - families.SINGULAR | {"addmm", "conv", "matmul", "softmax", "sum"}
_TAKE_MASKS_LAST = {"add", "fill", "where"}
_USE_NO_VALUES = {"ones_like", "rank", "read", "shape", "shape_n", "size", "zeros_like"}
_TESTS = {"is_finite", "is_inf", "is_nan", "isfinite", "isinf", "isnan"}
_CONSTANTS = {NAN: math.nan, POS_INF: math.inf, NEG_INF: -math.inf}
_DONORS = 64


@dataclass(slots=True)
class Stranger:
    """An operand that no recorded op made."""

    frames: tuple[str, ...]  # Of its first use.
    flags: int = 0
    arrival: Arrival = Arrival.ENTERED
    parent: Key | None = None


class _Unused(NamedTuple):
    """A non-finite result that no op has taken in."""

    index_: int  # Of the op that made it.
    visible: bool  # The program could read it.
    size: int


class Survey:
    def __init__(self) -> None:
        self.count = 0
        self.keeps_ids = True  # The ids rise from op to op, as our format needs, so they can stay as they are.
        self.strangers: dict[Key, Stranger] = {}
        self.constants: dict[int, list[float]] = {}  # By index: what an op must have been given to write.
        self.marks: defaultdict[int, list[tuple[Key, Role]]] = defaultdict(list)  # By index.
        self.rejected: set[Key] = set()  # Gradients that a loss scaler found bad, and what was made of them.
        self._highest = -1
        self._last_rejection = -1
        self._made: set[Key] = set()
        self._kinds: dict[Key, int] = {}  # Of the non-finite tensors.
        self._unused: dict[Key, _Unused] = {}
        self._finite_since_loss: set[tuple[str, tuple[str, ...]]] | None = None

    def add(self, op: Op) -> None:
        if op.follows_loss:
            self._finite_since_loss = set()
        for key in op.inputs:
            if key not in self._made and key not in self.strangers:
                self.strangers[key] = Stranger(op.frames)
        self.keeps_ids = self.keeps_ids and self._continues_ids(op)
        self._made.update(op.outputs)
        made = {key: each for key, each in zip(op.outputs, op.summaries, strict=True) if each.flags & NONFINITE}
        if not made and self._finite_since_loss is not None:
            self._finite_since_loss.add((op.op_type, op.frames))
        if made or self._kinds:
            self._follow_nonfinite(op, made)
        self.count += 1

    def _follow_nonfinite(self, op: Op, made: dict[Key, Summary]) -> None:
        name, given = common_name(op.op_type), [key for key in op.inputs if key in self._kinds]
        if made:
            self._account_for(op, name, _joined([each.flags for each in made.values()]), given)
        for key in given:
            self._take_in(op, name, key)
        if name == "unscale" and given:
            self._reject_gradients(given)
        rejected = bool(made) and any(key in self.rejected for key in op.inputs)
        for key, summary in made.items():
            self._kinds[key] = summary.flags & NONFINITE
            self._unused[key] = _Unused(self.count, op.visible and not rejected, summary.size)
        if rejected:
            self.rejected.update(made)

    def finish(self) -> None:
        for key, (index, visible, _) in self._unused.items():
            if visible:
                self.marks[index].append((key, Role.READ))

    def _reject_gradients(self, gradients: list[Key]) -> None:
        """A loss scaler skips this update. Of what the backward pass has left over, only a loss would be read."""
        self.rejected.update(gradients)
        for key, (index, visible, size) in reversed(self._unused.items()):
            if index < self._last_rejection:
                break
            self._unused[key] = _Unused(index, visible and size == 1, size)
        self._last_rejection = self.count

    def _continues_ids(self, op: Op) -> bool:
        for key in op.inputs:
            if not (isinstance(key, int) and 0 <= key < MAX_NUMBER):
                return False
            self._highest = max(self._highest, key)
        if not op.outputs:
            return True
        first, count = op.outputs[0], len(op.outputs)
        if not (isinstance(first, int) and self._highest < first <= MAX_NUMBER - count):
            return False
        self._highest = first + count - 1
        return count == 1 or op.outputs == list(range(first, first + count))

    def _take_in(self, op: Op, name: str, key: Key) -> None:
        if writes_variable(op.op_type):
            self.marks[self.count].append((key, Role.BUFFER if op.op_type == "AssignVariableOp" else Role.PARAMETER))
        # Testing a lone number, such as the loss, does not make it harmless.
        if key in self._unused and name not in _USE_NO_VALUES and not (name in _TESTS and self._unused[key].size == 1):
            del self._unused[key]

    def _account_for(self, op: Op, name: str, kinds: int, given: list[Key]) -> None:
        held = _joined([self._kinds[key] for key in given])
        if held & INF and not (op.relays and kinds & NAN):
            return
        kinds &= ~(held | INF * bool(held & INF))
        if not kinds:
            return
        passes_on = op.relays or _cannot_make(name, kinds)
        strangers = [key for key in op.inputs if key in self.strangers and key not in self._kinds]
        if not strangers:
            if name in _PASS_INFINITIES:
                self.constants[self.count] = [value for kind, value in _CONSTANTS.items() if kinds & kind]
            return
        key = strangers[-1 if op.relays or (kinds != NAN and name in _TAKE_MASKS_LAST) else 0]
        stranger, donor = self.strangers[key], self._donor(kinds & NAN, key)
        if donor is None and name not in families.SINGULAR:
            donor = self._donor(kinds & INF or INF, key)
        if donor is not None:
            stranger.arrival, stranger.parent, stranger.flags = Arrival.DERIVED, donor, self._kinds[donor]
            del self._unused[donor]
            if donor in self.rejected:
                self.rejected.add(key)
        elif self._finite_since_loss is not None and (op.op_type, op.frames) not in self._finite_since_loss:
            stranger.arrival, stranger.flags = Arrival.CARRIED, kinds
        elif passes_on:
            stranger.flags = kinds if kinds & NAN else kinds | MASK
        if stranger.flags:
            self._kinds[key] = stranger.flags & NONFINITE

    def _donor(self, kinds: int, stranger: Key) -> Key | None:
        """The same values under another name: `Identity`, and the way into or out of a graph, leave no record."""
        for key in itertools.islice(reversed(self._unused), _DONORS):
            older = not (isinstance(key, int) and isinstance(stranger, int)) or key < stranger
            if older and self._kinds[key] & kinds:
                return key
        return None


def _cannot_make(name: str, kinds: int) -> bool:
    if kinds == NAN:
        return name in _PASS_NANS
    return name in _PASS_INFINITIES or (name == "add" and bool(kinds & NEG_INF))


def _joined(flags: list[int]) -> int:
    return sum(kind for kind in _CONSTANTS if any(each & kind for each in flags))
